"""The object that `torch.library.custom_op` makes serves wherever an op does."""

import operator

import pytest
import tiny
import torch
from torch import nn

import lora_graph
from lora_graph import passes
from lora_graph.runtime import load


@torch.library.custom_op("tests::sign_and_size", mutates_args=())
def sign_and_size(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sign(), x.abs()


@torch.library.custom_op("tests::ruled_sign_and_size", mutates_args=())
def ruled_sign_and_size(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sign(), x.abs()


for op in (sign_and_size, ruled_sign_and_size):
    op.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))


@lora_graph.lowering(sign_and_size, ruled_sign_and_size)
def to_onnx(node, emit):
    return [emit.op(name, node.args[0]) for name in ("Sign", "Abs")]


@passes.sharding_rule(ruled_sign_and_size)
def anywhere(node, units):
    return passes.keeping_whole(node, units, dims=[])


class Model(nn.Module):
    def __init__(self, op):
        super().__init__()
        torch.manual_seed(0)
        self.op, self.up, self.down = op, nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        sign, size = self.op(self.up(x))
        return self.down(sign * size * size)


def exported(model, tmp_path, **options):
    x = torch.randn(3, 5, 16)
    manifest = lora_graph.compile(model, x, out=tmp_path / "bundle", **options)
    with load(tmp_path / "bundle", threads=1) as bundle:
        tiny.assert_matches(bundle.run({"x": x.numpy()})["output"], model(x))
    return [collective.kind for collective in manifest.collectives]


@pytest.mark.parametrize("op", [sign_and_size, ruled_sign_and_size])
def test_an_op_with_two_outputs_is_exported(op, tmp_path):
    collectives = exported(Model(lambda x: op(x)), tmp_path, check_passes=True)
    assert (collectives == ["all_reduce"]) == (op is ruled_sign_and_size)


def test_a_pass_finds_it_and_calls_it(tmp_path):
    def use_the_rule(program):
        for node in passes.calls(program, sign_and_size):
            build = passes.Builder(node)
            both = build.call(ruled_sign_and_size, node.args[0])
            for user in list(node.users):
                user.replace_all_uses_with(build.call(operator.getitem, both, user.args[1]))
        return passes.tidy(program)

    model = Model(lambda x: sign_and_size(x))
    assert exported(model, tmp_path, passes=[use_the_rule, *passes.PASSES]) == ["all_reduce"]
