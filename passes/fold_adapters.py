"""x (W + s B A)ᵀ, computed on every call  ->  one weight, whose recipe holds the update.

Expects a canonical program. Leaves no `lora` node. Each fold makes a new recipe, so a layer that
is tied to W still sees the original.
"""

import math
from dataclasses import replace

from torch import fx

from lora_graph.graph import meta, ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe, constant_name
from lora_graph.graph.program import args, calls, facts, recipe_of, tidy
from lora_graph.weights.recipes import Folded, Parameter, Recipe, Update, anonymous


def fold_adapters(program: fx.GraphModule) -> fx.GraphModule:
    before = _distinct_parameters(program)
    folded: dict[str, None] = {}
    for node in calls(program, ops.lora):
        weight, left, right, scale, magnitude = args(node)
        base = as_recipe(weight)
        update = Update(
            as_recipe(left), as_recipe(right), scale, magnitude and as_recipe(magnitude)
        )
        recipe: Recipe = Folded(base, update)
        if node.meta.get(meta.FROM_ADAPTER) and isinstance(base, Parameter):
            # Inside the parameter, where refit can swap it for another adapter's.
            recipe = replace(base, source=Folded(base.source, update))
        build = Builder(node)
        build.replace(build.weight(recipe, constant_name(weight)))
        folded[constant_name(weight)] = None
    facts(program).folded += folded
    _note_untied(program, before, set(folded))
    return tidy(program)


def _distinct_parameters(program: fx.GraphModule) -> dict[Recipe, set[str]]:
    """The paths that share each value."""
    paths: dict[Recipe, set[str]] = {}
    for node in program.graph.nodes:
        if isinstance(recipe := recipe_of(node), Parameter):
            paths.setdefault(recipe.source, set()).add(recipe.path)
    return paths


def _note_untied(program: fx.GraphModule, ties: dict[Recipe, set[str]], folded: set[str]) -> None:
    for value, paths in ties.items():
        if len(paths) < 2 or not paths & folded:
            continue
        nodes = [n for n in tidy(program).graph.nodes if getattr(n.target, "name", None) in paths]
        copies = len({anonymous(as_recipe(node)) for node in nodes})
        if copies > 1:
            cost = (copies - 1) * math.prod(value.shape) * value.dtype.itemsize
            facts(program).notes.append(
                f"{' and '.join(sorted(paths))} were tied, and the adapter makes them differ: "
                f"that costs {cost:,} bytes more in fp32."
            )
