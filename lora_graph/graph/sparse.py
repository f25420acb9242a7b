"""The ops of sparse attention, in which an indexer scores the earlier tokens and picks some.

The keys that it scores have an axis of their own, whose size the graph does not tie to `seq`. So
the ops that score them stay as they are when the keys come from a cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_graph.graph.ops import any_size, define


def _groups_shape(x: Tensor, size: int, count: Tensor | None) -> Tensor:
    *leading, tokens, features = x.shape
    fixed = isinstance(tokens, int) and count is None
    return x.new_empty(*leading, -(-tokens // size) if fixed else any_size(), size, features)


@define(_groups_shape)
def key_groups(x: Tensor, size: int, count: Tensor | None) -> Tensor:
    """The first `count` tokens of [..., tokens, features] in groups; the last pads its own."""
    tokens = x.shape[-2] if count is None else int(count)
    places = torch.arange(-(-tokens // size) * size).clamp(max=tokens - 1)
    return x[..., places.view(-1, size), :]


@define(lambda past, *_: past.new_empty(past.shape))
def append_tokens(past: Tensor, x: Tensor, places: Tensor) -> Tensor:
    """`past`, [batch, 1, capacity, features], with `x` at `places`, [batch, seq, 3]."""
    growth = max(0, int(places[..., 2].max()) + 1 - past.shape[2])
    return F.pad(past, (0, 0, 0, growth)).index_put(places.unbind(2), x)


def _picks_shape(scores: Tensor, positions: Tensor, budget: int, size: int) -> Any:
    return positions.new_empty(*positions.shape, budget // size * size + size - 1)


@define(_picks_shape)
def top_keys(scores: Tensor, positions: Tensor, budget: int, size: int) -> Tensor:
    """Each query's picks: the tokens of its best whole groups, and those after the last whole one.

    `scores` is [batch, seq, groups]. No pick lies after its query, and spare ones are negative.
    """
    counts, offsets = positions.unsqueeze(2) + 1, torch.arange(size)
    whole = torch.div(counts, size, rounding_mode="trunc")
    scores = scores.masked_fill(torch.arange(scores.shape[2]) >= whole, -torch.inf)
    best, groups = F.pad(scores, (0, budget // size), value=-torch.inf).topk(budget // size)
    groups = groups.masked_fill(best == -torch.inf, -1)
    if size == 1:
        return groups
    rest = whole * size + offsets[:-1]
    picks = (groups.unsqueeze(3) * size + offsets).flatten(2)
    return torch.cat([picks, rest.masked_fill(rest >= counts, -1)], 2)


def _mask_shape(picks: Tensor, keys: Tensor) -> Tensor:
    return picks.new_empty(picks.shape[0], 1, picks.shape[1], keys.shape[0], dtype=torch.float32)


@define(_mask_shape)
def picked_mask(picks: Tensor, keys: Tensor) -> Tensor:
    """The additive mask that shows each query its picks, of the positions `keys`."""
    hidden = torch.full((*picks.shape[:2], keys.shape[0] + 1), torch.finfo(torch.float32).min)
    places = torch.where(picks < keys.shape[0], picks + 1, 0).clamp(min=0)
    return hidden.scatter(2, places, torch.zeros(places.shape))[:, None, :, 1:]
