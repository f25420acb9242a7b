"""The loss and the choice of tokens, from each rank's own logits [..., its tokens].

Every rank calls these and gets the same result. Only a few numbers per position are exchanged.
"""

from dataclasses import replace
from numbers import Integral

import torch
import torch.distributed as dist
from torch import Tensor

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.nn.slices import Group, Slice
from lora_graph.nn.vocab import require_ids, token_slice


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    layout: VocabLayout,
    group: Group = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """F.cross_entropy over the last axis, in at least fp32. `target` holds global ids."""
    logits, tokens = _own_logits(logits, layout, group)
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"The reduction is {reduction!r}; it must be 'mean', 'sum' or 'none'.")
    if target.shape != logits.shape[:-1] or target.is_floating_point():
        raise InputError(
            f"The target is {target.dtype} of shape {list(target.shape)}, but logits of shape "
            f"{list(logits.shape)} need ids of shape {list(logits.shape[:-1])}."
        )
    target = target.long()
    counted = target != ignore_index
    require_ids(target[counted], layout.vocab_size, "target")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    peak = logits.detach().amax(-1) if tokens.width else logits.new_full(target.shape, -torch.inf)
    shifted = logits - tokens.all_reduce(peak, dist.ReduceOp.MAX)[..., None]
    mass = shifted.exp().sum(-1)
    place = target - tokens.start
    held = (place >= 0) & (place < tokens.width)
    chosen = torch.zeros_like(mass)
    if tokens.width:
        chosen = shifted.gather(-1, place.where(held, 0)[..., None])[..., 0].where(held, 0)
    mass, chosen = tokens.sum(torch.stack([mass, chosen]))
    losses = (mass.log() - chosen).where(counted, 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


def vocab_parallel_topk(
    logits: Tensor, k: int, layout: VocabLayout, group: Group = None
) -> torch.return_types.topk:
    """The `k` largest logits and their ids, largest first. Ties go to the lowest id."""
    logits, tokens = _own_logits(logits, layout, group)
    if not (isinstance(k, Integral) and 1 <= k <= layout.vocab_size):
        raise InputError(f"k is {k}; it must be from 1 to the vocabulary's {layout.vocab_size}.")
    values, places = _largest(logits, k)
    # Rank order is id order, so the second stable choice also prefers the lowest id.
    candidates = replace(tokens, widths=tuple(min(k, width) for width in tokens.widths))
    ids = candidates.gather(places + tokens.start)
    values, places = _largest(candidates.gather(values), k)
    return torch.return_types.topk((values, ids.gather(-1, places)))


def vocab_parallel_argmax(logits: Tensor, layout: VocabLayout, group: Group = None) -> Tensor:
    """The greedy choice: the id of the largest logit. Ties go to the lowest id."""
    return vocab_parallel_topk(logits.detach(), 1, layout, group).indices[..., 0]


def _largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Unlike torch.topk, this keeps equal values in their order."""
    if k == 1 and values.shape[-1]:
        return values.max(-1, keepdim=True)
    values, places = values.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], places[..., :k]


def _own_logits(logits: Tensor, layout: VocabLayout, group: Group) -> tuple[Tensor, Slice]:
    rows = Slice.locate(layout.widths, group)
    tokens = token_slice(rows, layout.vocab_size)
    if logits.shape[-1:] not in ((tokens.width,), (rows.width,)):
        raise InputError(
            f"The logits have shape {list(logits.shape)}, but rank {rows.rank} of the layout "
            f"{list(layout.widths)} has {tokens.width} tokens. Pass the local logits, from a "
            "projection with gather_output=False."
        )
    return logits[..., : tokens.width], tokens
