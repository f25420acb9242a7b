"""Reads an attention mask as a function of the query's position and the key's.

Both of a mask's last axes have the size `seq`. Following them back through the ops that made it
gives every such axis a role: it counts queries, or keys. That shows the mask to hold for any
length, and tells how to make it again for a step's new tokens and all the keys before them.
"""

from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from lora_graph.graph import ops, sparse
from lora_graph.graph.kinds import axis_groups, is_pointwise, mixed_dims, packet
from lora_graph.graph.program import is_tensor, shape_of, unpack
from lora_graph.passes.uniform import filling

aten = torch.ops.aten

QUERIES, KEYS = "queries", "keys"
Roles = tuple[str | None, ...]  # of each axis
Use = tuple[fx.Node, Roles]

TRIANGLES = (aten.tril.default, aten.triu.default)
_ALONG_FIXED_AXES = (aten.slice, aten.cat, aten.gather, aten.index_select, aten.constant_pad_nd)


@dataclass
class Reading:
    """The ops that make a mask, each after its sources."""

    batch: Any
    seq: Any
    sources: dict[Use, dict[fx.Node, Roles]] = field(default_factory=dict)
    # What they start from, besides positions: tensors of a fixed size, and values of each query.
    fixed: list[fx.Node] = field(default_factory=list)
    by_query: list[Use] = field(default_factory=list)

    def follow(self, node: fx.Node, roles: Roles) -> bool:
        shape = shape_of(node)
        if (node, roles) in self.sources or (node, roles) in self.by_query:
            return True
        if _is_fixed(node) and filling(node) is None:
            self.fixed.append(node)
            return True
        if not self._is_regular(shape):
            return False
        sources = self._sources(node, roles)
        if sources is None:
            self.by_query.append((node, roles))
            return shape[:1] == (self.batch,) and [role for role in roles if role] == [QUERIES]
        if not all(self.follow(*source) for source in sources.items()):
            return False
        self.sources[node, roles] = sources
        return True

    def _is_regular(self, shape: tuple[Any, ...]) -> bool:
        """Whether each size is fixed or `seq`. The first may be a multiple of the batch."""
        by_row = any((size / self.batch).is_Integer for size in shape[:1])
        return all(isinstance(size, int) or size == self.seq for size in shape[by_row:])

    def _sources(self, node: fx.Node, roles: Roles) -> dict[fx.Node, Roles] | None:
        """The tensors that `node` reads, with the roles that follow from its own."""
        shape, tensors = shape_of(node), list(filter(is_tensor, node.all_input_nodes))

        def given(x: fx.Node, aligned: Any) -> Roles:
            pairs = zip(shape_of(x), aligned, strict=True)
            return tuple(role if size == self.seq else None for size, role in pairs)

        def broadcast(xs: Any, end: int = len(shape)) -> dict[fx.Node, Roles]:
            return {x: given(x, roles[end - len(shape_of(x)) : end]) for x in xs}

        def fixed(x: fx.Node) -> dict[fx.Node, Roles]:
            return {x: (None,) * len(shape_of(x))}

        match unpack(node):
            case _ if filling(node) is not None:
                return {}
            case (ops.positions, _) | (aten.arange.default, _) | (aten.arange.start, 0, _):
                return {} if shape[-1] == self.seq else None
            case aten.permute.default, x, dims:
                return {x: tuple(roles[dims.index(dim)] for dim in range(len(dims)))}
            case aten.reshape.default, x, _ if self._keeps_positions(shape_of(x), shape):
                ordered = iter(filter(None, roles))
                return {x: tuple(next(ordered) if n == self.seq else None for n in shape_of(x))}
            case aten.expand.default, x, _:
                return broadcast([x])
            case aten.slice.Tensor, x, dim, 0 | None, _, 1 if shape[dim] == self.seq:
                return broadcast([x]) if isinstance(shape_of(x)[dim], int) else None
            case op, x, int() if op in TRIANGLES and all(roles[-2:]):
                return broadcast([x])
            case sparse.picked_mask, picks, keys:
                return {picks: (None, roles[2], None), keys: (roles[3],)}
            case aten.embedding.default, table, indices, *_ if _is_fixed(table):
                return fixed(table) | broadcast([indices], len(shape) - 1)
            case aten.index.Tensor, table, indices if _is_fixed(table) and all(indices):
                end = len(shape) - len(shape_of(table)) + len(indices)
                return fixed(table) | broadcast(indices, end)
        if tensors != node.all_input_nodes:
            return None
        if is_pointwise(node):
            return broadcast(tensors)
        if packet(node) in _ALONG_FIXED_AXES:
            dims = mixed_dims(node) or []
            moved = tensors if packet(node) is aten.cat else tensors[:1]
            if all(isinstance(shape_of(x)[dim], int) for x in moved for dim in dims):
                if packet(node) is aten.index_select:
                    return broadcast(moved) | {tensors[1]: (roles[dims[0]],)}
                return broadcast(tensors)
        return None

    def _keeps_positions(self, before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
        """Whether a reshape leaves each axis of positions as an axis of its own."""
        for old, new in axis_groups(before, after) or [(range(len(before)), range(0))]:
            sizes = [
                {shape[dim] for dim in dims} - {1} for shape, dims in ((before, old), (after, new))
            ]
            if any(self.seq in side for side in sizes) and sizes != [{self.seq}] * 2:
                return False
        return self._is_regular(before) and before.count(self.seq) == after.count(self.seq)


def mask_roles(mask: fx.Node, seq: Any) -> Roles:
    """Of a mask that is added to [batch, heads, queries, keys]."""
    pairs = zip(shape_of(mask), (None, None, QUERIES, KEYS), strict=True)
    return tuple(role if size == seq else None for size, role in pairs)


def read_mask(mask: fx.Node, batch: Any, seq: Any) -> Reading | None:
    """None if the mask depends on the keys' values or on the length, or has an op unknown here."""
    if not (isinstance(batch, sympy.Symbol) and isinstance(seq, sympy.Symbol)):
        return None
    reading = Reading(batch, seq)
    return reading if reading.follow(mask, mask_roles(mask, seq)) else None


def _is_fixed(node: fx.Node) -> bool:
    return all(isinstance(size, int) for size in shape_of(node))
