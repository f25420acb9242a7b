"""Follows units through a program, and finds which products are columns and which are rows.

A product whose input is whole is a *column*: its output features are split. A product that
contracts split features is a *row*: its output is a partial sum. Where an op has no rule for a
split input, that value is *gathered*, and is whole for all its users.
"""

import numpy as np
import torch
from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.program import args, recipe_of, shape_of
from lora_graph.passes.declining import declined
from lora_graph.passes.sharding.deal import Deal
from lora_graph.passes.sharding.rules import rule_for
from lora_graph.passes.sharding.units import Labels, Units, labelled_dims, spread

aten = torch.ops.aten

PRODUCTS = (aten.linear.default, ops.expert_linear)
_MOVES = (aten.slice.Tensor, aten.reshape.default, aten.permute.default)


class Regions:
    """Each finding changes what is split downstream, so the walk repeats until none is new."""

    def __init__(self, program: fx.GraphModule, ranks: int, vocabulary: set[fx.Node]) -> None:
        self.program = program
        self.gathered: set[fx.Node] = set(program.graph.output_node().all_input_nodes)
        self.kept_whole: dict[fx.Node, str] = {}
        self._wanted = vocabulary
        self._shared = ranks > 1
        while True:
            if self._follow():
                self.deal = Deal(self.units, self.made.values(), ranks)
                if not (self._gather_lone_units() or self._keep_narrow_columns_whole()):
                    return

    def _follow(self) -> bool:
        """One walk; False if it gathered a value that an earlier node had taken as split."""
        self.units = Units()
        self.columns: dict[fx.Node, Labels] = {}
        self.rows: dict[fx.Node, Labels] = {}  # the labels of the features that each contracts
        self.made: dict[fx.Node, Labels] = {}  # includes the values that are then gathered
        settled = True
        for node in self.program.graph.nodes:
            if node.op != "call_function" or node.target is aten.sym_size.int:
                continue
            if split := [x for x in node.all_input_nodes if x in self.units.labels]:
                if self._pass_through(node):
                    continue
                for x in split:
                    settled &= self._gather(x, node)
            if _has_weights(node) and node not in self.kept_whole:
                self._start(node)
        return settled

    def _start(self, node: fx.Node) -> None:
        x = args(node)[0]
        if node.meta.get(meta.HINT) == "row":
            self.rows[node] = self.units.along(node, x, -1)
        else:
            *leading, features = shape_of(node)
            self.columns[node] = self.units.fresh([1] * len(leading) + [features])
            self._label(node, self.columns[node])

    def _pass_through(self, node: fx.Node) -> bool:
        x = node.all_input_nodes[0]
        if _has_weights(node):
            labels = self.units.of(x)
            if labels is None or labelled_dims(labels) != {labels.ndim - 1}:
                return False
            self.rows[node] = spread(labels, shape_of(x), [-1])
            return True
        rule = rule_for(node)
        labels = rule(node, self.units) if rule else None
        if labels is None or not _fit_each_output(labels, node):
            return False
        self._label(node, labels)
        return True

    def _label(self, node: fx.Node, labels: Labels) -> None:
        self.made[node] = labels
        if node not in self.gathered:
            self.units.labels[node] = labels

    def _gather(self, value: fx.Node, user: fx.Node) -> bool:
        """Gather before any moves of data, so that pieces of one product share a collective."""
        if self._shared:
            declined(user, "split", f"no sharding rule takes {value.name} in pieces")
        source = value
        while source.target in _MOVES:
            source = source.all_input_nodes[0]
        self.gathered.add(source)
        self.units.labels.pop(value)
        return source is value and min(value.users) is user

    def _gather_lone_units(self) -> bool:
        """A row needs two units or more to share out."""
        lone = {args(row)[0] for row, labels in self.rows.items() if self.deal.count(labels) < 2}
        new = (lone & set(self.made)) - self.gathered
        self.gathered |= new
        return bool(new)

    def _keep_narrow_columns_whole(self) -> bool:
        """A column that no row finishes costs a gather, which a router is not worth."""
        finished = np.zeros(len(self.units), bool)
        for labels in self.rows.values():
            finished[self.units.find(labels)] = True
        for queries, keys in self.units.groups:
            finished[self.units.find(keys)] |= finished[self.units.find(queries)]
        count = len(self.kept_whole)
        for node, labels in self.columns.items():
            out, contracted = shape_of(args(node)[1])[-2:]
            asked = node in self._wanted or meta.HINT in node.meta
            if (
                out < max(16, contracted / 8)
                and not asked
                and not finished[self.units.find(labels)].any()
            ):
                self.kept_whole[node] = "it is too narrow to be worth a gather"
        return len(self.kept_whole) > count


def _fit_each_output(labels: Labels, node: fx.Node) -> bool:
    several = node.meta["val"]
    return not isinstance(several, list | tuple) or all(
        x.ndim == labels.ndim and all(x.shape[d] == labels.shape[d] for d in labelled_dims(labels))
        for x in several
    )


def _has_weights(node: fx.Node) -> bool:
    """Whether `node` is a product by a stored matrix, with a stored bias if it has one."""
    if node.target not in PRODUCTS or not recipe_of(node.args[1]):
        return False
    if node.target is ops.expert_linear:
        return True
    _, weight, bias = args(node)
    fits = bias is None or (recipe_of(bias) and shape_of(bias) == shape_of(weight)[:1])
    return len(shape_of(weight)) == 2 and bool(fits)
