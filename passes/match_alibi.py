"""scores + table[..., -seq:]  ->  scores + slope * (key - query), if the table rises evenly

Expects a canonical program with its constants folded. ALiBi that is cut from the end of a table
changes with the length, which no cache could follow. But it changes by one amount along a row of
scores, and a softmax ignores that.
"""

from typing import Any

import torch
from torch import Tensor, fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe
from lora_graph.graph.program import args, calls, dim_of, name_of, shape_of, tidy, unpack
from lora_graph.passes.causality import in_memory

aten = torch.ops.aten


def match_alibi(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.add.Tensor):
        cut = args(node)[1]
        if getattr(cut, "target", None) is not aten.slice.Tensor or not _only_weighs_keys(node):
            continue
        seq = shape_of(node)[-1]
        table = _table_cut_to(cut, seq)
        values = in_memory(table)
        if values is not None and shape_of(node)[-2:] == (seq, seq) and _rises_evenly(values):
            node.update_arg(1, _by_distance(Builder(node), table, seq))
    return tidy(program)


def _only_weighs_keys(scores: fx.Node) -> bool:
    """Whether the scores go into a softmax along their last axis, with some hidden on the way."""
    match [unpack(user) for user in scores.users]:
        case [(aten.softmax.int, _, dim, _)]:
            return dim in (-1, len(shape_of(scores)) - 1)
        case [(aten.masked_fill.Scalar, _, _, fill)] if fill <= torch.finfo(torch.float32).min:
            return _only_weighs_keys(*scores.users)
        case [(aten.add.Tensor, a, b)] if a is not b:
            return _only_weighs_keys(*scores.users)
    return False


def _table_cut_to(cut: Any, seq: Any) -> Any:
    """The source of slices that each keep the last `seq` along an axis, or all if it has fewer."""
    match unpack(cut):
        case aten.slice.Tensor, x, dim, fx.Node() as start, None, 1:
            size, first = shape_of(x)[dim], dim_of(start.meta["val"])
            clamped = type(first).__name__ == "Max" and set(first.args) == {0, size - seq}  # type: ignore[union-attr]
            if (clamped or first in (-seq, size - seq)) and (
                size == 1 or dim in (-1, len(shape_of(x)) - 1)
            ):
                return _table_cut_to(x, seq)
    return cut


def _rises_evenly(table: Tensor) -> bool:
    """Whether it is [..., 1, keys], with equal steps along the keys."""
    if table.ndim < 2 or table.shape[-2] != 1 or table.shape[-1] < 2:
        return False
    even = table[..., -1:] + table.diff()[..., -1:] * torch.arange(1 - table.shape[-1], 1)
    return torch.allclose(table, even, rtol=1e-6, atol=0)


def _by_distance(build: Builder, table: fx.Node, seq: Any) -> fx.Node:
    size = shape_of(table)[-1]
    before, last = (build.slice(table, -1, end - 1, end) for end in (size - 1, size))
    slopes = as_recipe(build.call(aten.sub.Tensor, last, before))
    keys = build.call(aten.arange.default, build.size(seq), dtype=torch.float32)
    distances = build.call(aten.sub.Tensor, keys, build.reshape(keys, (seq, 1)))
    return build.call(aten.mul.Tensor, build.weight(slopes, f"{name_of(table)}.slopes"), distances)
