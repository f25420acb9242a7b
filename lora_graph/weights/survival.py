"""How much of an adapter is in a bundle's stored weights, where rounding may hide it in outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lora_graph.manifest.bundle import RECIPES_FILE, WEIGHTS_FILE, rank_folder
from lora_graph.weights.quantised import Quantised
from lora_graph.weights.read import blocks, read_block, sharing
from lora_graph.weights.recipes import Folded, Recipe, Stored, rewrite
from lora_graph.weights.serial import Parameters, RecipeFile
from lora_graph.weights.storage import decode, stored_parts

_SAMPLED_VALUES = 1 << 25  # puts the standard error far below any tolerance


@dataclass(frozen=True)
class Slope:
    value: float  # 1 is the whole adapter, and 0 a lost one
    standard_error: float  # that rounding gives it


def stored_slope(bundle: Path, model: Parameters) -> Slope | None:
    """The slope of (stored − base) on (adapted − base), pooled over a sample of every weight.

    The stored values are decoded from the ranks' files, and the others come from `model`. None if
    the adapter changes no stored weight.
    """
    adapted_weights = list(_adapted_weights(bundle, model))
    agreement = effect = variance = 0.0
    for recipe, stored, adapted, base in adapted_weights:
        every = list(blocks(recipe.shape))
        count = math.ceil(
            _SAMPLED_VALUES / len(adapted_weights) * len(every) / math.prod(recipe.shape)
        )
        with sharing():
            for block in every[:: math.ceil(len(every) / count)]:
                expected = read_block(adapted, block)
                change = expected - read_block(base, block)
                error = (decode(recipe, stored, block) - expected).mul_(change)
                effect += change.square_().sum().item()
                agreement += error.sum().item()
                variance += error.square_().sum().item()
    return Slope(1 + agreement / effect, math.sqrt(variance) / effect) if effect else None


def _adapted_weights(
    bundle: Path, model: Parameters
) -> Iterator[tuple[Recipe, tuple[Stored, ...], Recipe, Recipe]]:
    """Each weight's recipe, its parts on disk, and its exact values with and without updates."""
    saved = RecipeFile.read(bundle / RECIPES_FILE)
    for rank, recipes in enumerate(saved.recipes(model)):
        file = bundle / rank_folder(rank) / WEIGHTS_FILE
        for name, recipe in recipes.items():
            adapted = _without(Quantised, recipe)
            if (base := _without(Folded, adapted)) != adapted and all(recipe.shape):
                yield recipe, stored_parts(recipe, file, saved.offsets[rank][name]), adapted, base


def _without(kind: type[Quantised | Folded], recipe: Recipe) -> Recipe:
    return rewrite(recipe, lambda part: part.source if isinstance(part, kind) else part)
