"""Matrices in fewer bits. Each is [..., out, in], and is folded in fp32 before it is rounded.

The integer forms store W / balance, and the graph multiplies the inputs by `balance` instead.

Bundles name these classes and their fields, so what their stored parts mean must never change.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_graph.errors import InputError
from lora_graph.weights.balance import by_columns, by_gain
from lora_graph.weights.read import Block, read_block, remembered, whole
from lora_graph.weights.recipes import Derived, Recipe, parameters
from lora_graph.weights.rotation import rotate
from lora_graph.weights.storage import Part, decode, encode, parts

LEAST_BALANCE = 1 / 64  # that any scheme gives a column
ROUGH = ".rough"  # in the names of a `TwoStep`'s parts in four bits

_ROTATION = 64  # a larger one costs more at each step, and gains next to nothing
_EVEN_COLUMNS = 0.75  # of the odd ones' size; see `Int8.balance`
_GAUSSIAN_STEP = 0.335  # in standard deviations: the best for 16 even levels
_TINY = 1e-30  # a row of zeros gets this scale


@dataclass(frozen=True)
class Quantised(Derived):
    """Reads as the values that its stored parts stand for."""

    source: Recipe


@dataclass(frozen=True)
class Half(Quantised):
    """fp16."""


class Integers(Quantised):
    """Codes, scales and balance. Rows are padded with zeros to whole groups of inputs."""

    bits = 8
    balance_power, sampled_stripes = 1.0, 12

    @property
    def group(self) -> int:
        raise NotImplementedError

    @property
    def groups(self) -> int:
        return -(-self.shape[-1] // self.group)

    @property
    def rotation(self) -> int:
        """Each run of this many inputs is rotated by `hadamard`, in the graph and here alike.

        That spreads an outlier over its run, and leaves the values close to Gaussian.
        """
        return min(_ROTATION, 2 ** max(1, math.ceil(math.log2(self.shape[-1]))))

    @property
    def rotated_width(self) -> int:
        return self.shape[-1] + -self.shape[-1] % self.rotation

    def balance(self) -> Tensor:
        return by_columns(self.source, self.balance_power, self.sampled_stripes)

    def restore(self, codes: Tensor, scales: Tensor, balance: Tensor) -> Tensor:
        values = rotate(self.unpack(codes, scales).flatten(-2), self.rotation)
        return values[..., : self.shape[-1]].mul_(balance.unsqueeze(-2))

    def layout(self) -> tuple[Part, ...]:
        """Of the parts that have rows: first the codes and the scales."""
        raise NotImplementedError

    def pack(self, grouped: Tensor) -> tuple[Tensor, ...]:
        """Those parts of the rotated [..., rows, groups, group], which it may overwrite."""
        raise NotImplementedError

    def unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Back to [..., rows, groups, group], in new memory."""
        raise NotImplementedError


@dataclass(frozen=True)
class Int8(Integers):
    """One scale a row. Once rotated, the inputs too can be rounded to 8 bits."""

    gain: Recipe | None = None  # of the norm that gives the inputs, which shows the large ones

    @property
    def group(self) -> int:
        return self.rotation

    def balance(self) -> Tensor:
        """The sums that limit `pack`'s scale come from even columns alone, so those give way."""
        balance = self._by_sizes()
        balance[..., ::2] /= _EVEN_COLUMNS
        return balance

    def _by_sizes(self) -> Tensor:
        return super().balance() * by_gain(self.gain, self.shape[-1]).sqrt()

    def layout(self) -> tuple[Part, ...]:
        rows = self.shape[:-1]
        codes = Part(".codes", torch.int8, (*rows, self.groups * self.group))
        return codes, Part(".scales", torch.float32, rows)

    def pack(self, grouped: Tensor) -> tuple[Tensor, ...]:
        rotated = grouped.flatten(-2)
        # Without VNNI, x86 adds each two neighbouring products in 16 bits, and saturates in
        # silence. Inputs reach 255, so each two neighbouring codes may sum to 128 at most.
        pairs = rotated[..., ::2] + rotated[..., 1::2]
        largest = torch.maximum(rotated.abs().amax(-1), pairs.abs_().amax(-1))
        scales = (largest / 127).clamp_(min=_TINY)
        return rotated.div_(scales.unsqueeze(-1)).round_().to(torch.int8), scales

    def unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        return codes.float().mul_(scales.unsqueeze(-1)).unflatten(-1, (-1, self.group))


@dataclass(frozen=True)
class Table(Int8):
    """An embedding or a head, whose large inputs show in the last norm's gain, not its columns."""

    def _by_sizes(self) -> Tensor:
        return by_gain(self.gain, self.shape[-1])


@dataclass(frozen=True)
class Int4(Integers):
    """One scale a group, and two codes a byte, as ONNX Runtime's MatMulNBits reads them.

    It is not rotated, so it needs small groups.
    """

    bits = 4
    # The inputs are rounded far more finely, so favour the weights; and a rough balance will do.
    balance_power, sampled_stripes = 1.5, 4

    group_size: int = 32

    @property
    def group(self) -> int:
        return self.group_size

    @property
    def rotation(self) -> int:
        return 1

    def layout(self) -> tuple[Part, ...]:
        groups = (*self.shape[:-1], self.groups)
        codes = Part(".codes", torch.uint8, (*groups, self.group // 2))
        return codes, Part(".scales", torch.float32, groups)

    def pack(self, grouped: Tensor) -> tuple[Tensor, ...]:
        # Codes run from -8 to 7, so a group's largest value goes to the longer side, whatever its
        # sign.
        high, low = grouped.amax(-1), grouped.amin(-1)
        largest = torch.where(high > -low, high.clamp(min=_TINY), low.clamp(max=-_TINY))
        lengths = torch.linalg.vector_norm(grouped, dim=-1)
        scales = self._steps(lengths, largest)
        exact = grouped.div_(scales.unsqueeze(-1))
        codes = exact.round().clamp_(-8, 7)
        # Then rescale each group so that it keeps its length along the true values.
        scales *= lengths.div_(scales).square_()
        scales /= exact.mul_(codes).sum(-1).clamp_(min=1)
        pairs = codes.to(torch.int8).add_(8).view(torch.int16)
        return (pairs | pairs >> 4).to(torch.uint8), scales

    def unpack(self, codes: Tensor, scales: Tensor) -> Tensor:
        pairs = codes.to(torch.int16)
        pairs = (pairs | pairs << 4).bitwise_and_(0x0F0F)
        return pairs.view(torch.int8).sub_(8).float().mul_(scales.unsqueeze(-1))

    def _steps(self, lengths: Tensor, largest: Tensor) -> Tensor:
        """Clipping the largest value slightly buys the rest a finer step."""
        return largest / -8.3


@dataclass(frozen=True)
class UnbalancedInt4(Int4):
    """Its balance is all ones, so the graph need not apply it."""

    def balance(self) -> Tensor:
        return torch.ones(*self.shape[:-2], self.shape[-1])


@dataclass(frozen=True)
class RotatedInt4(Int4):
    """Rotated first, after which a large group, whose products are far faster, loses little."""

    balance_power = 1.0

    @property
    def rotation(self) -> int:
        return min(super(Int4, self).rotation, self.group)

    def balance(self) -> Tensor:
        """About the square of each column's size, within a limit: its input may not be large."""
        sizes = super().balance()
        return sizes * sizes.clamp(min=1 / 4)

    def _steps(self, lengths: Tensor, largest: Tensor) -> Tensor:
        """Between what suits a Gaussian and what suits the largest value. A search gains little."""
        spread = lengths / remembered(_root_counts, self.rotated_width, self.group)
        return spread.copysign_(largest).mul_(-0.4 * _GAUSSIAN_STEP).add_(largest, alpha=-0.6 / 9)


@dataclass(frozen=True)
class RoughTable(RotatedInt4):
    """A `Table` in four bits."""

    gain: Recipe | None = None

    def balance(self) -> Tensor:
        return by_gain(self.gain, self.shape[-1])


@dataclass(frozen=True)
class TwoStep(Table):
    """A table with a copy in four bits, by which a head finds the rows that are worth reading."""

    rough_group: int = field(kw_only=True)

    def balance(self) -> Tensor:
        """Both copies take the same input."""
        return self.rough.balance()

    @property
    def rough(self) -> RoughTable:
        return RoughTable(self.source, self.rough_group, self.gain)

    def layout(self) -> tuple[Part, ...]:
        rough = (replace(part, suffix=ROUGH + part.suffix) for part in self.rough.layout())
        return *super().layout(), *rough

    def pack(self, grouped: Tensor) -> tuple[Tensor, ...]:
        regrouped = _in_groups(grouped.flatten(-2).clone(), self.rough_group)
        return *super().pack(grouped), *self.rough.pack(regrouped)


@parts.register
def _half_parts(recipe: Half) -> tuple[Part, ...]:
    return (Part("", torch.float16, recipe.shape),)


@encode.register
def _encode_half(recipe: Half, block: Block) -> tuple[Tensor, ...]:
    halves = read_block(recipe.source, block).half()
    _require_finite(recipe, torch.stack(halves.aminmax()))
    return (halves,)


@read_block.register
def _read_half(recipe: Half, block: Block) -> Tensor:
    return read_block(recipe.source, block).half().float()


@parts.register
def _integer_parts(recipe: Integers) -> tuple[Part, ...]:
    *experts, _, features = recipe.shape
    return (*recipe.layout(), Part(".balance", torch.float32, (*experts, features)))


@encode.register
def _encode_integers(recipe: Integers, block: Block) -> tuple[Tensor, ...]:
    balance = remembered(type(recipe).balance, recipe)
    values = read_block(recipe.source, block) / balance[block[:-2]].unsqueeze(-2)
    codes, scales, *others = recipe.pack(rotate(_in_groups(values, recipe.group), recipe.rotation))
    _require_finite(recipe, scales)
    return codes, scales, *others, once(balance, block)


def _root_counts(width: int, group: int) -> Tensor:
    """The square root of each group's number of values. The last may have fewer."""
    return (width - torch.arange(0, width, group)).clamp_(max=group).sqrt()


def _in_groups(values: Tensor, group: int) -> Tensor:
    if padding := -values.shape[-1] % group:
        values = F.pad(values, (0, padding))
    return values.contiguous().unflatten(-1, (-1, group))


def once(part: Tensor, block: Block) -> Tensor:
    """A part that has no rows is written with the first block."""
    return part[:0] if any(span.start for span in block) else part


@decode.register
def _decode_integers(recipe: Integers, stored: Sequence[Recipe], block: Block) -> Tensor:
    codes, scales = (stored_rows(part, block[:-1]) for part in stored[:2])
    return recipe.restore(codes, scales, stored_rows(stored[-1], block[:-2]))


def stored_rows(part: Recipe, start: Block) -> Tensor:
    """All of a part that lies within `start`, on its first axes."""
    return read_block(part, (*start, *whole(part.shape[len(start) :])))


@read_block.register
def _read_integers(recipe: Integers, block: Block) -> Tensor:
    codes, scales, *_ = encode(recipe, (*block[:-1], slice(0, recipe.shape[-1])))
    balance = remembered(type(recipe).balance, recipe)
    return recipe.restore(codes, scales, balance[block[:-2]])[..., block[-1]]


def _require_finite(recipe: Quantised, values: Tensor) -> None:
    if not np.isfinite(values.numpy()).all():
        name = next((parameter.path for parameter in parameters(recipe)), "A weight")
        raise InputError(
            f"{name} has a value that is not finite, or too large for this precision. Check the "
            "model and the adapter, or export with --precision fp32."
        )
