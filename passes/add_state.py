"""Gives each op that mixes tokens a state, so that a step runs only the new tokens.

    attention(q, k, v)  ->  cached_attention(q, k, v, past keys, past values, lengths)
    gated_scan(a, b)    ->  gated_scan(a, b, past state)
    positions           ->  positions + past_lengths

Expects a decoder, from `select_logits`. Each op's rule is in `state/`. If an op that mixes tokens
has none, the decoder stays one that reruns the sequence, and a note says why. Each new input has
`meta.STATE`.
"""

from torch import fx

from lora_graph.graph import meta
from lora_graph.graph.builder import Builder
from lora_graph.graph.kinds import packet
from lora_graph.graph.program import facts, rank_programs, tidy
from lora_graph.passes.declining import declined
from lora_graph.passes.state import attention, positions, recurrences  # noqa: F401  (they register)
from lora_graph.passes.state.step import RULES, Rewrite, Step


def add_state(program: fx.GraphModule) -> fx.GraphModule:
    known = facts(program)
    if known.decoder is None:
        return program
    steps = [Step(part) for part in rank_programs(program)]
    rewrites = {node: _rewrite(node, step) for step in steps for node in _mixers(step)}
    if stubborn := [node for node, rewrite in rewrites.items() if rewrite is None]:
        op = getattr(packet(stubborn[0]), "__name__", "an op")
        known.notes.append(
            f"{stubborn[0].meta[meta.MODULE] or 'forward'} mixes positions ({op}) in a way that no "
            "cache holds, so each step of generation reruns the whole sequence."
        )
        return program
    for node, rewrite in rewrites.items():
        if rewrite and (new := rewrite(Builder(node))):
            node.replace_all_uses_with(new)
    known.decoder.cached = True
    known.decoder.ragged = steps[0].ragged
    known.decoder.refill_at = sorted(steps[0].refill_at)
    return tidy(program)


def _rewrite(node: fx.Node, step: Step) -> Rewrite | None:
    if rule := RULES.get(node.target) or RULES.get(packet(node)):
        return rule(node, step)
    return declined(node, "cache", "it mixes tokens and has no state rule")


def _mixers(step: Step) -> list[fx.Node]:
    # What follows the wanted tokens' selection is tokenwise already.
    selections = set(step.wanted.users)
    mixers = []
    for node in step.program.graph.nodes:
        if node in selections or selections.intersection(node.all_input_nodes):
            selections.add(node)
        elif not step.time.is_tokenwise(node):
            mixers.append(node)
    return mixers
