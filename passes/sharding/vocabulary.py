"""Finds the vocabulary's tables and head, and lays their rows out over the ranks."""

import torch
from torch import fx

from lora_graph.errors import InputError
from lora_graph.graph import meta
from lora_graph.graph.placements import Split
from lora_graph.graph.program import args, calls, facts, outputs, recipe_of, shape_of
from lora_graph.layout import VocabLayout
from lora_graph.passes.bound_inputs import origin
from lora_graph.weights.recipes import ZEROS

aten = torch.ops.aten


def find_vocabulary(program: fx.GraphModule) -> tuple[list[fx.Node], list[fx.Node]]:
    """The lookups and the heads. Sets the program's layout.

    The vocabulary is the one that a layer hints at, or the largest table that an input indexes.
    """
    known = facts(program)
    lookups = [node for node in calls(program, aten.embedding.default) if _looks_up_ids(node)]
    heads = [node for node in calls(program, aten.linear.default) if _is_last_product(node)]
    sizes = {node: shape_of(args(node)[node in heads])[0] for node in lookups + heads}
    hinted = [node for node in sizes if node.meta.get(meta.HINT) == "vocabulary"]
    size = max((sizes[node] for node in hinted or lookups), default=None)
    if size is None:
        if known.vocab_widths is not None:
            raise InputError(
                "This model looks no input up in a table, so it has no vocabulary to lay out. "
                "Leave out the vocabulary layout."
            )
        return [], []
    if known.vocab_widths is None:
        known.layout = VocabLayout.even(size, known.ranks)
    else:
        known.layout = VocabLayout(known.vocab_widths, size)
        if known.layout.storage_size > (most := 2 * size + 1024 * known.ranks):
            raise InputError(
                f"The layout stores {known.layout.storage_size:,} rows for a vocabulary of "
                f"{size:,}; the limit is {most:,}. Pad less, or leave the layout out."
            )
    return [n for n in lookups if sizes[n] == size], [n for n in heads if sizes[n] == size]


def split_by_layout(layout: VocabLayout, dim: int) -> Split:
    shares = []
    for rank, width in enumerate(layout.widths):
        tokens = layout.tokens(rank)
        runs = (tokens.start, len(tokens)), (ZEROS, width - len(tokens))
        shares.append(tuple(run for run in runs if run[1]))
    return Split(dim, tuple(shares))


def _looks_up_ids(node: fx.Node) -> bool:
    """Only an input's own values are checked against the table, and a split one hides strays."""
    source, offset = origin(args(node)[1])
    return bool(recipe_of(node.args[0])) and source.op == "placeholder" and not offset


def _is_last_product(node: fx.Node) -> bool:
    """Whether `node`'s features become an output's last axis."""
    assert node.graph.owning_module is not None
    features = shape_of(node)[-1:]
    while node not in outputs(node.graph.owning_module):
        if len(node.users) != 1:
            return False
        node = next(iter(node.users))
        is_plain = (
            isinstance(node.meta["val"], torch.Tensor) and node.target is not aten.linear.default
        )
        if not is_plain or shape_of(node)[-1:] != features:
            return False
    return True
