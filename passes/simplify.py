"""Removes moves of data that cancel, and computes each repeated value once.

    reshape(reshape(x))  ->  reshape(x)            linear(reshape(x))   ->  reshape(linear(x))
    permute(permute(x))  ->  permute(x), or x      norm(permute(x))     ->  permute(norm(x))
                                                   reshape(permute(x))  ->  permute(reshape(x))

    x * ones             ->  x                     f(xᵀ, yᵀ)            ->  f(x, y)ᵀ
    cumsum(ones)         ->  positions + 1         f(merge(x))          ->  merge(f(x))

Expects a canonical program. Those on the right let those on the left meet. There f is elementwise,
a slice or a norm, ᵀ swaps tokens and features, and merge folds heads or experts into the tokens.
"""

import math
from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.kinds import axis_groups, is_pointwise
from lora_graph.graph.program import (
    args,
    dtype_of,
    is_tensor,
    rank_programs,
    recipe_of,
    shape_of,
    tidy,
    unpack,
)
from lora_graph.passes.uniform import filling

aten = torch.ops.aten

_SWAP = [0, 2, 1]
_SWAPPED = (aten.permute.default, _SWAP)


def simplify(program: fx.GraphModule) -> fx.GraphModule:
    for part in rank_programs(program):
        for node in list(part.graph.nodes):
            if new := _cancel(node) or _drop_ones(node) or _move_last(node):
                node.replace_all_uses_with(new)
        _share_repeats(tidy(part))
    return tidy(program)


def _cancel(node: fx.Node) -> fx.Node | None:
    call = unpack(node)
    inner = unpack(call[1]) if len(call) > 1 else ()
    match call, inner:
        case (aten.reshape.default, x, _), (aten.reshape.default, *_) if _buildable(node):
            return Builder(node).reshape(x, shape_of(node))
        case (aten.permute.default, x, dims), (aten.permute.default, *_):
            return Builder(node).permute(x, dims)
        case (aten.reshape.default, x, _), (aten.permute.default, source, dims):
            if source.target is aten.reshape.default and _buildable(node):
                return _split_before_permuting(node, source, dims)
        case (aten.linear.default, x, *_), (aten.reshape.default, source, _) if _buildable(node):
            # The source's own leading axes, with all that the product contracts as the last one.
            groups = axis_groups(shape_of(source), shape_of(x))
            if groups and len(groups[-1][1]) == 1 and _buildable(source):
                build = Builder(node)
                unmerged = build.reshape(
                    source, (*shape_of(source)[: groups[-1][0].start], shape_of(x)[-1])
                )
                if shape_of(unmerged) != shape_of(x):
                    return build.reshape(_on(build, node, unmerged), shape_of(node))
        case (aten.rms_norm.default, _, [_], *_), (aten.permute.default, source, dims):
            if dims[-1] == len(dims) - 1:
                build = Builder(node)
                return build.permute(_on(build, node, source), dims)
    return None


def _drop_ones(node: fx.Node) -> fx.Node | None:
    """A decoder is traced with a padding mask of ones."""
    match unpack(node):
        case aten.mul.Tensor, fx.Node() as a, fx.Node() as b if is_tensor(a) and is_tensor(b):
            for x, factor in ((a, b), (b, a)):
                if filling(factor) == 1 and shape_of(x) == shape_of(node):
                    return Builder(node).cast(x, dtype_of(node))
        case aten.cumsum.default, x, 1 | -1 if len(shape_of(x)) == 2 and filling(x) == 1:
            build = Builder(node)
            counts = build.call(aten.add.Tensor, build.call(ops.positions, x), 1)
            return build.cast(counts, dtype_of(node))
    return None


def _move_last(node: fx.Node) -> fx.Node | None:
    """Do the op first, where all its operands were moved in a way that hides tokens or heads."""
    is_slice = node.target is aten.slice.Tensor
    is_norm = unpack(node)[::2] == (aten.mean.dim, [-1]) or (
        node.target is aten.rms_norm.default and len(args(node)[1]) == 1
    )
    if not (is_slice or is_norm or (is_pointwise(node) and is_tensor(node))):
        return None
    build, shape, operands = Builder(node), shape_of(node), node.all_input_nodes
    if not is_norm and operands and all(unpack(x)[::2] == _SWAPPED for x in operands):
        if is_slice:
            x, dim, *bounds = args(node)
            return build.permute(
                build.call(aten.slice.Tensor, x.args[0], _SWAP[dim], *bounds), _SWAP
            )
        return build.permute(build.copy(node, lambda x: x.args[0]), _SWAP)
    if is_slice or len(shape) != 2 or isinstance(shape[0], int) or not _buildable(node):
        return None
    merged = [x for x in operands if is_tensor(x) and shape_of(x)[:-1] == shape[:1]]
    if shape[0].as_coeff_Mul()[0] == 1 or any(x.target is not aten.reshape.default for x in merged):
        return None
    leading = {shape_of(args(x)[0])[:2] for x in merged}
    if len(leading) != 1 or not (heads := shape[0] / math.prod(rows := leading.pop())).is_Integer:
        return None
    rows += (int(heads),) * (heads != 1)
    apart = {x: build.reshape(x, (*rows, shape_of(x)[1])) for x in merged}
    return build.reshape(build.copy(node, lambda x: apart.get(x, x)), shape)


def _split_before_permuting(node: fx.Node, source: fx.Node, dims: list[int]) -> fx.Node | None:
    """If the reshape `node` only splits axes, as from [batch * heads, ...], it can go first."""
    groups = axis_groups(shape_of(node.all_input_nodes[0]), shape_of(node))
    if not groups or any(len(old) != 1 for old, _ in groups) or len(groups) != len(dims):
        return None
    order = [axis for dim in range(len(dims)) for axis in groups[dims.index(dim)][1]]
    build = Builder(node)
    split = build.reshape(source, [shape_of(node)[axis] for axis in order])
    return build.permute(split, [order.index(axis) for axis in range(len(order))])


def _buildable(node: fx.Node) -> bool:
    return all(map(is_buildable, shape_of(node)))


def _on(build: Builder, node: fx.Node, x: fx.Node) -> fx.Node:
    return build.copy(node, lambda source: x if source is node.args[0] else source)


def _share_repeats(program: fx.GraphModule) -> None:
    seen: dict[Any, fx.Node] = {}
    for node in list(program.graph.nodes):
        if node.op == "call_function":
            key = recipe_of(node) or (
                node.target,
                _frozen(node.args),
                _frozen(list(node.kwargs.items())),
            )
            if seen.setdefault(key, node) is not node:
                node.replace_all_uses_with(seen[key])


def _frozen(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_frozen, argument))
    return type(argument), argument
