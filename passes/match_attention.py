"""softmax(s q kᵀ + masks) v, or scaled_dot_product_attention  ->  attention(q, k, v, mask)
a mask that hides later tokens                                  ->  `causal` and `window`

Expects a canonical program with its constants folded. Leaves an explicit mask only where it says
something else, as ALiBi does. Attention that is written out is matched only if it is causal, since
all that it gains is a cache.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.program import args, calls, dtype_of, is_tensor, shape_of, tidy, unpack
from lora_graph.passes.causality import HIDING, Causality, known_value
from lora_graph.passes.declining import declined

aten = torch.ops.aten

_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_LOWEST = torch.finfo(torch.float32).min


def match_attention(program: fx.GraphModule) -> fx.GraphModule:
    causality = Causality()
    for node in calls(program, aten.scaled_dot_product_attention.default):
        _replace_sdpa(node)
    for node in calls(program, ops.attention):
        q, k, v, mask, *options, causal, _ = args(node)
        if not mask or causal or shape_of(q)[:2] != shape_of(k)[:2]:
            continue
        if found := causality.of(Builder(node), [mask], *shape_of(q)[:2]):
            node.args = (q, k, v, found.rest, *options, True, found.window)
    for node in calls(program, aten.softmax.int):
        if reason := _replace_written_out(node, causality):
            declined(node, "attention", reason)
    return tidy(program)


def _attend(build: Builder, qkv: list[fx.Node], mask: fx.Node | None, *options: Any) -> fx.Node:
    """From and to [batch, heads, seq, size]. `options` are the op's, from the scale on."""
    shapes = [shape_of(x) for x in qkv]
    packed = [
        build.reshape(build.permute(x, (0, 2, 1, 3)), (shape[0], shape[2], shape[1] * shape[3]))
        for x, shape in zip(qkv, shapes, strict=True)
    ]
    batch, heads, seq, size = shapes[0]
    result = build.call(ops.attention, *packed, mask, None, size, *options)
    return build.permute(build.reshape(result, (batch, seq, heads, shapes[2][3])), (0, 2, 1, 3))


def _misfit(qkv: list[fx.Node]) -> str | None:
    shapes = [shape_of(x) for x in qkv]
    if not all(len(shape) == 4 and all(map(is_buildable, shape)) for shape in shapes):
        return "its inputs are not [batch, heads, seq, size]"
    (batch, heads, _, size), keys, values = shapes
    static = all(isinstance(x, int) for x in (heads, size, keys[1], values[3]))
    if not static or keys[:3] != values[:3] or keys[0] != batch or heads % keys[1]:
        return "its heads vary in size, or are broadcast"
    return None


def _replace_sdpa(node: fx.Node) -> None:
    *qkv, mask, _, causal = args(node)
    if reason := _misfit(qkv):
        return declined(node, "attention", reason)
    build = Builder(node)
    scale = node.kwargs.get("scale")
    scale = shape_of(qkv[0])[3] ** -0.5 if scale is None else scale
    additive, sees_any = _finite_mask(build, mask) if mask else (None, None)
    result = _attend(build, qkv, additive, scale, 0.0, causal, 0)
    # torch gives zeros for a query from which the mask hides every key.
    build.replace(build.call(aten.mul.Tensor, result, sees_any) if sees_any else result)


def _finite_mask(build: Builder, mask: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The mask as an additive one with four axes, and whether each query sees any key."""
    mask = build.reshape(mask, (1,) * (4 - len(shape_of(mask))) + shape_of(mask))
    if dtype_of(mask) == torch.bool:
        visible = build.cast(mask, torch.float32)
        additive = build.call(aten.mul.Tensor, build.call(aten.rsub.Scalar, visible, 1.0), _LOWEST)
    else:
        visible = build.cast(build.call(aten.gt.Scalar, mask, -torch.inf), torch.float32)
        additive = build.call(aten.clamp_min.default, mask, _LOWEST)
    return additive, build.call(aten.amax.default, visible, [3], True)


@dataclass
class _Scores:
    """scale * q @ turned_keys + the sum of `masks`."""

    q: fx.Node
    turned_keys: fx.Node
    scale: float = 1.0
    masks: list[fx.Node] = field(default_factory=list)


def _replace_written_out(softmax: fx.Node, causality: Causality) -> str | None:
    """Returns why not, if the softmax is of some attention's scores and stays."""
    shape, weights = shape_of(softmax), softmax
    if len(shape) < 3 or args(softmax)[1] % len(shape) != len(shape) - 1:
        return None
    while [user.target for user in weights.users] == [aten.reshape.default]:
        (weights,) = weights.users
    mixed = next(iter(weights.users))
    if mixed.target not in _PRODUCTS or args(mixed)[0] is not weights or len(weights.users) > 1:
        return None
    build = Builder(mixed)
    scores = _scores(build, args(softmax)[0])
    if scores is None or shape_of(weights)[-2:] != shape[-2:] or dtype_of(mixed) != torch.float32:
        return "its scores are not a scaled product of queries and keys, with masks"
    leading = shape_of(args(mixed)[1])[:-2] if len(shape) > 4 else shape[:-2]
    # Three axes are [batch * heads, ...].
    leading = sympy.sympify(leading[0]).as_coeff_Mul()[::-1] if len(leading) == 1 else leading
    if len(shape) > 4 or not isinstance(leading[1], int | sympy.Integer) or shape[-1] != shape[-2]:
        return "its scores are not [batch, heads, seq, seq]"
    batch, heads = leading[0], int(leading[1])

    def by_head(x: fx.Node) -> fx.Node:
        sizes = shape_of(x)
        if len(sizes) == 3 and sizes[0] == batch * heads:
            return build.reshape(x, (batch, heads, *sizes[1:]))
        return build.reshape(x, (1,) * (4 - len(sizes)) + sizes)

    ndim = len(shape_of(scores.turned_keys))
    keys = build.permute(scores.turned_keys, (*range(ndim - 2), ndim - 1, ndim - 2))
    qkv = [by_head(x) for x in (scores.q, keys, args(mixed)[1])]
    if reason := _misfit(qkv):
        return reason
    if shape_of(qkv[0])[:2] != (batch, heads):
        return "its queries are broadcast"
    found = causality.of(build, list(map(by_head, scores.masks)), batch, shape[-1])
    if found is None:
        return "its masks are not known to hide later tokens, and to follow from positions"
    result = _attend(build, qkv, found.rest, scores.scale, 0.0, True, found.window)
    build.replace(build.reshape(result, shape_of(mixed)))
    return None


def _scores(build: Builder, node: Any) -> _Scores | None:
    def masked(x: Any, mask: Any) -> _Scores | None:
        """`mask` makes the term to add, once `x` is known to be scores."""
        scores = _scores(build, x)
        if scores is None or shape_of(x) != shape_of(node):
            return None
        scores.masks.append(mask())
        return scores

    match unpack(node):
        case op, q, turned if op in _PRODUCTS and min(len(shape_of(x)) for x in (q, turned)) > 2:
            return _Scores(q, turned)
        case aten.baddbmm.default, bias, q, turned if node.kwargs.get("beta", 1) in (0, 1):
            masks = [bias] if node.kwargs.get("beta", 1) else []
            return _Scores(q, turned, node.kwargs.get("alpha", 1), masks)
        case aten.reshape.default, x, _ if shape_of(x)[-2:] == shape_of(node)[-2:]:
            return _scores(build, x)
        case aten.mul.Tensor | aten.div.Tensor, x, by if factor := known_value(by):
            if (scores := _scores(build, x)) and not scores.masks:
                scores.scale *= factor if node.target is aten.mul.Tensor else 1 / factor
                return scores
        case aten.add.Tensor, a, b if _are_floats(a, b):
            a = _before_zeroing(a, b)
            return masked(a, lambda: b) or masked(b, lambda: a)
        case aten.sub.Tensor, x, term if _are_floats(x, term) and not node.kwargs:
            return masked(x, lambda: build.call(aten.neg.default, term))
        case aten.masked_fill.Scalar | aten.masked_fill.Tensor, x, hidden, fill if _hides(fill):
            return masked(x, lambda: _additive(build, hidden))
        case aten.where.self | aten.where.ScalarOther, seen, x, fill if _hides(fill):
            return masked(x, lambda: _additive(build, build.call(aten.logical_not.default, seen)))
        case aten.maximum.default | aten.max.other, x, floor if known_value(floor) == _LOWEST:
            return _scores(build, x)  # turns -inf into a number that hides as much
    return None


def _before_zeroing(x: fx.Node, mask: fx.Node) -> fx.Node:
    """In scores * seen + (1 - seen) * -1e4, the product changes only what the mask hides."""
    match unpack(x), unpack(mask):
        case (aten.mul.Tensor, scores, seen), (aten.mul.Tensor, unseen, fill) if _hides(fill):
            return scores if unpack(unseen)[:3] == (aten.rsub.Scalar, seen, 1) else x
    return x


def _are_floats(*nodes: Any) -> bool:
    return all(is_tensor(x) and dtype_of(x) == torch.float32 for x in nodes)


def _hides(fill: Any) -> bool:
    return (known_value(fill) or 0) <= HIDING


def _additive(build: Builder, hidden: fx.Node) -> fx.Node:
    match unpack(hidden):
        case aten._to_copy.default, mask if mask.target is ops.causal_mask:
            return mask
    return build.call(aten.mul.Tensor, build.cast(hidden, torch.float32), _LOWEST)
