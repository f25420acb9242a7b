"""Gives the reference the very rounding errors that a bundle's stored weights have.

Each error is traced back through its weight's recipe, and added where it lies in a parameter. The
reference thus keeps the model's own values, and a recipe that has changed them still shows.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, combinations

import numpy as np
import torch
from safetensors.torch import load_file

from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.reference.rounded import RoundedWeight, is_rounded
from lora_graph.weights import recipes
from lora_graph.weights.lazy import Lazy
from lora_graph.weights.read import Block, extent, read, read_block
from lora_graph.weights.recipes import Derived, Recipe, Values, permute, select, walk
from lora_graph.weights.serial import Parameters
from lora_graph.weights.storage import Plan, parts

Indices = tuple[np.ndarray, ...]  # one array for each axis


@dataclass(frozen=True, eq=False)
class _Piece:
    """Values that lie at some indices of a parameter."""

    parameter: recipes.Parameter
    values: Recipe
    at: Indices


@dataclass(eq=False)
class _WithErrors(Derived):
    source: Recipe
    pieces: list[_Piece]


class _Untraceable(Exception):
    pass


def placeable(
    eager: Eager, weights: Sequence[RoundedWeight], plans: Sequence[Plan]
) -> list[RoundedWeight]:
    """Those whose values lie, each once, in parameters that the bundle holds in no other form."""
    model, held = Parameters(eager.source.weights, eager.source.updates), _parameters(eager)
    exact = {x for each in plans for x in each.recipes.values() if not is_rounded(x)}
    uses: dict[object, list[Recipe]] = {x: list(x.aliases.values()) for x in weights}
    uses |= {recipe: [recipe] for recipe in exact}
    lying: dict[Recipe, list[tuple[object, Indices]]] = defaultdict(list)
    touched: dict[object, set[Recipe]] = {}
    refused: set[object] = set()
    for user, sources in uses.items():
        touched[user] = {x for source in sources for x in walk(source) if x in held}
        try:
            pieces, *tied = (list(_pieces(source, source)) for source in sources)
            if not all(_is_plain(piece, model, held) for piece in chain(pieces, *tied)):
                raise _Untraceable
        except _Untraceable:
            refused.add(user)
            continue
        for piece in pieces:
            lying[_unfolded(piece.parameter.source)].append((user, piece.at))
    for found in lying.values():
        for (first, one), (second, other) in combinations(found, 2):
            if all(np.intersect1d(*axes).size for axes in zip(one, other, strict=True)):
                refused |= {first, second}
    # A weight that is left exact must meet no other's errors in the reference.
    while True:
        shared = set().union(*(touched[user] for user in refused))
        if not (more := {x for x in weights if x not in refused and touched[x] & shared}):
            return [weight for weight in weights if weight not in refused]
        refused |= more


@contextmanager
def placed(eager: Eager, weights: Sequence[RoundedWeight]) -> Iterator[None]:
    """The reference has these weights' errors. At the end, each is held to its limit."""
    pieces: dict[Recipe, dict[tuple[RoundedWeight, int], _Piece]] = defaultdict(dict)
    for weight in weights:
        for source in weight.aliases.values():
            for number, piece in enumerate(_pieces(source, weight)):
                key = _unfolded(eager.source.weights[piece.parameter.path])
                pieces[key][weight, number] = piece
    with ExitStack() as restore:
        for key, parameters in _parameters(eager).items():
            for parameter in parameters if key in pieces else ():
                restore.callback(setattr, parameter, "recipe", parameter.recipe)
                parameter.recipe = _WithErrors(parameter.recipe, list(pieces[key].values()))
        yield
    for weight in weights:
        weight.check()


def as_fed(weights: Sequence[RoundedWeight], kept: Eager, file: str) -> list[RoundedWeight]:
    """A kept adapter with a head of its own brings that head's stored parts, in its `file`."""
    tensors = cache(load_file)
    return [_fed(x, kept, tensors(x.copies[0][0].file.with_name(file))) for x in weights]


def _fed(weight: RoundedWeight, kept: Eager, fed: dict[str, torch.Tensor]) -> RoundedWeight:
    suffixes = [part.suffix for part in parts(weight.recipe)]
    if (name := next((x for x in weight.aliases if x + suffixes[0] in fed), None)) is None:
        return weight
    model = Parameters(kept.source.weights, kept.source.updates)

    def swap(part: Recipe) -> Recipe:
        if not isinstance(part, recipes.Parameter):
            return part
        own = model.parameter(part.path, direct=False)
        missing = [recipes.ZEROS] * (part.shape[0] - own.shape[0])  # It may have fewer labels.
        return select(own, 0, [*range(own.shape[0]), *missing])

    stored = [Values(fed[name + suffix]) for suffix in suffixes]
    source = recipes.rewrite(weight.source, swap)
    return replace(weight, source=source, copies=[stored], squared=0.0, allowed=0.0)


def _parameters(eager: Eager) -> dict[Recipe, list[Lazy]]:
    found: dict[Recipe, list[Lazy]] = defaultdict(list)
    for parameter in eager.reference.module.parameters():
        if isinstance(parameter, Lazy):
            found[_unfolded(parameter.recipe)].append(parameter)
    return dict(found)


def _is_plain(piece: _Piece, model: Parameters, held: dict[Recipe, list[Lazy]]) -> bool:
    """Whether it lies in one of the reference's parameters, as the model has that."""
    parameter = piece.parameter
    return (
        parameter.path in model.weights
        and parameter == model.parameter(parameter.path, parameter.direct)
        and _unfolded(parameter.source) in held
        and all(len(np.unique(indices)) == len(indices) for indices in piece.at)
    )


def _pieces(recipe: Recipe, values: Recipe, at: Indices | None = None) -> Iterator[_Piece]:
    """`values` lie at these indices of `recipe`; yields where their parts lie in parameters."""
    here = at or tuple(map(np.arange, recipe.shape))

    def through(source: Recipe, dim: int, indices: np.ndarray) -> Iterator[_Piece]:
        kept = np.flatnonzero((indices >= 0) & (indices < source.shape[dim]))
        if kept.size:
            moved = (*here[:dim], indices[kept], *here[dim + 1 :])
            yield from _pieces(source, select(values, dim, kept), moved)

    match recipe:
        # DoRA divides by the weight's norm, which an error in the base would change.
        case recipes.Parameter() if not any(map(_has_magnitude, walk(recipe))):
            yield _Piece(recipe, values, here)
        case recipes.Folded() if not _has_magnitude(recipe):
            yield from _pieces(recipe.source, values, here)
        case recipes.Permute():
            back = tuple(np.argsort(recipe.dims).tolist())
            yield from _pieces(recipe.source, permute(values, back), tuple(here[d] for d in back))
        case recipes.Select():
            yield from through(recipe.source, recipe.dim, _indices(recipe.runs)[here[recipe.dim]])
        case recipes.Concat():
            start = 0
            for source in recipe.sources:
                yield from through(source, recipe.dim, here[recipe.dim] - start)
                start += source.shape[recipe.dim]
        case _:
            raise _Untraceable


def _has_magnitude(recipe: Recipe) -> bool:
    return isinstance(recipe, recipes.Folded) and recipe.update.magnitude is not None


def _indices(runs: Sequence[tuple[int, int]]) -> np.ndarray:
    spans = [np.full(n, at) if at == recipes.ZEROS else at + np.arange(n) for at, n in runs]
    return np.concatenate([np.arange(0), *spans])


def _unfolded(recipe: Recipe) -> Recipe:
    return _unfolded(recipe.source) if isinstance(recipe, recipes.Folded) else recipe


@read_block.register
def _read_with_errors(recipe: _WithErrors, block: Block) -> torch.Tensor:
    values = exact = read_block(recipe.source, block)
    for piece in recipe.pieces if 0 not in extent(block) else []:
        error, places = piece.values, []
        for dim, (indices, span) in enumerate(zip(piece.at, block, strict=True)):
            kept = np.flatnonzero((indices >= span.start) & (indices < span.stop))
            if not kept.size:
                break
            error = select(error, dim, kept)
            places.append(indices[kept] - span.start)
        else:
            is_box = all((np.diff(place) == 1).all() for place in places)
            if is_box and error.shape == values.shape:
                values = values + read(error)
                continue
            values = values.clone() if values is exact else values
            if is_box:
                values[tuple(slice(x[0], x[-1] + 1) for x in places)].add_(read(error))
            else:
                values[tuple(map(torch.from_numpy, np.ix_(*places)))] += read(error)
    return values
