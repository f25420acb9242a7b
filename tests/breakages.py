"""Passes that break an export on purpose, in the ways that exporters really go wrong."""

import torch

from lora_graph.graph import ops
from lora_graph.graph.program import Weight, args, calls, recipe_of, tidy
from lora_graph.passes import PASSES, fold_adapters, insert_collectives
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Folded, Values, rewrite


def after(anchor, broken):
    at = PASSES.index(anchor) + 1
    return [*PASSES[:at], broken, *PASSES[at:]]


def changed_weight(name, change):
    """`change` edits a copy of the weight's values in place."""

    def change_weight(program):
        (node,) = [n for n in program.graph.nodes if recipe_of(n) and n.target.name == name]
        values = read(recipe_of(node)).clone()
        change(values)
        node.target = Weight(Values(values), name)
        return program

    return after(fold_adapters, change_weight)


def doubled_bias(module):
    return changed_weight(f"{module}.bias", lambda bias: bias.mul_(2))


def poisoned(module):
    return changed_weight(f"{module}.weight", lambda weight: weight[0, :1].fill_(torch.nan))


def dropped_collective(module):
    def drop_collective(program):
        (node,) = [n for n in calls(program, ops.all_reduce) if n.meta["module"] == module]
        node.replace_all_uses_with(node.args[0])
        return tidy(program)

    return after(insert_collectives, drop_collective)


def windowed(window):
    def narrow_attention(program):
        for node in calls(program, ops.attention):
            node.args = (*args(node)[:-1], window)
        return program

    return after(insert_collectives, narrow_attention)


def lost_adapter():
    def unfold(recipe):
        return recipe.source if isinstance(recipe, Folded) else recipe

    def lose_adapter(program):
        for node in filter(recipe_of, program.graph.nodes):
            node.target = Weight(rewrite(recipe_of(node), unfold), node.target.name)
        return program

    return after(fold_adapters, lose_adapter)
