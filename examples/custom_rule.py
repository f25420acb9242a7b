"""An op of one's own, with a sharding rule and an ONNX lowering.

Without the rule, the compiler would gather the op's input. With it, each rank keeps its own groups
of features, and the pair of products costs one all-reduce.
"""

import sys

import torch
from torch import nn

import lora_graph
from lora_graph.passes import keeping_whole, sharding_rule


@torch.library.custom_op("example::unit_length", mutates_args=())
def unit_length(x: torch.Tensor) -> torch.Tensor:
    return x / x.norm(dim=-1, keepdim=True)


unit_length.register_fake(torch.empty_like)


@sharding_rule(unit_length)
def split_between_groups(node, units):
    """The op mixes its last axis, which must stay whole. Any other axis may be split."""
    return keeping_whole(node, units, dims=[-1])


@lora_graph.lowering(unit_length)
def to_onnx(node, emit):
    return emit.op("LpNormalization", node.args[0], axis=-1, p=2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x):
        groups = self.up(x).unflatten(-1, (12, 8))
        return self.down(unit_length(groups).flatten(-2))


if __name__ == "__main__":
    out = sys.argv[1] if len(sys.argv) > 1 else "bundle"
    manifest = lora_graph.compile(Model(), torch.randn(2, 5, 32), ranks=3, out=out)
    print("Collectives:", *(collective.kind for collective in manifest.collectives))
