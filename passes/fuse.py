"""Fewer, larger ops, of the kinds that ONNX Runtime has kernels for.

    x Qᵀ, x Kᵀ, x Vᵀ    ->  split(x [Q; K; V]ᵀ)
    slices that tile x   ->  split(x)
    rms_norm(x + skip)   ->  add_rms_norm(x, skip)

Expects a split program, and keeps each rank's collectives as they are.
"""

import operator
from itertools import accumulate

import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe
from lora_graph.graph.program import (
    args,
    calls,
    dtype_of,
    is_tensor,
    name_of,
    rank_programs,
    recipe_of,
    shape_of,
    tidy,
    unpack,
)
from lora_graph.passes.declining import declined
from lora_graph.weights.recipes import Concat

aten = torch.ops.aten


def fuse(program: fx.GraphModule) -> fx.GraphModule:
    for part in rank_programs(program):
        for fusion in (_merge_products, _merge_slices):
            for node in list(part.graph.nodes):
                if len(node.users) > 1:
                    fusion(node)
            tidy(part)
        for node in calls(part, aten.rms_norm.default):
            _merge_sum_into_norm(node)
    return tidy(program)


def _merge_products(x: fx.Node) -> None:
    columns = [u for u in x.users if u.target is aten.linear.default and u.meta.get(meta.COLUMN)]
    for has_bias in (False, True):
        siblings = sorted(
            u for u in columns if u.args[0] is x and (u.args[2] is not None) == has_bias
        )
        if len(siblings) < 2:
            continue
        build = Builder(siblings[0])

        def joined(
            index: int, siblings: list[fx.Node] = siblings, build: Builder = build
        ) -> fx.Node:
            weights = [args(node)[index] for node in siblings]
            return build.weight(Concat(tuple(map(as_recipe, weights)), 0), _joint_name(weights))

        product = build.call(aten.linear.default, x, joined(1), joined(2) if has_bias else None)
        edges = [0, *accumulate(shape_of(node)[-1] for node in siblings)]
        for node, start, stop in zip(siblings, edges, edges[1:], strict=False):
            node.replace_all_uses_with(build.slice(product, -1, start, stop))


def _joint_name(weights: list[fx.Node]) -> str:
    """a.q_proj.weight and a.k_proj.weight give a.q_proj+k_proj.weight."""
    paths = [name_of(weight).split(".") for weight in weights]
    if len(set(map(len, paths))) > 1:
        return "+".join(map(name_of, weights))
    return ".".join("+".join(dict.fromkeys(names)) for names in zip(*paths, strict=True))


def _merge_slices(x: fx.Node) -> None:
    spans = {}
    for user in x.users:
        match unpack(user):
            case aten.slice.Tensor, _, dim, int(start), int(stop), 1 if dim == len(shape_of(x)) - 1:
                spans[user] = start, stop
    pieces = sorted(spans, key=spans.__getitem__)
    starts, stops = ([spans[piece][side] for piece in pieces] for side in (0, 1))
    if len(pieces) < 2 or [0, *stops] != [*starts, shape_of(x)[-1]]:
        return
    build = Builder(min(pieces))
    split = build.call(
        aten.split_with_sizes.default, x, [shape_of(piece)[-1] for piece in pieces], -1
    )
    for index, piece in enumerate(pieces):
        piece.replace_all_uses_with(build.call(operator.getitem, split, index))


def _merge_sum_into_norm(norm: fx.Node) -> None:
    total, _, gain, eps = args(norm)
    if total.target is not aten.add.Tensor or total.kwargs:
        return
    if not recipe_of(gain):
        declined(norm, "fused norm", "it has no stored gain")
        return
    alike = all(
        is_tensor(x) and shape_of(x) == shape_of(norm) and dtype_of(x) == torch.float32
        for x in total.args
    )
    if not alike or len(shape_of(norm)) != 3 or len(shape_of(gain)) != 1:
        declined(norm, "fused norm", "its sum is not of two fp32 values of [batch, seq, width]")
        return
    build = Builder(total)
    build.module = norm.meta[meta.MODULE]
    both = build.call(
        ops.add_rms_norm, *total.args, build.weight(as_recipe(gain), name_of(gain)), eps
    )
    norm.replace_all_uses_with(build.call(operator.getitem, both, 0))
    build.replace(build.call(operator.getitem, both, 1))
