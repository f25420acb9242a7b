"""x Wᵀ  ->  x round(W)ᵀ, for the matrices of products and lookups.

Expects a split and fused program, so that each rank rounds its own piece. Leaves those matrices
with `Quantised` recipes; every other weight, and every value between ops, stays fp32.
"""

import operator
from collections.abc import Iterable

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.constants import as_recipe
from lora_graph.graph.program import (
    args,
    calls,
    facts,
    name_of,
    rank_programs,
    recipe_of,
    tidy,
    unpack,
)
from lora_graph.weights.quantised import Half, Int4, Int8, Quantised, Table
from lora_graph.weights.recipes import Recipe, anonymous

aten = torch.ops.aten

# Each op's matrix: its place among the arguments, and its number of axes.
_MATRICES = {aten.linear.default: (1, 2), aten.embedding.default: (0, 2), ops.expert_linear: (1, 3)}
_SCHEMES: dict[str, type[Quantised]] = {"fp16": Half, "int8": Int8, "int4": Int4}
_INT4_GROUP = 64  # 32 has less error, but more scales to read and slower products
_MANY_PRODUCTS = 32  # among fewer, two would be a large share of the bytes
_NARROWEST = 16  # integers would save a narrower matrix next to nothing


def quantise(program: fx.GraphModule) -> fx.GraphModule:
    scheme = _SCHEMES.get(facts(program).precision)
    if scheme is None:
        return program
    for part in rank_programs(program):
        # A router's rounding would choose other experts, which is no small error.
        routers = _products_before(args(node)[0] for node in calls(part, aten.topk.default))
        users = [node for node in calls(part, *_MATRICES) if _has_matrix(node)]
        # Attention's inputs and the tables lose most by 4 bits, for the bytes that they would save.
        attentions = calls(part, ops.attention, ops.cached_attention)
        sensitive = _products_before(x for node in attentions for x in args(node)[:3] if x)
        # So do a decoder's last two products before the head, whose error no later layer dilutes.
        if facts(part).decoder and len(users) > _MANY_PRODUCTS:
            sensitive.update(users[-3:-1])
        tables = _tables(part, users)
        for node in users:
            weight, recipe = _matrix(node), as_recipe(_matrix(node))
            if node in routers or (scheme is not Half and min(recipe.shape[-2:]) < _NARROWEST):
                continue
            rounded = Int4(recipe, _INT4_GROUP) if scheme is Int4 else scheme(recipe)
            if scheme is not Half and node in tables:
                rounded = Table(recipe, tables[node])
            elif scheme is Int4 and node in sensitive:
                rounded = Int8(recipe)
            node.replace_input_with(weight, Builder(node).weight(rounded, name_of(weight)))
    return tidy(program)


def _matrix(node: fx.Node) -> fx.Node:
    return args(node)[_MATRICES[node.target][0]]


def _has_matrix(node: fx.Node) -> bool:
    recipe = recipe_of(_matrix(node))
    return (
        recipe is not None
        and not isinstance(recipe, Quantised)
        and recipe.dtype == node.meta["val"].dtype == torch.float32
        and len(recipe.shape) == _MATRICES[node.target][1]
        and all(recipe.shape)
    )


def _tables(program: fx.GraphModule, users: list[fx.Node]) -> dict[fx.Node, Recipe | None]:
    """The lookups, a decoder's head and all that is tied to them, with the gain before the head."""
    values = {node: anonymous(as_recipe(_matrix(node))) for node in users}
    gains: dict[Recipe, Recipe | None] = {
        values[node]: None for node in users if node.target is aten.embedding.default
    }
    if facts(program).decoder and users and (head := users[-1]).target is aten.linear.default:
        gains[values[head]] = _gain(args(head)[0])
    return {node: gains[value] for node, value in values.items() if value in gains}


def _gain(x: fx.Node) -> Recipe | None:
    """The gain of the norm that gives `x`, if one does."""
    match unpack(x):
        case operator.getitem, norm, 0:
            return _gain(norm)
        case aten.rms_norm.default | aten.layer_norm.default | ops.add_rms_norm, _, _, gain, *_:
            recipe = recipe_of(gain)
            return recipe if recipe and len(recipe.shape) == 1 else None
    return None


def _products_before(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nearest products that `nodes` are computed from."""
    pending, seen = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.target not in _MATRICES:
                pending += node.all_input_nodes
    return {node for node in seen if node.target in _MATRICES}
