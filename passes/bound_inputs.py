"""Notes which inputs index a table, so that the runtime can refuse what lies outside it.

Expects a canonical program with its constants folded. Changes no op. Leaves `meta.BOUND` on
each input of ids, and a greatest size for each axis whose positions are looked up.
"""

from typing import Any

import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.program import args, calls, dtype_of, facts, shape_of, unpack

aten = torch.ops.aten


def bound_inputs(program: fx.GraphModule) -> fx.GraphModule:
    known = facts(program)
    for node in calls(program, aten.embedding.default):
        table, indices = args(node)[:2]
        rows = shape_of(table)[0]
        source, offset = origin(indices)
        if not isinstance(rows, int):
            continue
        if source.op == "placeholder" and not offset:
            source.meta[meta.BOUND] = min(rows, source.meta.get(meta.BOUND, rows))
            continue
        if known.causal_lm and _counts_tokens(source):
            offset += 1
        elif not _counts_up(source):
            continue
        if axis := known.axes.get(shape_of(source)[-1]):
            known.max_sizes[axis] = min(rows - offset, known.max_sizes.get(axis, rows))
    return program


def origin(indices: fx.Node) -> tuple[fx.Node, int]:
    """The node whose values `indices` holds, and what was added to them."""
    match unpack(indices):
        case aten.reshape.default | aten.expand.default | aten.permute.default, x, _:
            return origin(x)
        case aten._to_copy.default, x if not x.meta["val"].is_floating_point():
            return origin(x)
        case aten.add.Tensor, x, int(step) if not indices.kwargs:
            x, offset = origin(x)
            return x, offset + step
    return indices, 0


def _counts_up(node: Any) -> bool:
    call = unpack(node)
    return call[0] in (ops.positions, aten.arange.default) or call[:2] == (aten.arange.start, 0)


def _counts_tokens(node: Any) -> bool:
    """cumsum(real) * real counts from 1, and in a decoder's rows every token may be real."""
    match unpack(node):
        case aten.mul.Tensor, fx.Node() as sums, fx.Node() as real:
            sums, offset = origin(sums)
            is_flag = dtype_of(origin(real)[0]) == torch.bool
            return is_flag and not offset and unpack(sums)[:2] == (aten.cumsum.default, real)
    return False
