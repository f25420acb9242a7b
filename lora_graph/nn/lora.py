"""Low-rank adapters on plain, column, row and vocabulary layers, whole or sliced."""

import copy
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.nn.linear import FeatureParallelLinear, ParallelLinear
from lora_graph.nn.parallel import Adapted, cut_copy, held_slice, require_whole
from lora_graph.nn.slices import Group, Slice
from lora_graph.nn.vocab import VocabParallelProjection, VocabTable, cut_tables


def make_dropout(probability: float) -> nn.Dropout:
    if not (isinstance(probability, Real) and 0 <= probability <= 1):
        raise InputError(f"The dropout is {probability}; it must be from 0 to 1.")
    return nn.Dropout(probability)


class LoRALinear(Adapted):
    """y = base(x) + scale * dropout(x) Aᵀ Bᵀ, with `base` frozen.

    On a slice, the factor that has the split axis is cut with it, and the other is replicated.
    """

    rank: int
    alpha: float
    dropout: nn.Dropout

    def __init__(self, base: nn.Linear, rank: int, alpha: float, dropout: float = 0.0) -> None:
        self._configure(base, rank, alpha, dropout)
        # Drawn whole and alike on all ranks, so the layer is the one that a lone process builds.
        self._inputs.share_random_state(base.weight.device)
        self._outputs.share_random_state(base.weight.device)
        bound = base.in_features**-0.5
        a = self._new(rank, base.in_features).uniform_(-bound, bound)
        self._hold(self._inputs.take(a, 1).clone(), self._new(self._outputs.width, rank).zero_())

    @classmethod
    def from_factors(
        cls, base: nn.Linear, lora_a: Tensor, lora_b: Tensor, alpha: float, dropout: float = 0.0
    ) -> Self:
        """A layer with a copy of these whole factors, or of its part if `base` is a slice."""
        layer = cls._around(base, lora_a, alpha, dropout)
        layer._require_shapes(lora_a, lora_b, base.in_features, base.out_features)
        a, b = layer._inputs.take(lora_a.detach(), 1), layer._outputs.take(lora_b.detach(), 0)
        layer._hold(layer._new(*a.shape).copy_(a), layer._new(*b.shape).copy_(b))
        return layer

    @classmethod
    def from_shard(
        cls, base: nn.Linear, lora_a: Tensor, lora_b: Tensor, alpha: float, dropout: float = 0.0
    ) -> Self:
        """A layer around a sliced `base` and this rank's part of the factors."""
        layer = cls._around(base, lora_a, alpha, dropout)
        layer._require_shapes(lora_a, lora_b, layer._inputs.width, layer._outputs.width)
        layer._hold(lora_a, lora_b)
        return layer

    @classmethod
    def from_full(
        cls,
        full: "LoRALinear",
        group: Group = None,
        *,
        widths: Sequence[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "LoRALinear":
        """A copy of this rank's slice of an adapted column or row layer."""
        if not isinstance(full, LoRALinear) or not isinstance(full.base, FeatureParallelLinear):
            raise InputError(
                "LoRALinear.from_full takes a LoRALinear on a column or row layer. "
                "For a head, use VocabParallelLoRAProjection.from_full."
            )
        require_whole(full.base, FeatureParallelLinear, nn.Linear)
        full._require_shapes(full.lora_a, full.lora_b, full.in_features, full.out_features)
        return cut_copy(full, lambda base: base.locate(group, widths, rank, world_size))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def in_features(self) -> int:
        return self.base.in_features

    @property
    def out_features(self) -> int:
        return self.base.out_features

    def forward(self, x: Tensor) -> Tensor:
        if held_slice(self):
            # The update joins the local product, and so shares its collectives.
            return self.base(x, self._update)
        return self.base(x) + self._update(x)

    @torch.no_grad()
    def merge(self) -> nn.Linear:
        """A new frozen layer of the base's class, with the weight W + scale * B A."""
        weight = self.base.weight
        wide = torch.promote_types(weight.dtype, torch.float32)
        total = weight.to(wide).addmm(self.lora_b.to(wide), self.lora_a.to(wide), alpha=self.scale)
        merged = copy.deepcopy(self.base, {id(weight): nn.Parameter(total.to(weight.dtype))})
        return merged.requires_grad_(False)

    @torch.no_grad()
    def whole_factors(self) -> tuple[Tensor, Tensor]:
        """A and B. On a slice they are gathered, so every rank must call this."""
        return self._inputs.gather(self.lora_a.detach()), self._outputs.gather(self.lora_b.T).T

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"

    def _update(self, x: Tensor) -> Tensor:
        inputs, outputs = self._inputs, self._outputs
        if self.dropout.training and self.dropout.p:
            inputs.share_random_state(x.device)
            outputs.share_random_state(x.device)
            if inputs.whole:
                x = self.dropout(x)
            else:  # This rank's part of the mask that the whole layer would draw.
                x = x * inputs.take(self.dropout(x.new_ones(*x.shape[:-1], self.in_features)))
        b = self.base.unpadded(self.lora_b) if isinstance(self.base, VocabTable) else self.lora_b
        return self.scale * F.linear(F.linear(x, outputs.share(self.lora_a)), inputs.share(b))

    @property
    def _inputs(self) -> Slice:
        return self._slice(1, self.in_features)

    @property
    def _outputs(self) -> Slice:
        return self._slice(0, self.out_features)

    def _slice(self, dim: int, size: int) -> Slice:
        if isinstance(self.base, ParallelLinear) and self.base.split_dim == dim:
            return self.base.slice
        return Slice((size,))

    @classmethod
    def _around(cls, base: nn.Linear, lora_a: Tensor, alpha: float, dropout: float) -> Self:
        if lora_a.ndim != 2:
            raise InputError(f"A has shape {list(lora_a.shape)}; it must be [rank, in].")
        layer = cls.__new__(cls)
        layer._configure(base, len(lora_a), alpha, dropout)
        return layer

    def _configure(self, base: nn.Linear, rank: int, alpha: float, dropout: float) -> None:
        if not isinstance(base, nn.Linear):
            raise InputError(f"LoRA wraps an nn.Linear, not a {type(base).__name__}.")
        if not isinstance(rank, Integral) or rank < 1:
            raise InputError(f"The LoRA rank is {rank}; it must be a whole number, at least 1.")
        if not (isinstance(alpha, Real) and math.isfinite(alpha)):
            raise InputError(f"The LoRA alpha is {alpha}; it must be a finite number.")
        super().__init__()
        self.base, self.dropout = base, make_dropout(dropout)
        self.rank, self.alpha = int(rank), float(alpha)

    def _require_shapes(self, a: Tensor, b: Tensor, inputs: int, outputs: int) -> None:
        if (a.shape, b.shape) != ((self.rank, inputs), (outputs, self.rank)):
            raise InputError(
                f"A has shape {list(a.shape)} and B {list(b.shape)}, but at rank {self.rank} a "
                f"weight of shape {[outputs, inputs]} needs {[self.rank, inputs]} and "
                f"{[outputs, self.rank]}."
            )

    def _new(self, *shape: int) -> Tensor:
        return self.base.weight.new_empty(shape)

    def _hold(self, a: Tensor, b: Tensor) -> None:
        self.base.requires_grad_(False)
        self.lora_a, self.lora_b = (
            factor if isinstance(factor, nn.Parameter) else nn.Parameter(factor.detach())
            for factor in (a, b)
        )


class VocabParallelLoRAProjection(LoRALinear):
    """LoRA on a VocabParallelProjection: a rank holds its rows of the base and of B, and all of A.

    A plain nn.Linear is taken as a whole projection with the same Parameters.
    """

    base: VocabParallelProjection

    @property
    def layout(self) -> VocabLayout:
        return self.base.layout

    @classmethod
    def wrap(cls, layer: LoRALinear, **options: Any) -> Self:
        """A whole layer around the very Parameters of `layer`, as trainable as they were."""
        if not isinstance(layer, LoRALinear):
            raise InputError(
                f"{cls.__name__} is made from a LoRALinear, not {type(layer).__name__}."
            )
        layer._require_shapes(layer.lora_a, layer.lora_b, layer.in_features, layer.out_features)
        base = VocabParallelProjection.wrap(layer.base, **options)
        whole = cls._around(base, layer.lora_a, layer.alpha, layer.dropout.p)
        whole.lora_a, whole.lora_b = layer.lora_a, layer.lora_b
        whole.training, whole.dropout.training = layer.training, layer.dropout.training
        return whole

    @classmethod
    def from_full(
        cls,
        full: LoRALinear,
        group: Group = None,
        *,
        layout: VocabLayout | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Self:
        """A copy of this rank's rows of `full`. `options` are the projection's keywords."""
        return cut_tables(cls.wrap(full, **options), group, layout, rank, world_size)

    def _configure(self, base: nn.Linear, rank: int, alpha: float, dropout: float) -> None:
        if isinstance(base, nn.Linear) and not isinstance(base, VocabParallelProjection):
            base = VocabParallelProjection.wrap(base)
        super()._configure(base, rank, alpha, dropout)
