"""What transformers' masks and indexers come to when no row has padding.

Theirs count each row's real tokens first, which makes every result depend on the whole row.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lora_graph.graph import ops, sparse


def unpadded_for(function: Any) -> Callable[..., Any] | None:
    """Some models have a function of the same name that takes other arguments."""
    if not inspect.isfunction(function) or not function.__module__.startswith("transformers."):
        return None
    ours = _FUNCTIONS.get(function.__name__)
    return ours if ours and _parameters(ours) == _parameters(function) else None


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def chunked_overlay(chunk_size: int, left_padding: Tensor) -> Callable[..., Tensor]:
    return lambda row, head, query, key: query // chunk_size == key // chunk_size


def prepare_indexer_keys(keys: Tensor, attention_mask: Tensor, **kwargs: Any) -> Tensor:
    return sparse.key_groups(keys, 1, None).squeeze(2)


def prepare_compression_groups(
    states: Tensor, attention_mask: Tensor, group_size: int, tail: None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    return sparse.key_groups(states, group_size, None), None


def select_indexer_tokens(
    scores: Tensor, attention_mask: Tensor, budget: int, **kwargs: Any
) -> Tensor:
    return select_compression_indices(scores, attention_mask, budget, 1)


def select_compression_indices(
    scores: Tensor,
    attention_mask: Tensor,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **kwargs: Any,
) -> Tensor:
    positions = ops.positions(torch.zeros(scores.shape[:2]))
    picks = sparse.top_keys(scores, positions, budget, group_size)
    return picks if include_tail else picks[..., : budget // group_size * group_size]


def build_attention_mask_from_topk(
    config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int
) -> Tensor:
    return sparse.picked_mask(topk_indices.long(), torch.arange(kv_length))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(chunked_overlay, prepare_indexer_keys, prepare_compression_groups),
        *(select_indexer_tokens, select_compression_indices, build_attention_mask_from_topk),
    )
}
