"""Finds how near the reference comes to choosing otherwise, as a router does among its experts."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Ties(TorchFunctionMode):
    """`closest` is the least gap between a score that `topk` took and one that it left.

    It is measured against the row's largest score, and is infinite if nothing was chosen.
    """

    closest = math.inf

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.topk, Tensor.topk):
            self._note(*args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))

    def _note(
        self, input: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any, **__: Any
    ) -> None:
        if input.is_floating_point() and input.numel() and 0 < k < input.shape[dim]:
            best = input.topk(k + 1, dim, largest).values
            gaps = (best.select(dim, k - 1) - best.select(dim, k)).abs()
            gaps /= input.nan_to_num(0, 0, 0).abs().amax(dim)
            self.closest = min(self.closest, gaps.nan_to_num(math.inf).min().item())
