"""Scans, convolutions and running sums start from what the last step left."""

import torch
from torch import fx

from lora_graph.graph import ops, recurrent
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, dtype_of, shape_of
from lora_graph.passes.state.step import Rewrite, Step, state_rule

aten = torch.ops.aten


@state_rule(ops.gated_scan)
def gated_scan(node: fx.Node, step: Step) -> Rewrite | None:
    def rewrite(build: Builder) -> fx.Node:
        batch, _, channels = shape_of(node)
        past = step.past(build, "state", [channels])
        states = build.call(ops.gated_scan, *args(node)[:2], past)
        last = build.call(ops.take_tokens, states, step.last_places)
        step.carry(past, build.reshape(last, (batch, channels)))
        return states

    return rewrite if step.by_token(node) and args(node)[2] is None else None


@state_rule(recurrent.linear_attention)
def linear_attention(node: fx.Node, step: Step) -> Rewrite | None:
    """A token that writes zeros and has a decay of zero leaves the state as it was."""

    def rewrite(build: Builder) -> fx.Node:
        q, *writing, key_size, value_size, scale = args(node)
        past = step.past(build, "state", [shape_of(node)[2] // value_size, key_size, value_size])
        # All of them, since padding may hold NaN after an attention.
        blanked = [x and step.blank_padding(build, x) for x in writing]
        call = build.call(recurrent.carried_linear_attention, q, *blanked, past, scale)
        return step.carry_in_place(build, call, [past])

    return rewrite if step.by_token(node) else None


@state_rule(recurrent.causal_conv)
def causal_conv(node: fx.Node, step: Step) -> Rewrite | None:
    """The state is the last inputs that the taps reach."""

    def rewrite(build: Builder) -> fx.Node:
        x, weight, bias, dilation, _ = args(node)
        reach = recurrent.reach(shape_of(weight), dilation)
        past = step.past(build, "inputs", [reach, shape_of(x)[2]])
        window = build.cat([past, x], 1)
        step.carry(past, build.call(ops.take_tokens, window, step.places_after(reach)))
        return build.call(recurrent.causal_conv, window, weight, bias, dilation, False)

    return rewrite if step.by_token(node) else None


@state_rule(aten.cumsum.default)
def running_sum(node: fx.Node, step: Step) -> Rewrite | None:
    """Padding repeats a row's last sum, so that a count of positions stays inside its table."""

    def rewrite(build: Builder) -> fx.Node:
        past = step.past(build, "sum", [1, *shape_of(node)[2:]], dtype_of(node))
        terms = step.blank_padding(build, build.cast(args(node)[0], dtype_of(node)))
        sums = build.call(aten.add.Tensor, build.call(aten.cumsum.default, terms, 1), past)
        step.carry(past, build.call(ops.take_tokens, sums, step.last_places))
        return sums

    return rewrite if step.by_token(node) else None
