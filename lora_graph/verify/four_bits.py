"""Gives the reference the very rounding errors that a bundle's int4 weights have.

Those errors move the outputs as much as a dropped collective does. A reference that shares them
leaves only int8's far smaller noise to allow for, and a fault in the graph stands out again.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lora_graph.errors import VerificationError
from lora_graph.manifest.bundle import RECIPES_FILE, WEIGHTS_FILE, rank_folder
from lora_graph.models.source import Source
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.limits import INT4_WEIGHT_ERROR
from lora_graph.weights import recipes, serial
from lora_graph.weights.lazy import Lazy
from lora_graph.weights.quantised import Int4
from lora_graph.weights.read import Block, extent, read, read_block
from lora_graph.weights.recipes import Derived, Recipe, Stored, permute, select
from lora_graph.weights.storage import decode, parts

Indices = tuple[np.ndarray, ...]  # one array for each axis


@dataclass(eq=False)
class _Error(Derived):
    """A stored matrix less its exact values, `source`. It sums their squares as it is read."""

    source: Recipe
    stored: Sequence[Stored]
    name: str
    rounded: Int4
    squared: float = 0.0
    exact_squared: float = 0.0


@dataclass(eq=False)
class _Rounded(Derived):
    """A parameter, plus errors that each lie at some of its indices."""

    source: Recipe
    pieces: list[tuple[Recipe, Indices]]


class FourBits:
    """The errors of a bundle's int4 weights, traced back to the model's parameters."""

    def __init__(self, bundle: Bundle, source: Source) -> None:
        saved = serial.RecipeFile.read(bundle.path / RECIPES_FILE)
        self._errors: dict[Recipe, _Error] = {}
        self._size = 0
        for rank, named in enumerate(
            saved.recipes(serial.Parameters(source.weights, source.updates))
        ):
            file = bundle.path / rank_folder(rank) / WEIGHTS_FILE
            sizes = {weight.offset: weight.size for weight in bundle.manifest.shards[rank].weights}
            for name, offsets in saved.offsets[rank].items():
                recipe = named.get(name)
                if (
                    recipe is None and len(offsets) > 1
                ):  # Integers, from a recipe that was not kept.
                    self._size += 2 * sizes.get(offsets[0], 0)
                elif isinstance(recipe, Int4) and recipe not in self._errors:
                    places = zip(offsets, parts(recipe), strict=True)
                    stored = [Stored(file, at, part.shape, part.dtype) for at, part in places]
                    self._errors[recipe] = _Error(
                        recipe.source, stored, f"{name} on rank {rank}", recipe
                    )
                    self._size += math.prod(recipe.shape)

    @contextmanager
    def applied(self, source: Source, module: torch.nn.Module) -> Iterator[float]:
        """Add the errors to `source`'s reference. Yields the share that it had no place for."""
        pieces = defaultdict(list)
        for error in self._errors.values():
            whole = tuple(map(np.arange, error.shape))
            for path, part, indices in _trace_back(error.source, error, whole):
                pieces[_unfolded(source.weights[path])].append((part, indices))
        placed = {}
        with ExitStack() as restore:
            for parameter in module.parameters():
                if not isinstance(parameter, Lazy):
                    continue
                key = _unfolded(parameter.recipe)
                size = sum(math.prod(part.shape) for part, _ in pieces[key])
                if 0 < size <= parameter.numel():  # More would be two roundings of one value.
                    placed[key] = size
                    restore.callback(setattr, parameter, "recipe", parameter.recipe)
                    parameter.recipe = _Rounded(parameter.recipe, pieces[key])
            yield 1 - sum(placed.values()) / self._size if self._size else 0.0
        for error in self._errors.values():
            if not error.squared <= INT4_WEIGHT_ERROR**2 * error.exact_squared:
                raise VerificationError(
                    f"The weight {error.name} is further from the model's than int4's rounding "
                    f"puts it (limit {INT4_WEIGHT_ERROR:.0%})."
                )


def _trace_back(
    recipe: Recipe, error: Recipe, at: Indices
) -> Iterator[tuple[str, Recipe, Indices]]:
    """`error` lies at these indices of `recipe`; yields where its parts lie in parameters."""

    def through(source: Recipe, dim: int, indices: np.ndarray) -> Iterator[Any]:
        kept = np.flatnonzero((indices >= 0) & (indices < source.shape[dim]))
        if kept.size:
            moved = (*at[:dim], indices[kept], *at[dim + 1 :])
            yield from _trace_back(source, select(error, dim, kept), moved)

    match recipe:
        case recipes.Parameter():
            yield recipe.path, error, at
        case recipes.Folded():
            yield from _trace_back(recipe.source, error, at)
        case recipes.Permute():
            back = tuple(np.argsort(recipe.dims).tolist())
            yield from _trace_back(recipe.source, permute(error, back), tuple(at[d] for d in back))
        case recipes.Select():
            yield from through(recipe.source, recipe.dim, _indices_of(recipe.runs)[at[recipe.dim]])
        case recipes.Concat():
            start = 0
            for source in recipe.sources:
                yield from through(source, recipe.dim, at[recipe.dim] - start)
                start += source.shape[recipe.dim]


def _indices_of(runs: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.concatenate(
        [np.full(n, start) if start == recipes.ZEROS else start + np.arange(n) for start, n in runs]
    )


def _unfolded(recipe: Recipe) -> Recipe:
    return _unfolded(recipe.source) if isinstance(recipe, recipes.Folded) else recipe


@read_block.register
def _read_error(recipe: _Error, block: Block) -> torch.Tensor:
    rows = (*block[:-1], slice(0, recipe.shape[-1]))
    exact = read_block(recipe.source, rows)
    error = decode(recipe.rounded, recipe.stored, rows).sub_(exact)
    recipe.squared += error.norm().item() ** 2
    recipe.exact_squared += exact.norm().item() ** 2
    return error[..., block[-1]]


@read_block.register
def _read_rounded(recipe: _Rounded, block: Block) -> torch.Tensor:
    values = read_block(recipe.source, block).clone()
    for error, at in recipe.pieces if 0 not in extent(block) else []:
        inside = [
            np.flatnonzero((indices >= span.start) & (indices < span.stop))
            for indices, span in zip(at, block, strict=True)
        ]
        if not all(map(len, inside)):
            continue
        for dim, kept in enumerate(inside):
            error = select(error, dim, kept)
        places = [i[kept] - span.start for i, kept, span in zip(at, inside, block, strict=True)]
        if all((np.diff(place) == 1).all() for place in places):
            values[tuple(slice(place[0], place[-1] + 1) for place in places)].add_(read(error))
        else:
            values[tuple(map(torch.from_numpy, np.ix_(*places)))] += read(error)
    return values
