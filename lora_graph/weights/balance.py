"""Guesses, with no data, which of a matrix's inputs are large. Those get a balance below 1.

A trained model meets its largest activations with its smallest columns, whose rounding would
otherwise cause most of the error.
"""

import numpy as np
import torch
from torch import Tensor

from lora_graph.weights.read import read, read_block, remembered
from lora_graph.weights.recipes import Concat, Recipe, Select

_STRIPE_ROWS = 64
_LEAST = 1 / 16
_TINY = 1e-30


def by_columns(recipe: Recipe, power: float, stripes: int) -> Tensor:
    """Each column's size against the average, from a sample of rows; large columns stay at 1."""
    # Ranks that share an input then balance it alike.
    return remembered(_column_sizes, _all_rows(recipe), power, stripes)


def _all_rows(recipe: Recipe) -> Recipe:
    """The matrix that a rank's rows were taken from."""
    rows = len(recipe.shape) - 2
    if isinstance(recipe, Select) and recipe.dim == rows:
        return _all_rows(recipe.source)
    if isinstance(recipe, Concat) and recipe.dim == rows:
        return Concat(tuple(map(_all_rows, recipe.sources)), rows)
    return recipe


def _column_sizes(recipe: Recipe, power: float, stripes: int) -> Tensor:
    *experts, rows, features = recipe.shape
    step = max(_STRIPE_ROWS, -(-rows // stripes))
    sizes = torch.full((*experts, features), _TINY)
    for expert in np.ndindex(*experts):
        for start in range(0, rows, step):
            stripe = slice(start, min(start + _STRIPE_ROWS, rows))
            block = (*(slice(at, at + 1) for at in expert), stripe, slice(0, features))
            sample = read_block(recipe, block).abs().reshape(-1, features)
            sizes[expert] += (sample / sample.mean(1, keepdim=True).clamp(min=_TINY)).sum(0)
    return (sizes / sizes.mean(-1, keepdim=True)).clamp(_LEAST, 1) ** power


def by_gain(gain: Recipe | None, features: int) -> Tensor:
    """A norm's large gains give large inputs."""
    if gain is None:
        return torch.ones(features)
    sizes = read(gain).abs() + _TINY
    return (sizes.median() / sizes).clamp(_LEAST, 1)
