"""One rank's part of a split axis, and the differentiable collectives between the parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lora_graph.errors import InputError

Group: TypeAlias = dist.ProcessGroup | None  # None is the default group


def locate(group: Group, rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size: the group's, unless a rank is named without a group."""
    if group is None and world_size == 1 and rank is None:
        return 0, 1
    if group is not None or (dist.is_initialized() and None in (rank, world_size)):
        return _locate_in_group(group, rank, world_size)
    world_size = 1 if world_size is None else world_size
    if rank is None and world_size > 1:
        raise InputError(
            f"A split over {world_size} ranks needs a process group. Call "
            "torch.distributed.init_process_group first, or name the slice with rank=."
        )
    rank = 0 if rank is None else rank
    if not (isinstance(rank, Integral) and 0 <= rank < world_size):
        raise InputError(
            f"Rank {rank} is outside a group of {world_size}. Ranks run from 0 to world_size - 1."
        )
    return rank, world_size


def _locate_in_group(group: Group, rank: int | None, world_size: int | None) -> tuple[int, int]:
    own, size = dist.get_rank(group), dist.get_world_size(group)
    if own < 0:
        raise InputError(
            f"Rank {dist.get_rank()} is outside the group that it was given. "
            "Only a group's members can hold its slices."
        )
    if rank not in (None, own):
        raise InputError(
            f"Rank {rank} was asked for, but this process is rank {own} in a group of {size}. "
            "Leave rank out."
        )
    if world_size not in (None, size):
        raise InputError(
            f"The split is over {world_size} ranks, but the group has {size}. "
            "Give one width for each rank of the group."
        )
    return own, size


@dataclass(frozen=True)
class Slice:
    """Rank r holds the `widths[r]` entries of an axis that follow rank r-1's.

    Every rank computes the same loss, so a replicated tensor's gradient is whole on each.
    """

    widths: tuple[int, ...]
    rank: int = 0
    group: Group = field(default=None, repr=False)

    @classmethod
    def locate(
        cls,
        widths: Sequence[int],
        group: Group = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> Self:
        if not widths or not all(isinstance(width, Integral) and width >= 0 for width in widths):
            raise InputError(f"The widths {list(widths)} must be whole numbers, at least 0.")
        if world_size not in (None, len(widths)):
            raise InputError(
                f"The widths {list(widths)} are for {len(widths)} ranks, not {world_size}. "
                "Give one width for each rank."
            )
        return cls(tuple(widths), locate(group, rank, len(widths))[0], group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group cannot be copied.

    @property
    def whole(self) -> bool:
        return len(self.widths) == 1

    @property
    def start(self) -> int:
        return sum(self.widths[: self.rank])

    @property
    def width(self) -> int:
        return self.widths[self.rank]

    @property
    def connected(self) -> bool:
        """Whether there are other slices, held by the other processes of a running group."""
        if self.whole or not dist.is_initialized():
            return False
        place = dist.get_rank(self.group), dist.get_world_size(self.group)
        return place == (self.rank, len(self.widths))

    def take(self, whole: Tensor, dim: int = -1) -> Tensor:
        return whole.narrow(dim, self.start, self.width)

    def share(self, x: Tensor) -> Tensor:
        """Hand a replicated tensor to a split computation: its gradient is summed over ranks."""
        return self._exchange(x, _identity, self.all_reduce)

    def sum(self, partial: Tensor) -> Tensor:
        return self._exchange(partial, self.all_reduce, _identity)

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's part of a replicated tensor's last axis."""
        return self._exchange(x, self.take, self._all_gather)

    def gather(self, local: Tensor) -> Tensor:
        """All ranks' parts of the last axis, joined in rank order."""
        return self._exchange(local, self._all_gather, self.take)

    def all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.whole:
            return x
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, op, self.running_group())
        return total

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's `x`."""
        first = x.detach().clone(memory_format=torch.contiguous_format)
        dist.broadcast(first, group=self.running_group(), group_src=0)
        return first

    def share_random_state(self, device: torch.device) -> None:
        """Make every rank draw next what the first rank does, as one process would."""
        if not self.connected:
            return
        if device.type == "cpu":
            torch.set_rng_state(self.broadcast(torch.get_rng_state()))
        elif device.type != "meta":
            backend = torch.get_device_module(device)
            state = self.broadcast(backend.get_rng_state(device).to(device))
            backend.set_rng_state(state.cpu(), device)

    def running_group(self) -> Group:
        if not self.connected:
            raise InputError(
                f"This slice is rank {self.rank} of {len(self.widths)}, and needs the others. "
                f"Run it as that rank of a process group of {len(self.widths)}, under torchrun."
            )
        return self.group

    def _all_gather(self, local: Tensor) -> Tensor:
        # A gather takes pieces of one size.
        padded = F.pad(local, (0, max(self.widths) - self.width)).contiguous()
        pieces = [torch.empty_like(padded) for _ in self.widths]
        dist.all_gather(pieces, padded, self.running_group())
        return torch.cat([p[..., :width] for p, width in zip(pieces, self.widths, strict=True)], -1)

    def _exchange(self, x: Tensor, forward: Callable, backward: Callable) -> Tensor:
        return x if self.whole else _Exchange.apply(x, forward, backward)


def _identity(x: Tensor) -> Tensor:
    return x


class _Exchange(torch.autograd.Function):
    """A collective and its gradient, each of which is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable, backward: Callable) -> Tensor:
        ctx.pair = backward, forward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Exchange.apply(grad, *ctx.pair), None, None
