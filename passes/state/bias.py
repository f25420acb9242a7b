"""Makes a mask again, for a step's new tokens and all the keys before them.

The rows of a step have their own positions. So the mask is made for one row whose queries are all
the step's tokens, and is then cut into the rows.
"""

from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, dtype_of, shape_of, unpack
from lora_graph.passes.masks import KEYS, QUERIES, TRIANGLES, Reading, Roles, Use, mask_roles
from lora_graph.passes.state.step import Step
from lora_graph.passes.uniform import filling

aten = torch.ops.aten


def step_bias(step: Step, build: Builder, mask: fx.Node, reading: Reading) -> fx.Node:
    """[batch or 1, heads or 1, seq, the longest row], as GroupQueryAttention takes it."""
    roles = mask_roles(mask, step.time.seq)
    return step.once(mask, lambda: _Maker(step, build).bias((mask, roles), reading))


class _Maker:
    def __init__(self, step: Step, build: Builder) -> None:
        self.step, self.build, self.call = step, build, build.call
        self.batch, self.seq = step.time.batch, step.time.seq
        queries = step.once(QUERIES, lambda: build.reshape(step.positions, [self.batch * self.seq]))
        keys = step.once(KEYS, lambda: build.call(ops.key_positions, step.lengths[2]))
        self.positions = {QUERIES: queries, KEYS: keys}
        self.counts = {
            role: self.call(aten.sym_size.int, x, 0) for role, x in self.positions.items()
        }
        self.made: dict[Use, fx.Node] = step.once(_Maker, dict)  # layers share most of a mask

    def bias(self, mask: Use, reading: Reading) -> fx.Node:
        for use in reading.by_query:
            self.made.setdefault(use, self._in_one_row(*use))
        for use, sources in reading.sources.items():
            if use not in self.made:
                new = {x: self.made.get((x, roles), x) for x, roles in sources.items()}
                self.made[use] = self._remake(*use, new)
        bias, heads, size = self.made.get(mask, mask[0]), shape_of(mask[0])[1], self.build.size
        keys, seq = self.counts[KEYS], size(self.seq)
        if QUERIES not in mask[1]:
            return self.call(aten.expand.default, bias, [1, heads, seq, keys])
        if KEYS not in mask[1]:
            bias = self.call(aten.expand.default, bias, [1, heads, self.counts[QUERIES], keys])
        rows = self.call(aten.reshape.default, bias, [heads, size(self.batch), seq, keys])
        return self.build.permute(rows, (1, 0, 2, 3))

    def _sizes(self, node: fx.Node, roles: Roles) -> list[Any]:
        return [
            self.counts[role] if role else size if isinstance(size, int) else int(size / self.batch)
            for size, role in zip(shape_of(node), roles, strict=True)
        ]

    def _in_one_row(self, node: fx.Node, roles: Roles) -> fx.Node:
        at = roles.index(QUERIES)
        rows_by_tokens = self.build.permute(node, [*range(1, at), 0, *range(at, len(roles))])
        return self.call(aten.reshape.default, rows_by_tokens, self._sizes(node, roles))

    def _remake(self, node: fx.Node, roles: Roles, new: dict[fx.Node, fx.Node]) -> fx.Node:
        call, sizes, dtype = self.call, self._sizes(node, roles), dtype_of(node)
        named: Any = roles
        match unpack(node):
            case _ if filling(node) is not None:
                return call(aten.full.default, sizes, filling(node), dtype=dtype)
            case _ if not new:
                counted = self.build.cast(self.positions[named[-1]], dtype)
                return call(aten.reshape.default, counted, sizes)
            case (aten.reshape.default | aten.expand.default) as op, x, _:
                return call(op, new[x], sizes)
            case aten.slice.Tensor, x, dim, *_ if roles[dim]:
                return call(aten.index_select.default, new[x], dim, self.positions[named[dim]])
            case op, x, diagonal if op in TRIANGLES:
                rows, columns = (self.positions[role] for role in named[-2:])
                ahead = call(aten.sub.Tensor, columns, call(aten.unsqueeze.default, rows, 1))
                kept = call(
                    aten.le.Scalar if op is aten.tril.default else aten.ge.Scalar, ahead, diagonal
                )
                if dtype == torch.bool:  # which Where does not take
                    return call(aten.logical_and.default, kept, new[x])
                return call(aten.where.ScalarOther, kept, new[x], 0)
        target: Any = node.target
        return call(target, *fx.map_arg(args(node), new.__getitem__), **node.kwargs)
