"""positions  ->  positions + past_lengths, however the model counts them."""

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, dtype_of, shape_of, unpack
from lora_graph.passes.state.step import Rewrite, Step, state_rule

aten = torch.ops.aten


@state_rule(ops.positions)
def positions(node: fx.Node, step: Step) -> Rewrite:
    return lambda build: step.positions


@state_rule(aten.arange.default, aten.arange.start)
def count(node: fx.Node, step: Step) -> Rewrite | None:
    if shape_of(node) != (step.time.seq,) or args(node)[:-1] not in ((), (0,)):
        return None
    return lambda build: build.cast(_first_row(step, build), dtype_of(node))


@state_rule(aten.slice.Tensor)
def first_rows_of_table(node: fx.Node, step: Step) -> Rewrite | None:
    table, dim, start, _, stride = args(node)
    if start or stride != 1 or shape_of(node)[dim] != step.time.seq or step.time.token_dims(table):
        return None
    return lambda build: build.call(aten.index_select.default, table, dim, _first_row(step, build))


@state_rule(aten.max.default)
def switch(node: fx.Node, step: Step) -> Rewrite | None:
    """The greatest position, if it is read only to ask whether the length is past some number."""
    once = [unpack(user) for user in node.users]
    twice = [unpack(x) for user in node.users for x in user.users]
    match args(node)[0].target, once, twice:
        case ops.positions, [(aten.add.Tensor, _, 1)], [(aten.gt.Scalar, _, int(length))]:

            def note(build: Builder) -> None:
                step.ragged = False
                step.refill_at.add(length)

            return note
    return None


def _first_row(step: Step, build: Builder) -> fx.Node:
    """One set of positions for all the rows, which must then agree."""
    step.ragged = False
    return build.call(aten.select.int, step.positions, 0, 0)
