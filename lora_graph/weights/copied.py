"""Rounded weights that an older bundle holds already, and that need only be copied."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from lora_graph.weights.quantised import Integers, once, stored_rows
from lora_graph.weights.read import Block, read, remembered
from lora_graph.weights.recipes import Derived, Stored, parameters
from lora_graph.weights.storage import Part, Plan, encode, parts, stored_parts


@dataclass(frozen=True)
class Copied(Derived):
    source: Integers
    stored: tuple[Stored, ...]  # its parts


def copying(plan: Plan, file: Path, unchanged: Collection[str]) -> Plan:
    """`plan`, but with the weights that use only `unchanged` parameters read from `file`."""
    recipes = dict(plan.recipes)
    for name, recipe in plan.recipes.items():
        if isinstance(recipe, Integers) and all(p.path in unchanged for p in parameters(recipe)):
            recipes[name] = Copied(recipe, stored_parts(recipe, file, plan.offsets[name]))
    return replace(plan, recipes=recipes)


@parts.register
def _parts(recipe: Copied) -> tuple[Part, ...]:
    return parts(recipe.source)


@encode.register
def _encode(recipe: Copied, block: Block) -> tuple[Tensor, ...]:
    *by_row, balance = recipe.stored
    rows = (stored_rows(part, block[:-1]) for part in by_row)
    return *rows, once(remembered(read, balance), block)
