"""What an op does to the axes of its inputs. Placement and decoding both go by this."""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from lora_graph.graph.program import args, shape_of
from lora_graph.private.torch import OpOverload, schema_of
from lora_graph.private.torch import op_of as op_of

aten = torch.ops.aten

# Elementwise, though torch does not tag them so.
_POINTWISE = {
    *(aten._to_copy, aten.where, aten.masked_fill, aten.rsub, aten.type_as),
    *(aten.gelu, aten.silu, aten.mish, aten.elu, aten.relu6, aten.leaky_relu, aten.softplus),
    *(aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.log_sigmoid, aten.floor_divide),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
    *(aten.__and__, aten.__or__),
}
# These mix the values along their `dim` argument, and treat the other axes as a batch.
REDUCTIONS = {
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.std, aten.logsumexp),
    aten.linalg_vector_norm,
}
SWEEPS = {aten.softmax, aten._softmax, aten.log_softmax, aten._log_softmax, aten.cumsum}
NORMS = {aten.rms_norm, aten.layer_norm}
_ALONG_DIM = {
    *REDUCTIONS,
    *SWEEPS,
    *(aten.topk, aten.sort, aten.argsort, aten.max, aten.min, aten.argmax, aten.argmin),
    *(aten.slice, aten.select, aten.cat, aten.split_with_sizes, aten.flip, aten.roll, aten.glu),
    *(aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.slice_scatter),
    *(aten.any, aten.all),
}


def packet(node: fx.Node) -> Any:
    """The op, whichever its overload."""
    return getattr(node.target, "overloadpacket", node.target)


def mutates(module: Any) -> bool:
    """Whether any op of a GraphModule writes to a tensor."""
    targets = {node.target for node in module.graph.nodes} - {aten.detach_.default}
    return any(isinstance(op, OpOverload) and schema_of(op).is_mutable for op in targets)


def is_pointwise(node: fx.Node) -> bool:
    return _is_pointwise(node.target)


@cache
def _is_pointwise(op: Any) -> bool:
    if not isinstance(op, OpOverload) or op is aten.where.default:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _POINTWISE


def mixed_dims(node: fx.Node) -> list[int] | None:
    """The axes of its first input along which `node` mixes or moves values; None if unknown."""
    op = packet(node)
    if op not in _ALONG_DIM and op not in NORMS and op not in (aten.constant_pad_nd, aten.repeat):
        return None
    ndim = len(shape_of(node.all_input_nodes[0]))
    if op is aten.repeat:
        times = args(node)[1]
        return [dim for dim in range(ndim) if times[dim] != 1] if len(times) == ndim else None
    if op in NORMS:
        return list(range(ndim - len(args(node)[1]), ndim))
    if op is aten.constant_pad_nd:
        return sorted({ndim - 1 - index // 2 for index, pad in enumerate(args(node)[1]) if pad})
    names = [argument.name for argument in schema_of(node.target).arguments]
    named: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    dims = named.get("dim", named.get("dims"))
    if isinstance(dims, int):
        return [dims % max(ndim, 1)]
    return [dim % ndim for dim in dims] if dims else list(range(ndim))


def axis_groups(
    before: tuple[Any, ...], after: tuple[Any, ...]
) -> list[tuple[range, range]] | None:
    """The least runs of axes, before and after a reshape, that hold the same values."""

    def leading_products(shape: tuple[Any, ...]) -> dict[Any, int]:
        products, total = {1: 0}, 1
        for end, size in enumerate(shape, 1):
            total = total * size
            products[total] = end
        return products

    if 0 in before:
        return None
    old, new = leading_products(before), leading_products(after)
    ends = [(old[total], new[total]) for total in old if total in new]
    if ends[-1] != (len(before), len(after)):
        return None
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in pairwise(ends)]
