"""The registry of state rules, and the step in which a rule rewrites its op."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from lora_graph.graph import meta
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import inputs, outputs, shape_of
from lora_graph.manifest.graphs import STEP_INPUTS
from lora_graph.passes.time_axis import TimeAxis
from lora_graph.private.torch import op_of

aten = torch.ops.aten

# Given a builder at the op, it returns the op's new result, or None to keep the op.
Rewrite = Callable[[Builder], fx.Node | None]
StateRule = Callable[[fx.Node, "Step"], Rewrite | None]

RULES: dict[Any, StateRule] = {}


def state_rule(*targets: Any) -> Callable[[StateRule], StateRule]:
    """Register `rule(node, step)` for ops. It is asked only if the op mixes tokens.

    It changes nothing. It returns the rewrite that makes the op run on the new tokens alone, or
    None if no state holds what the op needs. The rewrites run only if every such op has one.
    """

    def register(rule: StateRule) -> StateRule:
        RULES.update(dict.fromkeys(map(op_of, targets), rule))
        return rule

    return register


class Step:
    """One rank's decoder, and the values that its rewrites share."""

    def __init__(self, program: fx.GraphModule) -> None:
        self.program, self.time = program, TimeAxis(program)
        self.ids = inputs(program)[0]
        self.past_lengths, self.new_lengths, self.wanted = (
            program.graph.find_nodes(op="placeholder", target=name)[0] for name in STEP_INPUTS
        )
        self.top = Builder(inputs(program)[-1].next)
        self.ragged = True  # whether the rows of one step may differ in their lengths
        self.refill_at: set[int] = set()
        # For an op whose rewrite makes some of its inputs anew: the nodes that the rewrite reads.
        self.reads: dict[fx.Node, list[fx.Node]] = {}
        self._layers: dict[fx.Node, int] = {}
        self._made: dict[Any, Any] = {}

    def by_token(self, *nodes: fx.Node) -> bool:
        """Whether each is [batch, seq, ...fixed sizes]."""
        tokens = (self.time.batch, self.time.seq)
        return all(shape_of(x)[:2] == tokens and self.time.token_dims(x) == {0, 1} for x in nodes)

    def past(
        self, build: Builder, name: str, shape: Sequence[Any], dtype: torch.dtype = torch.float32
    ) -> fx.Node:
        """A new input [batch, *shape], which is zeros at a row's first step."""
        layer = self._layers.setdefault(build.node, len(self._layers))
        return build.input(f"past_{name}_{layer}", [self.ids.meta["val"].shape[0], *shape], dtype)

    def carry(
        self,
        past: fx.Node,
        present: fx.Node,
        kind: meta.StateKind = "recurrent",
        in_place: bool = False,
    ) -> None:
        """Make `present`, the state after each row's last real token, the next step's `past`."""
        past.meta[meta.STATE] = meta.Carried(kind, len(outputs(self.program)))
        past.meta[meta.IN_PLACE] = in_place
        self.program.graph.output_node().args = ((*outputs(self.program), present),)

    def carry_in_place(
        self,
        build: Builder,
        call: fx.Node,
        pasts: Sequence[fx.Node],
        kind: meta.StateKind = "recurrent",
    ) -> fx.Node:
        """The result of a kernel that gives it and then the presents, which may be the pasts."""
        for index, past in enumerate(pasts, 1):
            self.carry(past, build.call(operator.getitem, call, index), kind, in_place=True)
        return build.call(operator.getitem, call, 0)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gave the first time that `key` was asked for."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def blank_padding(self, build: Builder, x: fx.Node) -> fx.Node:
        """`x`, [batch, seq, ...], with zeros after each row's last real token."""
        shape = (self.time.batch, self.time.seq, *[1] * (len(shape_of(x)) - 2))
        padding = self.once(shape, lambda: self.top.reshape(self._padding, shape))
        return build.call(aten.masked_fill.Scalar, x, padding, 0)

    def places_after(self, count: int) -> fx.Node:
        """[batch, count]: the places that follow each row's last real token."""

        def make() -> fx.Node:
            steps = self.top.call(aten.arange.default, count)
            return self.top.call(aten.add.Tensor, self._column(self.new_lengths), steps)

        return self.once(("after", count), make)

    @cached_property
    def places(self) -> fx.Node:
        return self.top.call(aten.arange.default, self.top.size(self.time.seq))

    @cached_property
    def last_places(self) -> fx.Node:
        """[batch, 1]: where each row's last real token is."""
        return self._column(self.top.call(aten.sub.Tensor, self.new_lengths, 1))

    @cached_property
    def positions(self) -> fx.Node:
        """Padding repeats a row's last position, so that it stays inside any table."""
        places = self.top.call(aten.minimum.default, self.places, self.last_places)
        positions = self.top.call(aten.add.Tensor, places, self._column(self.past_lengths))
        positions.meta[meta.POSITIONS] = True
        return positions

    @cached_property
    def lengths(self) -> tuple[fx.Node, ...]:
        """As GroupQueryAttention takes them: new tokens, last positions, and the longest row."""
        call = self.top.call
        totals = call(aten.add.Tensor, self.past_lengths, self.new_lengths)
        lengths = self.new_lengths, call(aten.sub.Tensor, totals, 1), call(aten.max.default, totals)
        return tuple(self.top.cast(x, torch.int32) for x in lengths)

    @cached_property
    def _padding(self) -> fx.Node:
        return self.top.call(aten.gt.Tensor, self.places, self.last_places)

    def _column(self, by_row: fx.Node) -> fx.Node:
        return self.top.reshape(by_row, (self.time.batch, 1))
