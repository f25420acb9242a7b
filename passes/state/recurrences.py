"""gated_scan(a, b)  ->  gated_scan(a, b, past state)"""

from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, shape_of
from lora_graph.passes.state.step import Rewrite, Step, state_rule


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
