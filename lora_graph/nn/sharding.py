"""Cut a whole model over a process group, and keep its ranks one model."""

from collections import defaultdict
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lora_graph.layout import VocabLayout
from lora_graph.nn.head import VocabParallelHead
from lora_graph.nn.lora import LoRALinear
from lora_graph.nn.parallel import ModuleT, cut, held_slice, split_dims
from lora_graph.nn.slices import Group, Slice, locate
from lora_graph.nn.vocab import VocabTable, adopt_vocabulary
from lora_graph.private.torch import DropoutNd


def shard(model: ModuleT, group: Group = None, *, layout: VocabLayout | None = None) -> ModuleT:
    """Leave `model` only this rank's slice of each parallel layer, in place, and return it.

    Every rank of the group calls this, before making its optimiser. They all take the first
    rank's values and random numbers, so that together they are one model however each was seeded.
    """
    rank, world_size = locate(group, None, None)

    def slice_of(layer: Any) -> Slice:
        if isinstance(layer, VocabTable):
            return layer.locate(group, layout, rank, world_size)
        return layer.locate(group, None, rank, world_size)

    ranks = Slice((1,) * world_size, rank, group)
    if not ranks.whole:
        _share_values(model, ranks)
    adopt_vocabulary(cut(model, slice_of), layout)
    if not ranks.whole:
        _share_randomness(model, ranks)
    return model


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Clip by the whole model's gradient norm, and return that. Every rank calls this.

    torch's own function sees only this rank's slices, so the replicated parameters would drift.
    """
    sliced = _split_parameters(model)
    squares: dict[Slice | None, Any] = defaultdict(int)
    for parameter in model.parameters():
        if (grad := parameter.grad) is not None:
            wide = torch.promote_types(grad.dtype, torch.float32)
            squares[sliced.get(parameter)] += torch.linalg.vector_norm(grad, dtype=wide) ** 2
    total = sum(part.all_reduce(square) if part else square for part, square in squares.items())
    norm = torch.as_tensor(total).sqrt()
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def _split_parameters(model: nn.Module) -> dict[Tensor, Slice]:
    return {
        parameter: part
        for module in model.modules()
        if (part := held_slice(module))
        for name, parameter in module.named_parameters(recurse=False)
        if name in split_dims(module)
    }


@torch.no_grad()
def _share_values(model: nn.Module, ranks: Slice) -> None:
    sliced = _split_parameters(model)
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor not in sliced and not tensor.is_meta:
            tensor.copy_(ranks.broadcast(tensor))


def _share_randomness(model: nn.Module, ranks: Slice) -> None:
    """Ranks that drop different entries of a replicated activation are no longer one model."""
    for device in sorted({parameter.device for parameter in model.parameters()}, key=str):
        ranks.share_random_state(device)
    # These share the random state themselves.
    ours = {m.dropout for m in model.modules() if isinstance(m, VocabParallelHead)}
    ours |= {m.dropout for m in model.modules() if isinstance(m, LoRALinear) and held_slice(m)}
    for module in model.modules():
        if isinstance(module, DropoutNd) and module not in ours:
            module.register_forward_pre_hook(partial(_before_dropout, ranks), with_kwargs=True)


def _before_dropout(ranks: Slice, dropout: DropoutNd, args: tuple, kwargs: dict) -> None:
    if dropout.training and dropout.p:
        x = args[0] if args else kwargs["input"]
        ranks.share_random_state(x.device)
