"""Linear layers that split by output features (column) or by input features (row)."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.graph.hints import hint
from lora_graph.layout import even_widths
from lora_graph.nn.parallel import ParallelLayer, cut_copy, parameter, require_matrix, require_whole
from lora_graph.nn.slices import Group, Slice, locate

# An adapter's term of the local product, from the local input.
Update = Callable[[Tensor], Tensor]


class ParallelLinear(ParallelLayer, nn.Linear):
    """`in_features` and `out_features` are the whole layer's, even in a slice."""

    options: ClassVar[tuple[str, ...]]  # the constructor's keywords that a slice inherits

    def __init__(self, in_features: int, out_features: int, bias: bool, **factory: Any) -> None:
        if min(in_features, out_features) < 1:
            raise InputError(
                f"A layer of {in_features} inputs and {out_features} outputs cannot work. "
                "Give it at least 1 of each."
            )
        super().__init__(in_features, out_features, bias, **factory)
        self.slice = Slice((self.weight.shape[self.split_dim],))

    @classmethod
    def wrap(cls, linear: nn.Linear, **options: Any) -> Self:
        """A whole layer around the very Parameters of `linear`."""
        require_whole(linear, cls, nn.Linear)
        if isinstance(linear, cls):
            options = {name: getattr(linear, name) for name in cls.options} | options
        weight = require_matrix(linear.weight)
        whole = Slice((weight.shape[cls.split_dim],))
        return cls._holding(weight, linear.bias, whole, **options).train(linear.training)

    @classmethod
    def _holding(cls, weight: Tensor, bias: Tensor | None, part: Slice, **options: Any) -> Self:
        shape = list(require_matrix(weight, part, cls.split_dim).shape)
        if bias is not None and list(bias.shape) != shape[:1]:
            raise InputError(
                f"The bias has shape {list(bias.shape)}, but a weight of shape {shape} needs "
                f"{shape[:1]}: one value for each row."
            )
        shape[cls.split_dim] = sum(part.widths)
        layer = cls(shape[1], shape[0], bias is not None, device="meta", **options)
        layer.weight, layer.slice = parameter(weight), part
        if bias is not None:
            layer.bias = parameter(bias)
        return layer


class FeatureParallelLinear(ParallelLinear):
    """Split in multiples of `unit` features, such as an attention head's size."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool, unit: int, **factory: Any
    ) -> None:
        super().__init__(in_features, out_features, bias, **factory)
        if unit < 1 or self.slice.width % unit:
            raise InputError(
                f"{self.slice.width} features do not divide into units of {unit}. "
                "Choose a unit that divides them."
            )
        self.unit = unit

    def even_widths(self, world_size: int) -> tuple[int, ...]:
        units = even_widths(sum(self.slice.widths) // self.unit, world_size)
        return tuple(count * self.unit for count in units)

    @classmethod
    def from_full(
        cls,
        full: nn.Linear,
        group: Group = None,
        *,
        widths: Sequence[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Self:
        """A copy of this rank's slice of `full`. `options` are the constructor's keywords."""
        whole = cls.wrap(full, **options)
        part = whole.locate(group, widths, rank, world_size)
        return cut_copy(whole, lambda _: part)

    @classmethod
    def from_shard(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        group: Group = None,
        *,
        widths: Sequence[int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Self:
        """A layer around this rank's slice. Without `widths`, the ranks tell each other theirs."""
        if widths is None:
            rank, world_size = locate(group, rank, world_size)
            own = require_matrix(weight).new_tensor([weight.shape[cls.split_dim]], dtype=torch.long)
            ranks = Slice((1,) * world_size, rank, group)
            if not (ranks.whole or ranks.connected):
                raise InputError(
                    f"No group of {world_size} is running to tell the other slices' sizes. "
                    "Give them as widths=."
                )
            widths = ranks.gather(own).tolist()
        return cls._holding(weight, bias, Slice.locate(widths, group, rank, world_size), **options)

    def locate(
        self, group: Group, widths: Sequence[int] | None, rank: int | None, world_size: int | None
    ) -> Slice:
        """The slice of this whole layer that a rank gets."""
        if widths is None:
            widths = self.even_widths(locate(group, rank, world_size)[1])
        part = Slice.locate(widths, group, rank, world_size)
        if sum(widths) != self.slice.width or any(width % self.unit for width in widths):
            raise InputError(
                f"The widths {list(widths)} sum to {sum(widths)}. They must sum to the layer's "
                f"{self.slice.width} features, in multiples of {self.unit}."
            )
        return part


class ColumnParallelLinear(FeatureParallelLinear):
    """Each rank holds some output features. With `gather_output`, every rank returns them all."""

    split_dim = 0
    options = ("gather_output", "unit")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        *,
        unit: int = 1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, unit, device=device, dtype=dtype)
        self.gather_output = gather_output

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        self._refuse_export()
        x = self.slice.share(x)
        y = hint(F.linear(x, self.weight, self.bias), "column")
        if update:
            y = y + update(x)
        return self.slice.gather(y) if self.gather_output else y


class RowParallelLinear(FeatureParallelLinear):
    """Each rank holds some input features, and is given only those if `input_is_parallel`."""

    split_dim = 1
    options = ("input_is_parallel", "unit")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        *,
        unit: int = 1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, unit, device=device, dtype=dtype)
        self.input_is_parallel = input_is_parallel

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        self._refuse_export()
        width = self.slice.width if self.input_is_parallel else self.in_features
        if x.shape[-1:] != (width,):
            raise InputError(
                f"The input has shape {list(x.shape)}, but a row layer with slices "
                f"{list(self.slice.widths)} and input_is_parallel={self.input_is_parallel} takes "
                f"width {width} on rank {self.slice.rank}. Set input_is_parallel exactly when the "
                "input is already split, and split both layers alike."
            )
        if not self.input_is_parallel:
            x = self.slice.scatter(x)
        # A slice adds the bias after the sum, which would count it once per rank.
        early, late = (self.bias, None) if self.slice.whole else (None, self.bias)
        y = hint(F.linear(x, self.weight, early), "row")
        if update:
            y = y + update(x)
        y = self.slice.sum(y)
        return y if late is None else y + late.to(y.dtype)
