"""A pass of one's own: move each norm's gain into the products that read it.

    linear(rms_norm(x) * g, W)  ->  linear(rms_norm(x), W * g)

The new weight is a recipe over the old ones, so `lora-graph refit` keeps the change.
"""

import sys

import torch

import lora_graph
from lora_graph.passes import PASSES, Builder, calls, name_of, place, recipe_of, tidy
from lora_graph.weights.recipes import Computed

aten = torch.ops.aten


def fold_gains(program):
    """Expects matched norms. Leaves no gain on a norm that only products read."""
    for norm in calls(program, aten.rms_norm.default):
        gain = recipe_of(norm.args[2])
        readers = list(norm.users)
        if not gain or any(reader.target is not aten.linear.default for reader in readers):
            continue
        for reader in readers:
            weight = recipe_of(reader.args[1])
            scaled = Computed("aten.mul.Tensor", (weight, gain), (), weight.shape, weight.dtype)
            reader.update_arg(1, Builder(reader).weight(scaled, name_of(reader.args[1])))
        norm.update_arg(2, None)
    return tidy(program)


if __name__ == "__main__":
    passes = list(PASSES)
    passes.insert(passes.index(place), fold_gains)
    out = sys.argv[1] if len(sys.argv) > 1 else "bundle"
    manifest = lora_graph.compile(ranks=2, out=out, passes=passes, check_passes=True)
    print(f"Verified, with a largest error of {manifest.verdict.max_error:.1e}")
