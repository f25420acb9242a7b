"""How units pass through each kind of op. An op with no rule gets its inputs whole."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from lora_graph.graph import ops, recurrent
from lora_graph.graph.builder import is_buildable
from lora_graph.graph.kinds import (
    NORMS,
    REDUCTIONS,
    SWEEPS,
    axis_groups,
    is_pointwise,
    mixed_dims,
    packet,
)
from lora_graph.graph.program import args, is_tensor, shape_of
from lora_graph.passes.sharding.units import (
    RULES,
    Labels,
    Rule,
    Units,
    labelled_dims,
    sharding_rule,
    spread,
)

aten = torch.ops.aten


def rule_for(node: fx.Node) -> Rule | None:
    rule = RULES.get(node.target) or RULES.get(packet(node))
    return rule or (elementwise if is_pointwise(node) and is_tensor(node) else None)


@sharding_rule(operator.getitem)
def one_of_several(node: fx.Node, units: Units) -> Labels | None:
    """The labels that a rule gives an op with several outputs hold for each of them."""
    return units.of(args(node)[0])


def elementwise(node: fx.Node, units: Units) -> Labels:
    """Units that meet are joined, and an operand that is whole is cut to match."""
    split = [labels for x in node.all_input_nodes if (labels := units.of(x)) is not None]
    labels = reduce(units.join, split)
    if missing := len(shape_of(node)) - labels.ndim:
        labels = labels.reshape((1,) * missing + labels.shape)
    for operand in node.all_input_nodes:
        if units.of(operand) is None:
            units.align(node, operand, labels)
    return labels


@sharding_rule(aten.permute.default)
def permute(node: fx.Node, units: Units) -> Labels:
    return units.labels[args(node)[0]].transpose(args(node)[1])


@sharding_rule(aten.view_as_complex.default)
def pair_up(node: fx.Node, units: Units) -> Labels | None:
    labels = keeping_whole(node, units, [-1])
    return None if labels is None else labels[..., 0]


@sharding_rule(aten.view_as_real.default)
def unpair(node: fx.Node, units: Units) -> Labels:
    return units.labels[args(node)[0]][..., None]


@sharding_rule(aten.expand.default)
def expand(node: fx.Node, units: Units) -> Labels | None:
    labels = units.labels[args(node)[0]]
    return labels if labels.ndim == len(shape_of(node)) else None


@sharding_rule(aten.reshape.default)
def reshape(node: fx.Node, units: Units) -> Labels | None:
    """Labels are reshaped within each group of axes that the reshape keeps together."""
    x = args(node)[0]
    labels, before, after = units.labels[x], shape_of(x), shape_of(node)
    groups = axis_groups(before, after)
    if groups is None:
        return None
    sizes = [1] * len(after)
    for old, new in groups:
        if labelled_dims(labels) & set(old):
            if not all(isinstance(before[dim], int) for dim in old):
                return None  # units would repeat along a dynamic axis
            labels = spread(labels, before, old)
            sizes[new.start : new.stop] = after[new.start : new.stop]
    return labels.reshape(sizes)


@sharding_rule(aten.slice.Tensor)
def slice_(node: fx.Node, units: Units) -> Labels | None:
    x, dim, start, stop, step = args(node)
    labels = units.labels[x]
    if labels.shape[dim] == 1:
        return labels
    if isinstance(start, fx.Node) or isinstance(stop, fx.Node) or not shape_of(node)[dim]:
        return None
    return labels.take(range(labels.shape[dim])[start:stop:step], axis=dim)


@sharding_rule(aten.cat.default)
def cat(node: fx.Node, units: Units) -> Labels | None:
    parts, dim = args(node)
    split = [labels for x in parts if (labels := units.of(x)) is not None]
    others = set().union(*map(labelled_dims, split)) - {dim}
    if len(split) == len(parts) and isinstance(shape_of(node)[dim], int):
        if any(labels.shape[dim] > 1 for labels in split) or not others:
            written = [spread(units.labels[x], shape_of(x), {dim, *others}) for x in parts]
            return np.concatenate(written, dim)
    elif not others:
        return None
    labels = reduce(units.join, (units.join_along(labels, [dim]) for labels in split))
    for part in parts:
        units.align(node, part, labels)
    return labels


def keeping_whole(node: fx.Node, units: Units, dims: list[int]) -> Labels | None:
    """For an op that mixes its first input along `dims`: the labels, with those axes joined.

    Any other input must be whole. None if nothing would be left to split.
    """
    x, *others = node.all_input_nodes
    labels = units.of(x)
    if labels is None or any(units.of(other) is not None for other in others):
        return None
    mixed = {dim % labels.ndim for dim in dims}
    return units.join_along(labels, mixed) if labelled_dims(labels) - mixed else None


@sharding_rule(*NORMS, *SWEEPS, *REDUCTIONS, aten.constant_pad_nd, aten.select, aten.flip)
def along_dims(node: fx.Node, units: Units) -> Labels | None:
    dims = mixed_dims(node) or []
    labels = keeping_whole(node, units, dims)
    if labels is None or labels.ndim == len(shape_of(node)):
        return labels
    return labels.squeeze(tuple(dims))


@sharding_rule(aten.matmul.default, aten.bmm.default)
def batched_product(node: fx.Node, units: Units) -> Labels | None:
    """[..., m, k] @ [..., k, n], split on the leading axes, as heads are."""
    split = [labels for x in args(node) if (labels := units.of(x)) is not None]
    if min(len(shape_of(x)) for x in args(node)) < 2:
        return None
    if not all(map(is_buildable, shape_of(node))):
        return None  # no collective could tell its size
    if not all(labelled_dims(labels) - {labels.ndim - 2, labels.ndim - 1} for labels in split):
        return None
    labels = reduce(units.join, (units.join_along(labels, (-2, -1)) for labels in split))
    labels = labels.reshape((1,) * (len(shape_of(node)) - labels.ndim) + labels.shape)
    for operand in args(node):
        units.align(node, operand, labels)
    return labels


@sharding_rule(ops.gated_scan)
def scan(node: fx.Node, units: Units) -> Labels | None:
    """Channels are independent."""
    a, b, state = args(node)
    if not _split_on_features(units, a, b, state):
        return None
    labels = units.fresh((1, 1, shape_of(node)[2]))
    for operand in (a, b, state):
        units.align(node, operand, labels)
    return labels


@sharding_rule(recurrent.causal_conv)
def convolution(node: fx.Node, units: Units) -> Labels | None:
    """Depthwise, its channels are independent."""
    x, weight, bias = args(node)[:3]
    labels = units.of(x)
    if labels is None or labelled_dims(labels) != {2}:
        return None
    if shape_of(weight)[:2] != (shape_of(x)[2], 1):
        return None
    units.align(node, weight, labels.reshape(-1, 1, 1, 1))
    units.align(node, bias, labels.ravel())
    return labels


@sharding_rule(recurrent.linear_attention)
def linear_attention(node: fx.Node, units: Units) -> Labels | None:
    """A value head stays whole, with its gates, on a rank that has its queries and keys."""
    q, k, v, decay, beta, key_size, value_size, _ = args(node)
    if not _split_on_features(units, q, k, v, decay, beta):
        return None
    values = _heads(node, units, v, value_size)
    for gate in filter(None, (decay, beta)):
        units.join(values, _heads(node, units, gate, shape_of(gate)[2] // len(values)))
    keys = units.join(_heads(node, units, q, key_size), _heads(node, units, k, key_size))
    _share_heads(units, values, keys)
    return values.repeat(value_size).reshape(1, 1, -1)


def _share_heads(units: Units, readers: Labels, shared: Labels) -> None:
    """Consecutive heads of `readers` read one of `shared`."""
    if len(shared) == len(readers):
        units.join(readers, shared)
    else:
        units.groups.append((readers, shared.repeat(len(readers) // len(shared))))


def _split_on_features(units: Units, *operands: Any) -> bool:
    split = (labels for x in operands if (labels := units.of(x)) is not None)
    return all(labelled_dims(labels) <= {labels.ndim - 1} for labels in split)


def _heads(node: fx.Node, units: Units, x: fx.Node, size: int) -> Labels:
    """One label for each head, whose features are joined."""
    features = spread(units.along(node, x, 2), shape_of(x), [2])
    return units.join_along(features.reshape(-1, size), [1]).ravel()


@sharding_rule(ops.rotary)
def rotary(node: fx.Node, units: Units) -> Labels | None:
    x, cos, _ = args(node)
    if (labels := keeping_whole(node, units, [0, 1])) is not None:
        _heads(node, units, x, 2 * shape_of(cos)[2])
    return labels


@sharding_rule(ops.attention)
def attention(node: fx.Node, units: Units) -> Labels | None:
    """A head stays whole, on a rank that has its KV head."""
    q, k, v, mask, sinks, size = args(node)[:6]
    if not _split_on_features(units, q, k, v) or units.of(mask) is not None:
        return None
    value_size = shape_of(v)[2] * size // shape_of(k)[2]
    queries = _heads(node, units, q, size)
    keys = units.join(_heads(node, units, k, size), _heads(node, units, v, value_size))
    _share_heads(units, queries, keys)
    units.align(node, mask, queries.reshape(1, -1, 1, 1))
    units.align(node, sinks, queries)
    return queries.repeat(value_size).reshape(1, 1, -1)
