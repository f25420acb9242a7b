"""One spelling for each kind of op, so that later passes need one rule each.

    view, flatten, unsqueeze...    ->  reshape
    transpose, t, movedim...       ->  permute
    split, chunk, unbind, select   ->  slice
    stack, a scatter into a slice  ->  cat
    repeat, repeat_interleave      ->  expand
    addmm, or matmul by a weight   ->  linear
    bmm by a stack of weights      ->  expert_linear
    dropout, clone, a cast to the same dtype, an assertion  ->  nothing

Expects a traced program. Leaves each parallel layer's hint in its product's `meta.HINT`.
"""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from lora_graph.errors import InputError
from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.constants import constant_nodes
from lora_graph.graph.kinds import packet
from lora_graph.graph.program import (
    args,
    dim_of,
    dtype_of,
    facts,
    is_tensor,
    name_of,
    shape_of,
    tidy,
    unpack,
)

aten = torch.ops.aten

_COPIES = {aten.alias, aten.clone, aten.contiguous, aten.detach, aten.detach_, aten.lift_fresh_copy}
_DROPOUTS = {aten.dropout, aten.feature_dropout, aten.alpha_dropout}
_CASTS = {aten.to, aten._to_copy, aten.type_as}
_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.view_as, aten.reshape_as),
    *(aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze),
}
_PERMUTES = {
    aten.transpose,
    aten.swapaxes,
    aten.t,
    aten.mT,
    aten.numpy_T,
    aten.movedim,
    aten.permute,
}
_SPLITS = {aten.split, aten.split_with_sizes, aten.chunk, aten.unbind}
_SYNONYMS = {
    aten.multiply.Tensor: aten.mul.Tensor,
    aten.divide.Tensor: aten.div.Tensor,
    aten.true_divide.Tensor: aten.div.Tensor,
    aten.subtract.Tensor: aten.sub.Tensor,
}


def canonicalise(program: fx.GraphModule) -> fx.GraphModule:
    facts(program)  # refuses a module that we did not trace
    _rewrite_each(tidy(program), _respell)
    constants = constant_nodes(program)
    return _rewrite_each(program, lambda build, node: _as_linear(build, node, constants))


def _rewrite_each(program: fx.GraphModule, rewrite: Any) -> fx.GraphModule:
    for node in list(program.graph.nodes):
        if node.op == "call_function" and (new := rewrite(Builder(node), node)) is not None:
            node.replace_all_uses_with(new)
    return tidy(program)


def _respell(build: Builder, node: fx.Node) -> Any:
    op, value = packet(node), node.meta["val"]
    if isinstance(value, torch.SymInt) and not isinstance(size := dim_of(value), int):
        return build.size(size) if is_buildable(size) else None
    if not is_tensor(node) or not node.args:
        return None
    x, *rest = args(node)
    if op in _COPIES or (op in _DROPOUTS and not (rest[0] and rest[1])):
        return x
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and _is_random(node):
        raise InputError(
            f"{name_of(node)} draws random numbers ({node.target}) even in eval mode, so no export "
            "can match it. Turn that step off when `self.training` is false."
        )
    if node.target is ops.hint:
        x.meta[meta.HINT] = rest[0]
        return x
    if node.target in _SYNONYMS:
        return build.call(_SYNONYMS[node.target], x, *rest, **node.kwargs)
    if op in _CASTS:
        return build.cast(x, dtype_of(node))
    if op is aten.copy:
        return _expand(build, build.cast(rest[0], dtype_of(node)), shape_of(node))
    if op in _RESHAPES and dtype_of(node) == dtype_of(x):
        return _reshape(build, x, shape_of(node))
    if op in _PERMUTES:
        return build.permute(x, _permutation(node))
    if op in (aten.expand, aten.expand_as):
        return _expand(build, x, shape_of(node))
    if op is operator.getitem and packet(x) is aten.tensor_split:
        return (
            args(x)[0]
            if shape_of(node) == shape_of(args(x)[0])
            else _piece(build, node, x, rest[0])
        )
    if op is operator.getitem and packet(x) in _SPLITS:
        return _piece(build, node, x, rest[0])
    return _respell_indexing(build, node)


def _respell_indexing(build: Builder, node: fx.Node) -> fx.Node | None:
    shape = shape_of(node)
    match unpack(node):
        case aten.slice.Tensor, x, *_ if shape == shape_of(x):
            return x
        case aten.slice.Tensor, x, dim, start, stop, step if _static(shape_of(x)[dim], shape[dim]):
            if not isinstance(start, fx.Node) and not isinstance(stop, fx.Node):
                return build.slice(x, dim, *slice(start, stop, step).indices(shape_of(x)[dim]))
        case aten.narrow.default, x, dim, int(start), int(length) if _static(shape_of(x)[dim]):
            start %= shape_of(x)[dim]
            return build.slice(x, dim, start, start + length)
        case aten.select.int, x, dim, int(index) if _static(shape_of(x)[dim]):
            index %= shape_of(x)[dim]
            return _reshape(build, build.slice(x, dim, index, index + 1), shape)
        case aten.cat.default | aten.concat.default | aten.concatenate.default, parts, dim:
            parts = [build.cast(x, dtype_of(node)) for x in parts if 0 not in shape_of(x)]
            return build.cat(parts, dim) if parts else None
        case aten.stack.default, parts, dim if all(map(is_buildable, shape)):
            dim %= len(shape)
            one = (*shape[:dim], 1, *shape[dim + 1 :])
            parts = [build.reshape(build.cast(x, dtype_of(node)), one) for x in parts]
            return build.cat(parts, dim)
        case aten.repeat_interleave.self_int, x, int(times), int(dim) if all(
            map(is_buildable, shape)
        ):
            cut = dim % len(shape) + 1
            before, after = shape_of(x)[:cut], shape_of(x)[cut:]
            spread = _expand(
                build, build.reshape(x, (*before, 1, *after)), (*before, times, *after)
            )
            return spread and build.reshape(spread, shape)
        case aten.slice_scatter.default, x, part, dim, start, stop, 1 if _static(shape[dim]):
            if not isinstance(start, fx.Node) and not isinstance(stop, fx.Node):
                start, stop, _ = slice(start, stop).indices(shape[dim])
                head, tail = build.slice(x, dim, 0, start), build.slice(x, dim, stop, shape[dim])
                return build.cat([head, build.cast(part, dtype_of(x)), tail], dim)
        case aten.select_scatter.default, x, part, dim, int(index) if _static(shape[dim]):
            dim, index = dim % len(shape), index % shape[dim]
            row = _reshape(
                build, build.cast(part, dtype_of(x)), (*shape[:dim], 1, *shape[dim + 1 :])
            )
            head, tail = build.slice(x, dim, 0, index), build.slice(x, dim, index + 1, shape[dim])
            return row and build.cat([head, row, tail], dim)
        case aten.index_put.default, x, [mask], fill, False if mask and shape_of(fill) == ():
            if dtype_of(mask) == torch.bool and shape_of(mask) == shape:
                return build.call(aten.where.self, mask, build.cast(fill, dtype_of(x)), x)
        case aten.pad.default, x, padding, "constant", fill:
            return build.call(aten.constant_pad_nd.default, x, padding, fill or 0)
        case aten.add.Tensor, x, y if node.kwargs and is_tensor(y):
            return build.call(
                aten.add.Tensor, x, build.call(aten.mul.Tensor, y, node.kwargs["alpha"])
            )
        case aten.repeat.default, x, times if all(map(is_buildable, shape)):
            return _repeat(build, x, times, shape)
        case aten.mul.Tensor | aten.div.Tensor, x, 1 if dtype_of(x) == dtype_of(node):
            return x
    return None


def _as_linear(build: Builder, node: fx.Node, constants: set[fx.Node]) -> fx.Node | None:
    match unpack(node):
        case aten.addmm.default, bias, x, weight if not node.kwargs and len(shape_of(bias)) == 1:
            if shape_of(bias) != shape_of(node)[1:]:
                return None
        case aten.matmul.default | aten.mm.default, x, weight if x not in constants:
            bias = None
        case aten.matmul.default, weight, x if len(shape_of(weight)) == 2 < len(shape_of(x)):
            if x in constants:
                return None
            swap = [*range(len(shape_of(x)))]
            swap[-2:] = swap[:-3:-1]  # W x = (xᵀ Wᵀ)ᵀ
            return build.permute(
                build.call(aten.linear.default, build.permute(x, swap), weight), swap
            )
        case aten.bmm.default, x, weight if weight in constants and x not in constants:
            return _as_experts(build, x, weight)
        case _:
            return None
    if weight not in constants or len(shape_of(weight)) != 2:
        return None
    return build.call(aten.linear.default, x, build.permute(weight, (1, 0)), bias)


def _as_experts(build: Builder, x: fx.Node, weight: fx.Node) -> fx.Node | None:
    """[experts, tokens, in] @ [experts, in, out], where each token chooses every expert."""
    experts, tokens, _ = shape_of(x)
    if not is_buildable(tokens) or dtype_of(x) != torch.float32:
        return None
    every = _expand(build, build.call(aten.arange.default, experts), (tokens, experts))
    operands = build.permute(x, (1, 0, 2)), build.permute(weight, (0, 2, 1)), every
    return build.permute(build.call(ops.expert_linear, *operands), (1, 0, 2))


def _is_random(node: fx.Node) -> bool:
    is_attention = node.target is aten.scaled_dot_product_attention.default
    return bool(node.args[4]) if is_attention else packet(node) not in (aten.lstm, aten.gru)


def _static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _repeat(build: Builder, x: fx.Node, times: Any, shape: tuple[Any, ...]) -> fx.Node | None:
    """Each axis that repeats gets a new one before it, to expand and then merge."""
    before, after = [], []
    for size, count in zip(
        (1,) * (len(shape) - len(shape_of(x))) + shape_of(x), times, strict=True
    ):
        count = dim_of(count.meta["val"]) if isinstance(count, fx.Node) else count
        before += [1, size] if 1 not in (size, count) else [size]
        after += [count, size] if 1 not in (size, count) else [count * size]
    spread = _expand(build, build.reshape(x, before), tuple(after))
    return spread and build.reshape(spread, shape)


def _reshape(build: Builder, x: fx.Node, shape: tuple[Any, ...]) -> fx.Node | None:
    return build.reshape(x, shape) if sum(not is_buildable(size) for size in shape) <= 1 else None


def _expand(build: Builder, x: fx.Node, shape: tuple[Any, ...]) -> fx.Node | None:
    if shape == shape_of(x):
        return x
    if not all(map(is_buildable, shape)):
        return None
    x = build.reshape(x, (1,) * (len(shape) - len(shape_of(x))) + shape_of(x))
    return build.call(aten.expand.default, x, [build.size(size) for size in shape])


def _permutation(node: fx.Node) -> list[int]:
    """Read off a tensor whose size on each axis tells the axis."""
    x, *rest = args(node)
    probe = torch.empty([dim + 2 for dim in range(len(shape_of(x)))], device="meta")
    return [size - 2 for size in node.target(probe, *rest).shape]  # type: ignore[operator]


def _piece(build: Builder, node: fx.Node, split: fx.Node, index: int) -> fx.Node | None:
    x, dim = args(split)[0], args(split)[-1]
    if not _static(shape_of(x)[dim]):
        return None
    unbinds = packet(split) is aten.unbind
    edges = [0, *accumulate(1 if unbinds else int(part.shape[dim]) for part in split.meta["val"])]
    index %= len(edges) - 1
    return _reshape(build, build.slice(x, dim, edges[index], edges[index + 1]), shape_of(node))
