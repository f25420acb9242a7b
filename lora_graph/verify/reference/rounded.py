"""A bundle's rounded weights, and how far each lies from its exact values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lora_graph.errors import InputError, VerificationError
from lora_graph.manifest.bundle import RECIPES_FILE, WEIGHTS_FILE, rank_folder
from lora_graph.runtime.bundle import Bundle
from lora_graph.weights.quantised import LEAST_BALANCE, Half, Int4, Integers, Quantised
from lora_graph.weights.read import Block, read, read_block, remembered
from lora_graph.weights.recipes import Derived, Recipe, anonymous, rewrite, walk
from lora_graph.weights.serial import Parameters, RecipeFile
from lora_graph.weights.storage import Plan, decode, plan, stored_parts

# Of a whole matrix, against its exact values. Rounding gives well under these.
_LIMITS = ((Half, 1e-3), (Int4, 0.2), (Recipe, 0.1))
_HALF_STEP = 2.0**-24  # between fp16's smallest numbers


@dataclass(eq=False)
class RoundedWeight(Derived):
    """Reads as the stored values less the exact ones, `source`, and sums their squares as it is."""

    source: Recipe
    recipe: Recipe  # as it was stored
    name: str
    copies: list[Sequence[Any]] = field(default_factory=list)  # its parts, on each rank
    aliases: dict[str, Recipe] = field(default_factory=dict)  # `source`, under each tied name
    squared: float = 0.0
    allowed: float = 0.0

    def compare(self, rows: Block) -> tuple[torch.Tensor, torch.Tensor]:
        """The exact values of whole rows, and their errors."""
        exact = read_block(self.source, rows)
        error = decode(self.recipe, self.copies[0], rows).sub_(exact)
        balance = self._balance(rows)
        self.squared += _squares(error, balance)
        self.allowed += self._limit**2 * _squares(exact, balance)
        self.allowed += isinstance(self.recipe, Half) * _HALF_STEP**2 * exact.numel()
        return exact, error

    def check(self) -> None:
        """Of what has been read. The reference shares these errors, so only this can show them."""
        if not self.squared <= self.allowed:
            raise VerificationError(
                f"The weight {self.name} is further from the model's than rounding puts it "
                f"(limit {self._limit:.1%})."
            )

    def _balance(self, rows: Block) -> torch.Tensor:
        """Errors count in the matrix that was rounded. A damaged balance must not hide a column."""
        if not isinstance(self.recipe, Integers):
            return torch.ones(())
        balance = remembered(read, self.copies[0][-1])[rows[:-2]]
        return balance.clamp(LEAST_BALANCE, 1)

    @property
    def _limit(self) -> float:
        return next(limit for kind, limit in _LIMITS if isinstance(self.recipe, kind))


def _squares(values: torch.Tensor, balance: torch.Tensor) -> float:
    """Of values / balance. torch is slow to sum a column."""
    rows = torch.atleast_2d(values).numpy()
    by_column = torch.from_numpy(np.einsum("...ij,...ij->...j", rows, rows))
    return (by_column / balance.square()).sum().item()


@read_block.register
def _read_error(weight: RoundedWeight, block: Block) -> torch.Tensor:
    return weight.compare((*block[:-1], slice(0, weight.shape[-1])))[1][..., block[-1]]


def rounded_weights(bundle: Bundle, plans: Sequence[Plan]) -> list[RoundedWeight]:
    """Tied weights, and those that several ranks hold, come once."""
    found: dict[Recipe, RoundedWeight] = {}
    for rank, each in enumerate(plans):
        file = bundle.path / rank_folder(rank) / WEIGHTS_FILE
        for name, recipe in each.recipes.items():
            if is_rounded(recipe) and all(recipe.shape):
                exact = unrounded(recipe)
                new = RoundedWeight(exact, recipe, f"{name} on rank {rank}")
                weight = found.setdefault(anonymous(recipe), new)
                weight.aliases[name] = exact
                if (stored := stored_parts(recipe, file, each.offsets[name])) not in weight.copies:
                    weight.copies.append(stored)
    return list(found.values())


def saved_plans(bundle: Bundle, model: Parameters) -> list[Plan]:
    """The plans that a bundle was written from, as far as it has kept them."""
    saved = RecipeFile.read(bundle.path / RECIPES_FILE)
    plans = [plan(recipes) for recipes in saved.recipes(model)]
    if [each.offsets for each in plans] != saved.offsets:
        raise InputError(
            f"{bundle.path} does not record how all its rounded weights were made, so only its "
            "export could verify it. Export it again without --no-verify."
        )
    return plans


def is_rounded(recipe: Recipe) -> bool:
    return any(isinstance(part, Quantised) for part in walk(recipe))


def unrounded(recipe: Recipe) -> Recipe:
    return rewrite(recipe, lambda part: part.source if isinstance(part, Quantised) else part)
