"""Where recipes lie in a rank's weights file. Nothing here reads a weight until `encode`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from pathlib import Path

import torch

from lora_graph.weights.read import Block, read_block
from lora_graph.weights.recipes import Recipe, Shape, Stored, anonymous

STAMP_BYTES = 128
ALIGNMENT = 64  # ONNX Runtime computes on mapped weights in place, so start each on a cache line


@dataclass(frozen=True)
class Part:
    """One row-major tensor in the file, named by its weight's name and `suffix`."""

    suffix: str
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@singledispatch
def parts(recipe: Recipe) -> tuple[Part, ...]:
    return (Part("", recipe.dtype, recipe.shape),)


@singledispatch
def encode(recipe: Recipe, block: Block) -> tuple[torch.Tensor, ...]:
    """What a block of whole rows appends to each of the recipe's parts."""
    return (read_block(recipe, block),)


@singledispatch
def decode(recipe: Recipe, stored: Sequence[Recipe], block: Block) -> torch.Tensor:
    """A block of whole rows, from the recipe's parts as they lie in a file, in new memory."""
    return read_block(stored[0], block).clone()


def stored_parts(recipe: Recipe, file: Path, offsets: Sequence[int]) -> tuple[Stored, ...]:
    places = zip(offsets, parts(recipe), strict=True)
    return tuple(Stored(file, offset, part.shape, part.dtype) for offset, part in places)


@dataclass(frozen=True)
class Plan:
    recipes: dict[str, Recipe]
    offsets: dict[str, tuple[int, ...]]  # one for each of the recipe's parts
    stored: tuple[str, ...]  # the names that own their bytes; every other name repeats one
    size: int


def plan(recipes: Mapping[str, Recipe]) -> Plan:
    """Lay out one rank's file. Recipes of equal value, such as tied tables, are stored once."""
    owners: dict[Recipe, str] = {}
    offsets: dict[str, tuple[int, ...]] = {}
    size = STAMP_BYTES
    for name, recipe in recipes.items():
        owner = owners.setdefault(anonymous(recipe), name)
        if owner == name:
            starts = []
            for part in parts(recipe):
                starts.append(size + -size % ALIGNMENT)
                size = starts[-1] + part.nbytes
            offsets[name] = tuple(starts)
        offsets[name] = offsets[owner]
    return Plan(dict(recipes), offsets, tuple(owners.values()), size)
