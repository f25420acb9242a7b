"""Evaluating recipes, whole or a block at a time.

A block is a box: one slice per axis, with its start and stop filled in. Each recipe passes the box
down to its sources, so only the values inside it are read and folded. Results may share memory
with a source, so callers do not write to them.
"""

import math
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, singledispatch
from operator import attrgetter, call
from typing import Any, TypeVar

import numpy as np
import torch

from lora_graph.errors import InputError
from lora_graph.weights.recipes import (
    ZEROS,
    Computed,
    Concat,
    Folded,
    Parameter,
    Permute,
    Recipe,
    Reshape,
    Select,
    Shape,
    Stored,
    Values,
)

Block = tuple[slice, ...]
Result = TypeVar("Result")

BLOCK_VALUES = 1 << 20  # 4 MB of fp32 stays in cache; less has workers queue for the GIL
_WHOLE_ROWS_BYTES = 16 << 20
_FEW_RUNS = 8
_RECENT_RESULTS = 4

_caches: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar("caches", default=(call,) * 3)


def read(recipe: Recipe) -> torch.Tensor:
    """All of `recipe`, in fp32 if it is floating-point."""
    return read_block(recipe, whole(recipe.shape))


def read_rows(recipe: Recipe, start: int, stop: int) -> torch.Tensor:
    """`read(recipe)[start:stop]`, without reading the rest."""
    rows = slice(start, min(stop, recipe.shape[0]))
    return read_block(recipe, (rows, *whole(recipe.shape[1:])))


@singledispatch
def read_block(recipe: Recipe, block: Block) -> torch.Tensor:
    """`read(recipe)[block]`. A new kind of recipe registers its reader here."""
    raise TypeError(f"{type(recipe).__name__} has no reader; add one with read_block.register.")


def whole(shape: Shape) -> Block:
    return tuple(slice(0, size) for size in shape)


def extent(block: Block) -> Shape:
    return tuple(span.stop - span.start for span in block)


def blocks(shape: Shape, width: int | None = None) -> Iterator[Block]:
    """Cover `shape` in row-major order with blocks of whole rows, sized as if `width` wide."""
    if math.prod(shape) == 0:
        return
    if len(shape) < 2:
        yield whole(shape)
        return
    rows = max(1, BLOCK_VALUES // (width or shape[-1]))
    axis = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 : -1]) <= rows)
    step = rows // math.prod(shape[axis + 1 : -1])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            span = slice(start, min(start + step, shape[axis]))
            yield (*(slice(at, at + 1) for at in outer), span, *whole(shape[axis + 1 :]))


@contextmanager
def sharing() -> Iterator[None]:
    """Let the reads inside reuse each other's work. Files may change once it ends."""
    token = _caches.set((lru_cache(_RECENT_RESULTS)(call), cache(call), lru_cache(1)(call)))
    try:
        yield
    finally:
        _caches.reset(token)


def shared(compute: Callable[..., Result], *args: Hashable) -> Result:
    """`compute(*args)`. Inside `sharing`, the last few results serve the next ranks too."""
    return _caches.get()[0](compute, *args)


def remembered(compute: Callable[..., Result], *args: Hashable) -> Result:
    """`compute(*args)`, which is small, and is kept until `sharing` ends."""
    return _caches.get()[1](compute, *args)


def _repeated(compute: Callable[..., Result], *args: Hashable) -> Result:
    """Inside `sharing`, only the last result is kept: more would crowd the processor's cache."""
    return _caches.get()[2](compute, *args)


@read_block.register
def _stored(recipe: Stored, block: Block) -> torch.Tensor:
    shape, sizes = recipe.shape, extent(block)
    if 0 in sizes:
        return torch.empty(sizes, dtype=recipe.dtype)
    strides, first, last = _flat(shape, block)
    if last + 1 - first == math.prod(sizes):
        return _repeated(_stretch, recipe, first, last + 1 - first).view(sizes)
    # Ranks that take different columns of the same rows share one read of those rows.
    start, stop = first - block[-1].start, last - block[-1].stop + 1 + shape[-1]
    if (stop - start) * recipe.stored_dtype.itemsize <= _WHOLE_ROWS_BYTES:
        rows = shared(_fetch, recipe, (start,), stop - start)
        return rows.as_strided(sizes, strides, first - start).to(recipe.dtype)
    starts = first + np.dot(strides[:-1], np.indices(sizes[:-1]).reshape(len(sizes) - 1, -1))
    return _fetch(recipe, tuple(starts.tolist()), sizes[-1]).view(sizes).to(recipe.dtype)


def _stretch(recipe: Stored, start: int, count: int) -> torch.Tensor:
    return _fetch(recipe, (start,), count).to(recipe.dtype)


def _fetch(recipe: Stored, starts: tuple[int, ...], count: int) -> torch.Tensor:
    """`count` values from each start. Not mapped, since mapped pages count as our memory."""
    itemsize = recipe.stored_dtype.itemsize
    raw = torch.empty(len(starts), count * itemsize, dtype=torch.uint8)
    with recipe.file.open("rb", buffering=0) as file:
        for start, row in zip(starts, raw.numpy(), strict=True):
            offset, done = recipe.offset + start * itemsize, 0
            while done < len(row):
                received = os.preadv(file.fileno(), [row[done:]], offset + done)
                if not received:
                    raise InputError(f"{recipe.file} is cut short. Download or copy it again.")
                done += received
    return raw.view(-1).view(recipe.stored_dtype)


@read_block.register
def _values(recipe: Values, block: Block) -> torch.Tensor:
    return recipe.tensor.detach()[block].to("cpu", recipe.dtype)


@read_block.register
def _parameter(recipe: Parameter, block: Block) -> torch.Tensor:
    return read_block(recipe.source, block)


@read_block.register
def _folded(recipe: Folded, block: Block) -> torch.Tensor:
    updated = _updated(recipe, block)
    if recipe.update.magnitude is None:
        return updated
    return updated * remembered(_dora_gain, recipe).expand(recipe.shape)[block]


def _updated(recipe: Folded, block: Block) -> torch.Tensor:
    update, base = recipe.update, read_block(recipe.source, block)
    product = Reshape(_Product(update.left, update.right), recipe.shape)
    change = read_block(product, block)
    return torch.add(base, change, alpha=update.scale, out=change)


class _Product(Recipe):
    dtype = torch.float32

    def __init__(self, left: Recipe, right: Recipe) -> None:
        self.left, self.right = left, right
        self.shape = (*left.shape[:-1], right.shape[-1])


@read_block.register
def _product(recipe: _Product, block: Block) -> torch.Tensor:
    *experts, rows, columns = block
    left, right = remembered(read, recipe.left), remembered(read, recipe.right)
    return left[(*experts, rows)] @ right[(*experts, slice(None), columns)]


def _dora_gain(recipe: Folded) -> torch.Tensor:
    """magnitude / norm, where the norm is of the whole weight, whatever part a rank takes."""
    assert recipe.update.magnitude is not None
    magnitude = read(recipe.update.magnitude)
    magnitude = magnitude[(None,) * (len(recipe.shape) - magnitude.ndim)]
    squares = torch.zeros_like(magnitude)
    for block in blocks(recipe.shape):
        kept = zip(block, squares.shape, strict=True)
        total = squares[tuple(span if size > 1 else slice(None) for span, size in kept)]
        total += _updated(recipe, block).square_().sum_to_size(total.shape)
    return magnitude / squares.sqrt()


@read_block.register
def _select(recipe: Select, block: Block) -> torch.Tensor:
    dim, sizes = recipe.dim, extent(block)
    if len(recipe.runs) <= _FEW_RUNS:
        runs = [
            (None if start == ZEROS else recipe.source, start, count)
            for start, count in recipe.runs
        ]
        return _joined(recipe, dim, runs, block)
    # Scattered indices: read the windows that hold them, each no larger than the block.
    indices = remembered(_indices, recipe.runs)[block[dim]]
    windows = indices // max(sizes[dim], 1)
    result = torch.zeros(sizes, dtype=recipe.dtype)
    for window in windows[indices != ZEROS].unique():
        places = (windows == window).nonzero()[:, 0]
        wanted = indices[places]
        span = slice(int(wanted.min()), int(wanted.max()) + 1)
        values = read_block(recipe.source, _along(block, dim, span))
        result.index_copy_(dim, places, values.index_select(dim, wanted - span.start))
    return result


def _indices(runs: tuple[tuple[int, int], ...]) -> torch.Tensor:
    pieces = [[ZEROS] * n if start == ZEROS else range(start, start + n) for start, n in runs]
    return torch.tensor([index for piece in pieces for index in piece])


@read_block.register
def _concat(recipe: Concat, block: Block) -> torch.Tensor:
    runs = [(source, 0, source.shape[recipe.dim]) for source in recipe.sources]
    return _joined(recipe, recipe.dim, runs, block)


def _joined(recipe: Recipe, dim: int, runs: list[Any], block: Block) -> torch.Tensor:
    """A block of runs laid end to end. Each is (source or None for zeros, start, count)."""
    pieces, position = [], 0
    for source, start, count in runs:
        low, high = max(block[dim].start - position, 0), min(block[dim].stop - position, count)
        position += count
        if low < high:
            part = _along(block, dim, slice(start + low, start + high))
            pieces.append(
                read_block(source, part)
                if source
                else torch.zeros(extent(part), dtype=recipe.dtype)
            )
    if not pieces:
        return torch.empty(extent(block), dtype=recipe.dtype)
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


@read_block.register
def _permute(recipe: Permute, block: Block) -> torch.Tensor:
    source_block = tuple(block[recipe.dims.index(dim)] for dim in range(len(block)))
    return read_block(recipe.source, source_block).permute(recipe.dims)


@read_block.register
def _reshape(recipe: Reshape, block: Block) -> torch.Tensor:
    source, shape = recipe.source, recipe.shape
    if source.shape == shape:
        return read_block(source, block)
    if not shape or not source.shape or 0 in extent(block):
        return read(source).reshape(shape)[block]
    # Read the smallest unbroken stretch of the source that holds the block, and cut it out.
    strides, first, last = _flat(shape, block)
    stretch = list(whole(source.shape))
    for dim, (low, high) in enumerate(np.unravel_index([first, last], source.shape)):
        stretch[dim] = slice(int(low), int(high) + 1)
        if low != high:
            break
    values = read_block(source, tuple(stretch)).contiguous().view(-1)
    return values[first - _flat(source.shape, tuple(stretch))[1] :].as_strided(
        extent(block), strides
    )


@read_block.register
def _computed(recipe: Computed, block: Block) -> torch.Tensor:
    return remembered(_compute, recipe)[block]


def _compute(recipe: Computed) -> torch.Tensor:
    def evaluate(value: Any) -> Any:
        if isinstance(value, tuple):
            return [evaluate(item) for item in value]
        return read(value) if isinstance(value, Recipe) else value

    op = attrgetter(recipe.op)(torch.ops)
    kwargs = {name: evaluate(value) for name, value in recipe.kwargs}
    return op(*evaluate(recipe.args), **kwargs).to(recipe.dtype)


def _flat(shape: Shape, block: Block) -> tuple[list[int], int, int]:
    """The row-major strides of `shape`, and the places of the block's first and last values."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    first = sum(span.start * stride for span, stride in zip(block, strides, strict=True))
    last = sum((span.stop - 1) * stride for span, stride in zip(block, strides, strict=True))
    return strides, first, last


def _along(block: Block, dim: int, span: slice) -> Block:
    return (*block[:dim], span, *block[dim + 1 :])
