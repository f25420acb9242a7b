"""x * rsqrt(mean(x²) + eps) * gain  ->  rms_norm(x, gain, eps)

Expects a canonical program with its constants folded. Leaves every `rms_norm` with an explicit eps.
"""

from typing import Any

import torch
from torch import fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, calls, dtype_of, recipe_of, shape_of, tidy, unpack

aten = torch.ops.aten


def match_norms(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.mul.Tensor, aten.div.Tensor):
        if found := _normalised(node):
            x, eps = found
            build = Builder(node)
            build.replace(build.call(aten.rms_norm.default, x, list(shape_of(x)[-1:]), None, eps))
    for node in calls(tidy(program), aten.rms_norm.default):
        if node.args[3] is None:
            node.update_arg(3, torch.finfo(dtype_of(node)).eps)
        if node.args[2] is None and (gain := _gain(node)):
            build = Builder(next(iter(node.users)))
            build.replace(build.call(aten.rms_norm.default, *args(node)[:2], gain, node.args[3]))
    return tidy(program)


def _normalised(node: fx.Node) -> tuple[fx.Node, float] | None:
    match unpack(node):
        case aten.mul.Tensor, a, b:
            candidates = [(a, _root_of(b, -0.5)), (b, _root_of(a, -0.5))]
        case _, x, divisor:
            candidates = [(x, _root_of(divisor, 0.5))]
    for x, variance in candidates:
        match unpack(variance):
            case aten.add.Tensor, mean, float(eps) if not variance.kwargs and _mean_square(mean, x):
                return x, eps
    return None


def _root_of(node: Any, power: float) -> Any:
    match unpack(node):
        case aten.pow.Tensor_Scalar, base, exponent if exponent == power:
            return base
        case op, base if op is (aten.rsqrt.default if power < 0 else aten.sqrt.default):
            return base
    return None


def _mean_square(node: fx.Node, x: fx.Node) -> bool:
    match unpack(node):
        case aten.mean.dim, square, [dim], True if dim in (-1, len(shape_of(square)) - 1):
            spellings = [
                (aten.pow.Tensor_Scalar, x, 2),
                (aten.square.default, x),
                (aten.mul.Tensor, x, x),
            ]
            return unpack(square) in spellings and isinstance(shape_of(x)[-1], int)
    return False


def _gain(norm: fx.Node) -> fx.Node | None:
    if len(norm.users) != 1 or (product := next(iter(norm.users))).target is not aten.mul.Tensor:
        return None
    gain = args(product)[product.args[0] is norm]
    return gain if recipe_of(gain) and list(shape_of(gain)) == list(args(norm)[1]) else None
