"""Decides where every tensor lies.

Expects a simplified program. Changes no op. Leaves on each tensor `meta.PLACEMENT`, as its op
makes it, and on each op `meta.NEEDS`: the placement that it needs of each input.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from lora_graph.graph import meta
from lora_graph.graph.placements import Partial, Placement, Replicate, Split
from lora_graph.graph.program import args, facts, is_tensor, name_of, recipe_of, shape_of, unpack
from lora_graph.manifest.bundle import Replicated
from lora_graph.passes.sharding.regions import PRODUCTS, Regions
from lora_graph.passes.sharding.units import Labels
from lora_graph.passes.sharding.vocabulary import find_vocabulary, split_by_layout

aten = torch.ops.aten

Needs = dict[fx.Node, Placement]


def place(program: fx.GraphModule) -> fx.GraphModule:
    known = facts(program)
    tables, heads = find_vocabulary(program)
    placer = _Placer(program, Regions(program, known.ranks, set(heads)), tables, heads)
    for node in program.graph.nodes:
        placement, needs = placer.place(node) if known.ranks > 1 else (Replicate(), {})
        node.meta[meta.PLACEMENT] = placement
        node.meta[meta.NEEDS] = {x: needs.get(x, Replicate()) for x in node.all_input_nodes}
        node.meta[meta.COLUMN] = node in placer.regions.columns and node not in heads
    if known.ranks > 1:
        known.replicated = _replicated(program, placer.regions)
    return program


class _Placer:
    def __init__(
        self, program: fx.GraphModule, regions: Regions, tables: list[fx.Node], heads: list[fx.Node]
    ) -> None:
        self.regions, self.tables, self.layout = regions, tables, facts(program).layout
        self.logits = [
            self._features(regions.columns[head]) for head in heads if head in regions.columns
        ]
        self.logits = [labels for labels in self.logits if self._moves_as_one(labels)]

    def place(self, node: fx.Node) -> tuple[Placement, Needs]:
        regions = self.regions
        if node.target is aten.sym_size.int:
            return Replicate(), {x: x.meta[meta.PLACEMENT] for x in node.all_input_nodes}
        if node in self.tables and self.layout:
            return Partial(), {args(node)[0]: split_by_layout(self.layout, 0)}
        if node in regions.rows:
            x, weight = args(node)[:2]
            labels = regions.rows[node]
            terms = regions.deal.placement(labels, once=True)
            if not isinstance(terms, Split):
                return Replicate(), {}
            return Partial(), {x: self._of(labels), weight: _on(terms, weight, -1)}
        if node in regions.columns:
            placement = self._of(regions.columns[node])
            _, weight, bias = args(node)
            needs = {weight: _on(placement, weight, -2)}
            if node.target is aten.linear.default and bias:
                needs[bias] = _on(placement, bias, 0)
            return placement, needs
        if node in regions.made:
            units = regions.units
            given = {x: units.cuts.get((node, x), units.of(x)) for x in node.all_input_nodes}
            needs = {x: self._of(labels) for x, labels in given.items() if labels is not None}
            return self._of(regions.made[node]), needs
        if terms_of_sum := _stays_partial(node):
            return Partial(), dict.fromkeys(terms_of_sum, Partial())
        return Replicate(), {}

    def _of(self, labels: Labels) -> Placement:
        for logits in self.logits:
            if (
                self.layout
                and labels.size == len(logits)
                and np.array_equal(self._features(labels), logits)
            ):
                return split_by_layout(self.layout, int(np.argmax(labels.shape)))
        return self.regions.deal.placement(labels)

    def _features(self, labels: Labels) -> Labels:
        return self.regions.units.find(labels).ravel()

    def _moves_as_one(self, logits: Labels) -> bool:
        """The layout can stand in for the deal if no op cuts or joins the head's features."""
        is_logit = np.zeros(len(self.regions.units), bool)
        is_logit[logits] = True
        touched = (x for x in self.regions.made.values() if is_logit[self._features(x)].any())
        same = all(
            x.shape[-1] == x.size and np.array_equal(self._features(x), logits) for x in touched
        )
        return same and is_logit.sum() == len(logits)


def _on(placement: Placement, weight: fx.Node, dim: int) -> Placement:
    if isinstance(placement, Split):
        return replace(placement, dim=dim % len(shape_of(weight)))
    return placement


def _stays_partial(node: fx.Node) -> list[fx.Node]:
    """The partial inputs of an op that is linear in them, so that the sum can wait."""

    def is_open(x: Any) -> bool:
        if not is_tensor(x) or x.meta[meta.PLACEMENT] != Partial() or len(x.users) > 1:
            return False
        return x.target is not aten.linear.default or x.args[2] is None  # a bias follows the sum

    match unpack(node):
        case aten.add.Tensor, a, b if is_open(a) and is_open(b):
            return [a, b]
        case aten.mul.Tensor, a, b if is_tensor(b) and is_open(a) != is_open(b):
            x, gate = (a, b) if is_open(a) else (b, a)
            return [x] if shape_of(x) == shape_of(node) and not recipe_of(gate) else []
        case aten.sum.dim_IntList, x, *_ if is_open(x):
            return [x]
        case aten.reshape.default | aten.permute.default, x, _ if is_open(x):
            return [x]
    return []


def _replicated(program: fx.GraphModule, regions: Regions) -> list[Replicated]:
    """The matrices that every rank holds whole, and why."""
    found = {}
    for node in program.graph.nodes:
        recipe = recipe_of(node)
        if recipe is None or sum(size > 1 for size in recipe.shape) < 2:
            continue
        for user in node.users:
            if user.meta[meta.NEEDS][node] == Replicate():
                size = math.prod(recipe.shape) * recipe.dtype.itemsize
                found[name_of(node)] = Replicated(
                    name=name_of(node), size=size, reason=_why(user, regions)
                )
    return list(found.values())


def _why(user: fx.Node, regions: Regions) -> str:
    if user in regions.kept_whole:
        return regions.kept_whole[user]
    if user in regions.columns:
        return "its features form one unit, which every rank needs"
    if user.target is aten.embedding.default:
        return "it is not the vocabulary's table"
    if user.target in PRODUCTS:
        return "its product is not by a stored matrix and bias alone"
    return f"no rule splits a weight of {getattr(user.target, '__name__', user.op).split('.')[0]}"
