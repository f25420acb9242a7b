"""Noise that stands in for rounding, to learn how much a model amplifies it."""

from typing import Any

import torch
from torch import Tensor

from lora_graph.private.torch import TorchDispatchMode
from lora_graph.weights.lazy import Lazy

aten = torch.ops.aten

_ROUTER_NOISE = 0.05  # enough that some choices change

# Where each product has its left operand.
_PRODUCTS = {aten.mm.default: 0, aten.addmm.default: 1, aten.bmm.default: 0}


class Noise(TorchDispatchMode):
    """Disturbs the input of each product with a weight, and each row looked up in a table.

    Rounding a matrix or its input changes the output just as noise on the input does. With
    `reroute`, `topk` also chooses by noisy scores, so that close choices of experts go either way.
    A model that may be `pooled` over tokens would average their noise away, but not a weight's
    error, so there half of the noise is common to all tokens.
    """

    def __init__(self, rounding: float, seed: int, *, reroute: bool, pooled: bool) -> None:
        super().__init__()
        self.rounding, self.reroute, self.pooled = rounding, reroute, pooled
        self._generator = torch.Generator().manual_seed(seed)
        self._last = (torch.empty(0), torch.empty(0))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.embedding.default:
            return self._disturbed(op(*args, **kwargs))
        if op is aten.topk.default and self.reroute and args[0].is_floating_point():
            return self._rerouted(*args, **kwargs)
        if (at := _PRODUCTS.get(op)) is None or _is_between_activations(op, args):
            return op(*args, **kwargs)
        if isinstance(args[at], Lazy):
            return self._disturbed(op(*args, **kwargs))
        return op(*args[:at], self._disturbed_once(args[at]), *args[at + 1 :], **kwargs)

    def _disturbed_once(self, x: Tensor) -> Tensor:
        """A large matrix meets the same input in many blocks."""
        seen = self._last[0]
        if (seen.data_ptr(), seen.shape, seen.stride()) != (x.data_ptr(), x.shape, x.stride()):
            self._last = x, self._disturbed(x)
        return self._last[1]

    def _disturbed(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.numel() == 0:
            return x
        rms = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
        # An outlier coarsens the steps that the rest of its row is rounded to.
        size = rms.hypot(x.abs().amax(-1, keepdim=True) / 32).nan_to_num(posinf=0)
        noise = self._normal(x.shape)
        if self.pooled:
            noise = (noise + self._normal(x.shape[-1:])) / 2**0.5
        return x + noise.to(x.dtype) * (size * self.rounding)

    def _rerouted(self, scores: Tensor, k: int, dim: int = -1, *rest: Any, **named: Any) -> Any:
        spread = scores.nan_to_num(0, 0, 0).std(correction=0)
        noisy = scores + self._normal(scores.shape) * spread * _ROUTER_NOISE
        indices = aten.topk.default(noisy, k, dim, *rest, **named)[1]
        return scores.gather(dim, indices), indices

    def _normal(self, shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=self._generator)


def _is_between_activations(op: Any, args: Any) -> bool:
    """Attention's products are never rounded. A weight in a batched product is broadcast."""
    return op is aten.bmm.default and not isinstance(args[1], Lazy) and args[1].stride(0) != 0
