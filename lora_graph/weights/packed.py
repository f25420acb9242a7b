"""Recipes for the weights of quantised checkpoints: (code − zero) × scale, a block at a time."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lora_graph.weights.read import Block, extent, read, read_block, remembered
from lora_graph.weights.recipes import Derived, Recipe, Shape

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# What each code stands for.
TABLES = {
    "fp4": torch.tensor([*_E2M1, *(-value for value in _E2M1)]),
    "exponent": torch.arange(-127, 129).double().exp2().float(),
}


@dataclass(frozen=True)
class Unpacked(Recipe):
    """`count` codes along `dim`, which fill the integers of `words` from the lowest bit up."""

    words: Recipe
    dim: int
    bits: int
    count: int
    places: tuple[int, ...] = ()  # of each of a word's codes in it, if they are out of order
    add: int = 0  # with wrapping, before the rest
    less: int = 0
    dtype = torch.int32

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        shape = self.words.shape
        return (*shape[: self.dim], self.count, *shape[self.dim + 1 :])


@dataclass(frozen=True)
class LookedUp(Derived):
    source: Recipe
    table: str
    dtype = torch.float32


@dataclass(frozen=True)
class Scaled(Derived):
    """The codes in `source`, of which `sharing` along each axis have one scale and zero."""

    source: Recipe
    scales: Recipe
    sharing: Shape
    zeros: Recipe | None = None
    groups: Recipe | None = None  # of each place on the last axis, if they are not runs
    divisor: Recipe | None = None  # of all the scales
    rounding: torch.dtype = torch.float32
    dtype = torch.float32


@read_block.register
def _unpacked(recipe: Unpacked, block: Block) -> torch.Tensor:
    if 0 in extent(block):
        return torch.empty(extent(block), dtype=recipe.dtype)
    dim, bits, width = recipe.dim, recipe.bits, 8 * recipe.words.dtype.itemsize
    # The pattern repeats after this many codes and words: 8 and 1 for 4 bits, 32 and 3 for 3.
    codes, words = (size // math.gcd(bits, width) for size in (width, bits))
    first, last = block[dim].start // codes, -(-block[dim].stop // codes)
    span = slice(first * words, min(last * words, recipe.words.shape[dim]))
    held = read_block(recipe.words, (*block[:dim], span, *block[dim + 1 :])).movedim(dim, -1)
    starts = torch.tensor(recipe.places or range(codes), dtype=torch.int32) * bits
    if words == 1:
        shifted = held.int().unsqueeze(-1) >> starts
    else:  # a code may lie across two words
        held = F.pad(held, (0, (last - first) * words + 1 - held.shape[-1])).long()
        pairs = held[..., :-1] & (1 << width) - 1 | held[..., 1:] << width
        shifted = (pairs.unflatten(-1, (-1, words))[..., starts // width] >> starts % width).int()
    values = shifted.add_(recipe.add).bitwise_and_((1 << bits) - 1).sub_(recipe.less).flatten(-2)
    return values.narrow(-1, block[dim].start - first * codes, extent(block)[dim]).movedim(-1, dim)


@read_block.register
def _looked_up(recipe: LookedUp, block: Block) -> torch.Tensor:
    return TABLES[recipe.table][read_block(recipe.source, block).int()]


@read_block.register
def _scaled(recipe: Scaled, block: Block) -> torch.Tensor:
    values = read_block(recipe.source, block).float()
    if not values.numel():
        return values
    places = [
        torch.arange(span.start, span.stop) // size
        for span, size in zip(block, recipe.sharing, strict=True)
    ]
    if recipe.groups:
        places[-1] = remembered(read, recipe.groups)[block[-1]].long()
    if recipe.zeros:
        values = values - _spread(recipe.zeros, places)
    scales = _spread(recipe.scales, places)
    if recipe.divisor:
        scales = scales / remembered(read, recipe.divisor).reshape(())
    return (values * scales).to(recipe.rounding).float()


def _spread(recipe: Recipe, places: list[torch.Tensor]) -> torch.Tensor:
    """`recipe` at these places along each axis, or with size 1 where they are all one."""
    box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in places)
    values = read_block(recipe, box).float()
    for dim, (at, span) in enumerate(zip(places, box, strict=True)):
        if values.shape[dim] > 1:
            values = values.index_select(dim, at - span.start)
    return values
