"""One program for all  ->  a program for each rank, on its own pieces.

Expects collectives in place. Leaves a program whose `rank_programs` have the same collectives in
the same order, and weights whose recipes select the rank's share.
"""

from typing import Any

import numpy as np
import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.execute import join_ranks
from lora_graph.graph.placements import Partial, Split
from lora_graph.graph.program import (
    facts,
    name_of,
    new_program,
    recipe_of,
    require,
    shape_of,
    tidy,
    unpack,
)
from lora_graph.weights.recipes import ZEROS, Values, runs_of, select

aten = torch.ops.aten

_MOST_SLICES = 16  # beyond this, one gather by index beats slicing and joining


def split(program: fx.GraphModule) -> fx.GraphModule:
    require(program, meta.SETTLED, by="insert_collectives", then="split")
    ranks = [_Rank(program, rank).program for rank in range(facts(program).ranks)]
    return join_ranks(program, ranks)


class _Rank:
    def __init__(self, whole: fx.GraphModule, rank: int) -> None:
        self.rank, self.ranks = rank, facts(whole).ranks
        graph = fx.Graph()
        self.program = new_program(graph, facts(whole))
        self.local = {x: graph.node_copy(x) for x in whole.graph.find_nodes(op="placeholder")}
        self.build = Builder(graph.output(()))
        for node in whole.graph.nodes:
            if node.op == "call_function":
                self.build.module = node.meta[meta.MODULE]
                self.local[node] = self._localise(node)
        self.build.node.args = fx.map_arg(whole.graph.output_node().args, self.local.__getitem__)
        tidy(self.program)

    def _localise(self, node: fx.Node) -> fx.Node:
        build, placement = self.build, node.meta[meta.PLACEMENT]
        match unpack(node), placement:
            case (ops.take_share, x), Split(dim=dim):
                return self._take(self.local[x], dim, placement.indices(self.rank))
            case (ops.all_gather, x, dim, _), _:
                return self._gather(self.local[x], x.meta[meta.PLACEMENT], shape_of(node)[dim])
            case (aten.embedding.default, table, ids, *_), Partial():
                return self._look_up(self.local[table], self.local[ids], table.meta[meta.PLACEMENT])
            case (aten.reshape.default, x, _), Split():
                return build.reshape(self.local[x], self._shape(node))
            case (aten.expand.default, x, _), Split():
                sizes = [build.size(size) for size in self._shape(node)]
                return build.call(aten.expand.default, self.local[x], sizes)
            case (aten.slice.Tensor, x, dim, start, stop, step), _ if _split_on(x, dim):
                kept = range(shape_of(x)[dim])[start:stop:step]
                held = x.meta[meta.PLACEMENT].indices(self.rank)
                return self._take(self.local[x], dim, np.flatnonzero(np.isin(held, kept)))
        return build.copy(node, self.local.__getitem__)

    def _shape(self, node: fx.Node) -> list[Any]:
        shape, placement = list(shape_of(node)), node.meta[meta.PLACEMENT]
        shape[placement.dim] = placement.width(self.rank)
        return shape

    def _take(self, x: fx.Node, dim: int, indices: np.ndarray) -> fx.Node:
        """`x` at `indices` along `dim`."""
        build = self.build
        if recipe := recipe_of(x):
            return build.weight(select(recipe, dim, indices), name_of(x))
        indices = indices.clip(min=0)  # what padding holds does not matter
        steps = np.unique(np.diff(indices))
        if len(steps) == 1 and steps[0] > 1:
            return build.slice(x, dim, int(indices[0]), int(indices[-1]) + 1, int(steps[0]))
        runs = runs_of(indices)
        if len(runs) > _MOST_SLICES:
            stored = build.weight(Values(torch.from_numpy(indices)), f"{build.module}.indices")
            return build.call(aten.index_select.default, x, dim, stored)
        parts = [build.slice(x, dim, start, start + count) for start, count in runs]
        return build.cat(parts, dim)

    def _gather(self, x: fx.Node, placement: Split, size: int) -> fx.Node:
        """The pieces must be equal, so pad before; after, drop padding and copies, and sort."""
        dim, width = placement.dim, max(map(placement.width, range(self.ranks)))
        if missing := width - placement.width(self.rank):
            padding = [0, 0] * (len(shape_of(x)) - 1 - dim) + [0, missing]
            x = self.build.call(aten.constant_pad_nd.default, x, padding)
        joined = self.build.call(ops.all_gather, x, dim, self.ranks)
        joined.meta[meta.PIECES] = placement
        places = np.empty(size, np.int64)
        for rank in reversed(range(self.ranks)):
            held = placement.indices(rank)
            places[held[held != ZEROS]] = rank * width + np.flatnonzero(held != ZEROS)
        return self._take(joined, dim, places)

    def _look_up(self, table: fx.Node, ids: fx.Node, placement: Split) -> fx.Node:
        """This rank's rows for its own ids, and zeros for the others'."""
        call = self.build.call
        start, count = placement.units[self.rank][0]
        rows = call(aten.sub.Tensor, ids, max(start, 0))
        own = call(aten.clamp.default, rows, 0, count - 1)
        found = call(aten.embedding.default, table, own)
        if start == ZEROS:
            return found  # padding alone, which is all zeros
        foreign = self.build.reshape(call(aten.ne.Tensor, rows, own), (*shape_of(ids), 1))
        return call(aten.masked_fill.Scalar, found, foreign, 0.0)


def _split_on(x: fx.Node, dim: int) -> bool:
    placement = x.meta[meta.PLACEMENT]
    return isinstance(placement, Split) and placement.dim == dim % len(shape_of(x))
