"""Gives each op that mixes tokens a state, so that a step runs only the new tokens.

    attention(q, k, v)  ->  cached_attention(q, k, v, past keys, past values, lengths)
    a recurrence        ->  the same from its past state, and its state after the new tokens
    positions           ->  positions + past_lengths

Expects a decoder, from `select_logits`. Each op's rule is in `state/`. If an op that mixes tokens
has none, the decoder stays one that reruns the sequence, and a note says why. Each new input has
`meta.STATE`.
"""

from torch import fx

from lora_graph.graph import meta
from lora_graph.graph.builder import Builder
from lora_graph.graph.kinds import packet
from lora_graph.graph.program import facts, outputs, rank_programs, tidy
from lora_graph.passes.declining import declined
from lora_graph.passes.state.step import RULES, Rewrite, Step


def add_state(program: fx.GraphModule) -> fx.GraphModule:
    known = facts(program)
    if known.decoder is None:
        return program
    steps = [Step(part) for part in rank_programs(program)]
    rewrites = {node: rewrite for step in steps for node, rewrite in _rewrites(step).items()}
    if stubborn := [node for node, rewrite in rewrites.items() if rewrite is None]:
        op = getattr(packet(stubborn[0]), "__name__", "an op")
        known.notes.append(
            f"{stubborn[0].meta[meta.MODULE] or 'forward'} mixes positions ({op}) in a way that no "
            "cache holds, so each step of generation reruns the whole sequence."
        )
        return program
    # No op is replaced until all are rewritten, so each rewrite finds the graph that its rule saw.
    results = {node: rewrite(Builder(node)) for node, rewrite in rewrites.items() if rewrite}
    for node, new in results.items():
        if new:
            node.replace_all_uses_with(new)
    known.decoder.cached = True
    known.decoder.ragged = steps[0].ragged
    known.decoder.refill_at = sorted(steps[0].refill_at)
    return tidy(program)


def _rewrites(step: Step) -> dict[fx.Node, Rewrite | None]:
    """For each op that mixes tokens and will still be read, in order."""
    # What follows the wanted tokens' selection is tokenwise already.
    selections = set(step.wanted.users)
    for node in step.program.graph.nodes:
        if selections.intersection(node.all_input_nodes):
            selections.add(node)
    rewrites, read = {}, set(outputs(step.program))
    for node in reversed(step.program.graph.nodes):
        if node in read:
            if node not in selections and not step.time.is_tokenwise(node):
                rewrites[node] = _ask_rule(node, step)
            read.update(step.reads.get(node, node.all_input_nodes))
    return dict(reversed(rewrites.items()))


def _ask_rule(node: fx.Node, step: Step) -> Rewrite | None:
    if rule := RULES.get(node.target) or RULES.get(packet(node)):
        return rule(node, step)
    return declined(node, "cache", "it mixes tokens and has no state rule")
