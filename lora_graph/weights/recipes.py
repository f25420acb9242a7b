"""Recipes: weights described as data, and computed only when they are read.

Every recipe has a `shape` and a `dtype`. Floating-point recipes evaluate to fp32, whatever the
checkpoint stores. Recipes are immutable and hashable, and equal recipes have equal values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

Shape = tuple[int, ...]
ZEROS = -1  # as an index or a run's start: zeros, not a part of the source


class Recipe:
    shape: Shape
    dtype: torch.dtype


def _evaluated_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class Derived(Recipe):
    """Has its source's dtype and, unless it says otherwise, its shape."""

    source: Recipe

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.source.shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.source.dtype


@dataclass(frozen=True)
class Stored(Recipe):
    """A row-major tensor that starts `offset` bytes into a file."""

    file: Path
    offset: int
    shape: Shape
    stored_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return _evaluated_dtype(self.stored_dtype)


@dataclass(frozen=True, eq=False)
class Values(Recipe):
    """A tensor in memory, which is never written to. Equal only to itself."""

    tensor: torch.Tensor

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return _evaluated_dtype(self.tensor.dtype)


@dataclass(frozen=True)
class Parameter(Derived):
    """The model's parameter or buffer at `path`. Refit swaps `source`, and keeps what wraps it.

    `direct` marks a use from outside the owning module's forward, which PEFT does not adapt.
    """

    path: str
    source: Recipe
    direct: bool = False


@dataclass(frozen=True)
class Update:
    """W -> W + scale * (left @ right).reshape(W.shape), in W's own orientation.

    For a linear, left is B and right is A. Both may have a leading axis of experts. With DoRA's
    `magnitude`, the sum is divided by its norm over the axes where `magnitude` has size 1, and
    multiplied by it.
    """

    left: Recipe
    right: Recipe
    scale: float
    magnitude: Recipe | None = None


@dataclass(frozen=True)
class Folded(Derived):
    source: Recipe
    update: Update


@dataclass(frozen=True)
class Select(Derived):
    """Runs of (start, count) along `dim`, joined in order. Build it with `select`."""

    source: Recipe
    dim: int
    runs: tuple[tuple[int, int], ...]

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return _resized(self.source.shape, self.dim, sum(count for _, count in self.runs))


@dataclass(frozen=True)
class Concat(Recipe):
    sources: tuple[Recipe, ...]
    dim: int

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        size = sum(source.shape[self.dim] for source in self.sources)
        return _resized(self.sources[0].shape, self.dim, size)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.sources[0].dtype


@dataclass(frozen=True)
class Permute(Derived):
    source: Recipe
    dims: tuple[int, ...]

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        shape = self.source.shape
        return tuple(shape[dim] for dim in self.dims)


@dataclass(frozen=True)
class Reshape(Derived):
    source: Recipe
    sizes: Shape

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.sizes


@dataclass(frozen=True)
class Computed(Recipe):
    """An ATen op, such as "aten.add.Tensor", on recipes and plain values, with tuples for lists.

    Its arguments are read whole, so it suits small tensors.
    """

    op: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    shape: Shape
    dtype: torch.dtype


def folded(source: Recipe, updates: Iterable[Update]) -> Recipe:
    return reduce(Folded, updates, source)


def runs_of(indices: Any) -> tuple[tuple[int, int], ...]:
    """`indices` as runs of (start, count)."""
    indices = np.asarray(indices, dtype=np.int64)
    zeros = indices == ZEROS
    continues = np.where(zeros[:-1], zeros[1:], np.diff(indices) == 1)
    starts = np.flatnonzero(np.concatenate([[True], ~continues]))[: len(indices)]
    counts = np.diff(starts, append=len(indices))
    return tuple(zip(indices[starts].tolist(), counts.tolist(), strict=True))


def select(source: Recipe, dim: int, indices: Any) -> Recipe:
    """`source` at `indices` along `dim`, where the index ZEROS gives zeros."""
    dim %= len(source.shape)
    runs = runs_of(indices)
    return source if runs == ((0, source.shape[dim]),) else Select(source, dim, runs)


def permute(source: Recipe, dims: tuple[int, ...]) -> Recipe:
    if isinstance(source, Permute):
        return permute(source.source, tuple(source.dims[dim] for dim in dims))
    return source if dims == tuple(range(len(dims))) else Permute(source, dims)


def rewrite(recipe: Any, change: Callable[[Recipe], Recipe]) -> Any:
    """Rebuild `recipe` from its leaves up, passing each recipe in it through `change`."""
    if isinstance(recipe, tuple):
        return tuple(rewrite(item, change) for item in recipe)
    if members := _members(recipe):
        recipe = replace(recipe, **{name: rewrite(item, change) for name, item in members.items()})
    return change(recipe) if isinstance(recipe, Recipe) else recipe


def anonymous(recipe: Recipe) -> Recipe:
    """`recipe` without its parameters' names, so that tied weights compare equal."""
    return rewrite(recipe, lambda part: part.source if isinstance(part, Parameter) else part)


def walk(recipe: Any) -> Iterator[Recipe]:
    """`recipe` and every recipe in it, outermost first."""
    if isinstance(recipe, Recipe):
        yield recipe
    inner = recipe if isinstance(recipe, tuple) else _members(recipe).values()
    for item in inner:
        yield from walk(item)


def parameters(recipe: Recipe) -> list[Parameter]:
    return [part for part in walk(recipe) if isinstance(part, Parameter)]


def _members(value: Any) -> dict[str, Any]:
    """The fields that may hold recipes."""
    if not is_dataclass(value) or isinstance(value, type | Stored | Values):
        return {}
    return {
        f.name: getattr(value, f.name) for f in fields(value) if f.name not in ("runs", "shape")
    }


def _resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
