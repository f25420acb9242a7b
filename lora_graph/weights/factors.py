"""What a change to some parameters adds to a rank's matrix, as two thin factors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lora_graph.weights.quantised import Quantised
from lora_graph.weights.read import read
from lora_graph.weights.recipes import (
    Concat,
    Folded,
    Parameter,
    Permute,
    Recipe,
    Select,
    Update,
    Values,
    parameters,
)

Changes = Mapping[str, Sequence[Update]]


class NotLowRank(Exception):
    """A matrix is made from a changed parameter in a way that two factors cannot follow."""


def changed_paths(recipe: Recipe, changes: Changes) -> list[str]:
    return [p.path for p in parameters(recipe) if not p.direct and changes.get(p.path)]


def factors(recipe: Recipe, changes: Changes) -> list[Tensor]:
    """One factor for each axis, [lora_rank, size]. The matrix gains `rowsᵀ @ columns`."""
    if not changed_paths(recipe, changes):
        return [torch.zeros(0, size) for size in recipe.shape]
    match recipe:
        case Parameter(path=path) if all(_is_plain(u, recipe) for u in changes[path]):
            rows = [read(update.left).T * update.scale for update in changes[path]]
            return [torch.cat(rows), torch.cat([read(update.right) for update in changes[path]])]
        case Quantised(source=source):
            return factors(source, changes)
        case Folded(source=source, update=Update(magnitude=None)) if changed_paths(
            source, changes
        ) == changed_paths(recipe, changes):
            return factors(source, changes)
        case Permute(source=source, dims=dims):
            pair = factors(source, changes)
            return [pair[dim] for dim in dims]
        case Select(source=source, dim=dim):
            pair = factors(source, changes)
            pair[dim] = read(replace(recipe, source=Values(pair[dim]), dim=1))
            return pair
        case Concat(sources=sources, dim=dim):
            sides = zip(*(factors(source, changes) for source in sources), strict=True)
            return [
                torch.block_diag(*side) if axis == dim else torch.cat(side)
                for axis, side in enumerate(sides)
            ]
    raise NotLowRank


def _is_plain(update: Update, weight: Recipe) -> bool:
    return (
        update.magnitude is None
        and (*update.left.shape[:-1], update.right.shape[-1]) == weight.shape
    )
