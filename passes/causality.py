"""Finds whether a mask hides later tokens, and what else it says.

transformers' own masks are one op. A mask that a model writes out is first read as a function of
positions, and then computed. Its tables are the only values that any pass reads, and only those
that are already in memory.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx

from lora_graph.graph import ops, sparse
from lora_graph.graph.builder import Builder
from lora_graph.graph.execute import evaluate
from lora_graph.graph.program import args, recipe_of, shape_of, unpack
from lora_graph.passes.masks import read_mask
from lora_graph.passes.uniform import filling
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Stored, walk

aten = torch.ops.aten

HIDING = -1e4  # a score that is lowered by this much has no weight left in fp32
_TRIED_WHOLE = 4096  # a model that takes no more tokens has its masks computed in full
_TRIED = 128  # of any other's, this many positions


@dataclass(frozen=True)
class Causal:
    window: int  # 0 for none
    rest: fx.Node | None  # what must still be added to the scores


class Causality:
    """Remembers each mask, since a model's layers share them."""

    def __init__(self) -> None:
        self._found: dict[fx.Node, Causal | None] = {}

    def of(self, build: Builder, masks: list[fx.Node], batch: Any, seq: Any) -> Causal | None:
        """Of the sum of `masks`. None unless it is causal, and the rest follows from positions."""
        windows, rest = [], []
        for term in (term for mask in masks for term in _terms(mask) if filling(term) != 0):
            if term not in self._found:
                self._found[term] = _judge(build, term, batch, seq)
            found = self._found[term]
            windows += [found.window] if found else []
            if left := found.rest if found else term:
                rest.append(build.reshape(left, (1,) * (4 - len(shape_of(left))) + shape_of(left)))
        if not windows or not all(read_mask(x, batch, seq) for x in rest):
            return None
        total = reduce(lambda a, b: build.call(aten.add.Tensor, a, b), rest) if rest else None
        return Causal(min(filter(None, windows), default=0), total)


def known_value(node: Any) -> float | None:
    """The value of a number, or of a tensor that is one number."""
    if recipe_of(node) and set(shape_of(node)) <= {1}:
        return None if (value := in_memory(node)) is None else value.item()
    return filling(node)


def in_memory(node: Any) -> Tensor | None:
    """A weight's values, unless they lie in a file."""
    return read(recipe) if (recipe := recipe_of(node)) and _is_in_memory(node) else None


def _is_in_memory(node: fx.Node) -> bool:
    recipe = recipe_of(node)
    return recipe is not None and not any(isinstance(part, Stored) for part in walk(recipe))


def _terms(mask: fx.Node) -> list[fx.Node]:
    match unpack(mask):
        case aten.add.Tensor, fx.Node() as a, fx.Node() as b if not mask.kwargs:
            if ops.causal_mask in (a.target, b.target):
                return [*_terms(a), *_terms(b)]
    return [mask]


def _judge(build: Builder, term: fx.Node, batch: Any, seq: Any) -> Causal | None:
    if term.target is ops.causal_mask:
        return Causal(args(term)[1], None)
    if term.target is sparse.picked_mask and args(term)[0].target is sparse.top_keys:
        return Causal(0, term)
    if shape_of(term)[2:] != (seq, seq) or not (reading := read_mask(term, batch, seq)):
        return None
    if reading.by_query or not all(map(_is_in_memory, reading.fixed)):
        return None
    most = build.facts.max_sizes.get(build.facts.axes[seq], 1 << 62)
    whole = most <= _TRIED_WHOLE and shape_of(term)[1] == 1
    length = most if whole else min(most, _TRIED)
    values = evaluate(term, {batch: 1, seq: length})[0]
    hidden = values <= values.diagonal(dim1=1, dim2=2).unsqueeze(2) + HIDING
    window = length - int(hidden[0, -1].sum())
    if not (hidden | ~ops.hidden(torch.arange(length), torch.arange(length), 0)).all():
        return None
    plain = ops.hidden(torch.arange(length), torch.arange(length), window)
    if whole and torch.equal(hidden[0], plain) and not values[0][~plain].any():
        return Causal(window if window < length else 0, None)
    return Causal(0, term)
