"""x cos + cat(-x₂, x₁) sin  ->  rotary(x, cos₁, sin₁), where ₁ and ₂ are a head's halves.

Expects a canonical program. Matches only where the graph shows that cos and sin repeat their first
half; any other rotation stays as the ops that spell it.
"""

from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.kinds import is_pointwise
from lora_graph.graph.program import args, calls, dtype_of, shape_of, tidy, unpack
from lora_graph.passes.declining import declined

aten = torch.ops.aten


def match_rotary(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.add.Tensor):
        match unpack(node.args[0]), unpack(node.args[1]):
            case (aten.mul.Tensor, x, cos), (aten.mul.Tensor, turned, sin) if _is_turned(turned, x):
                if reason := _replace(node, x, cos, sin):
                    declined(node, "rotary", reason)
    return tidy(program)


def _is_turned(turned: Any, x: fx.Node) -> bool:
    match unpack(turned):
        case aten.cat.default, [negated, first], 3 if negated.target is aten.neg.default:
            size = shape_of(x)[-1]
            halves = [
                (aten.slice.Tensor, x, 3, *span, 1) for span in ((0, size // 2), (size // 2, size))
            ]
            return [unpack(first), unpack(args(negated)[0])] == halves and size % 2 == 0
    return False


def _repeats_half(node: Any) -> bool:
    match unpack(node):
        case aten.cat.default, [a, b], dim:
            return a is b and dim == len(shape_of(node)) - 1
        case aten.reshape.default, x, _:
            return shape_of(x)[-1:] == shape_of(node)[-1:] and _repeats_half(x)
        case _, x, *_ if is_pointwise(node) and node.all_input_nodes == [x]:
            return _repeats_half(x)
    return False


def _replace(node: fx.Node, x: fx.Node, cos: fx.Node, sin: fx.Node) -> str | None:
    """Returns why not, if it cannot."""
    if not (_repeats_half(cos) and _repeats_half(sin)):
        return "the graph does not show that cos and sin repeat their first half"
    shape, table = shape_of(x), shape_of(cos)
    if shape != shape_of(node) or len(shape) != 4 or len(table) != 4 or table != shape_of(sin):
        return "the heads and the angles do not have four axes each"
    heads_first = table[1] == 1 and table[2] == shape[2]
    order = (0, 2, 1, 3) if heads_first else (0, 1, 2, 3)
    batch, seq, heads, size = (shape[dim] for dim in order)
    if tuple(table[dim] for dim in order) not in ((batch, seq, 1, size), (1, seq, 1, size)):
        return "the angles are not one set for each token"
    if node.kwargs or dtype_of(x) != torch.float32 or not isinstance(heads, int):
        return "it is not a plain sum in fp32, over a fixed number of heads"
    if not (is_buildable(batch) and is_buildable(seq)):
        return "the number of tokens depends on values"
    build = Builder(node)

    def half(angles: fx.Node) -> fx.Node:
        angles = build.slice(build.reshape(angles, (table[0], seq, size)), 2, 0, size // 2)
        if table[0] == batch:
            return angles
        return build.call(
            aten.expand.default, angles, [build.size(batch), build.size(seq), size // 2]
        )

    packed = build.reshape(build.permute(x, order), (batch, seq, heads * size))
    turned = build.call(ops.rotary, packed, half(cos), half(sin))
    build.replace(build.permute(build.reshape(turned, (batch, seq, heads, size)), order))
    return None
