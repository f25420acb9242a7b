"""An indexer scores each new token against keys that it keeps in a cache of its own."""

import torch
from torch import fx

from lora_graph.graph import sparse
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, shape_of
from lora_graph.passes.state.step import Rewrite, Step, state_rule

aten = torch.ops.aten


@state_rule(sparse.key_groups)
def key_groups(node: fx.Node, step: Step) -> Rewrite | None:
    x, size, _ = args(node)

    def rewrite(build: Builder) -> fx.Node:
        batch, _, features = shape_of(x)
        past = step.past(build, "index_keys", [1, build.new_axis("capacity"), features])
        present = build.call(sparse.append_tokens, past, x, step.once("ends", lambda: _ends(step)))
        step.carry(past, present, "appended", in_place=True)
        groups = build.call(sparse.key_groups, present, size, step.lengths[2])
        return build.reshape(groups, (batch, -1, size, features))

    return rewrite if step.by_token(x) else None


def _ends(step: Step) -> fx.Node:
    """[batch, seq, 3]: the row, head and place in a cache of each new token, and of the padding."""
    top, batch, seq = step.top, step.time.batch, step.time.seq
    places = top.call(aten.add.Tensor, top.reshape(step.past_lengths, (batch, 1)), step.places)
    places = top.reshape(places, (batch, seq, 1))
    heads = top.call(aten.zeros_like.default, places)
    rows = top.reshape(top.call(aten.arange.default, top.size(batch)), (batch, 1, 1))
    return top.cat([top.call(aten.add.Tensor, heads, rows), heads, places], 2)


@state_rule(sparse.top_keys)
def top_keys(node: fx.Node, step: Step) -> Rewrite:
    """Padding may hold NaN, which has no place in an order."""
    scores, *others = args(node)
    return lambda build: build.call(sparse.top_keys, step.blank_padding(build, scores), *others)
