"""Recipes for the parts of a graph that depend only on weights."""

import math
from typing import Any

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.program import (
    dtype_of,
    is_tensor,
    name_of,
    recipe_of,
    shape_of,
    unpack,
)
from lora_graph.weights import recipes
from lora_graph.weights.recipes import Computed, Concat, Recipe, Reshape

aten = torch.ops.aten

# A result larger than both this and its inputs is cheaper to compute than to store.
_SMALL = 1 << 16


def constant_nodes(program: fx.GraphModule) -> set[fx.Node]:
    """The tensors that depend on no input."""
    constants: set[fx.Node] = set()
    for node in program.graph.nodes:
        sources = node.all_input_nodes
        if node.op != "call_function" or not is_tensor(node) or not constants.issuperset(sources):
            continue
        if recipe_of(node) or node.target is ops.lora or _can_precompute(node):
            constants.add(node)
    return constants


def _can_precompute(node: fx.Node) -> bool:
    if getattr(node.target, "namespace", None) != "aten" or dtype_of(node).is_complex:
        return False
    if not all(isinstance(size, int) for size in shape_of(node)):
        return False
    if dtype_of(node).is_floating_point and dtype_of(node) != torch.float32:
        return False
    read = sum(math.prod(shape_of(source)) for source in node.all_input_nodes)
    is_product = node.target in (aten.linear.default, aten.matmul.default)
    return is_product or math.prod(shape_of(node)) <= max(read, _SMALL)


def as_recipe(node: fx.Node) -> Recipe:
    """The recipe of a constant node with no `lora` in it. Moves of data stay streamable."""
    if recipe := recipe_of(node):
        return recipe
    match unpack(node):
        case aten.permute.default, x, dims:
            return recipes.permute(as_recipe(x), tuple(dims))
        case aten.reshape.default, x, _:
            return Reshape(as_recipe(x), shape_of(node))
        case aten.slice.Tensor, x, dim, start, stop, step if all(shape_of(node)):
            return recipes.select(as_recipe(x), dim, range(shape_of(x)[dim])[start:stop:step])
        case aten.cat.default, parts, dim if len({dtype_of(part) for part in parts}) == 1:
            return Concat(tuple(map(as_recipe, parts)), dim)
    named = tuple((name, _plain(value)) for name, value in node.kwargs.items())
    return Computed(str(node.target), _plain(node.args), named, shape_of(node), dtype_of(node))


def constant_name(node: fx.Node) -> str:
    """The name of the first weight that a constant is made from."""
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return name_of(node)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_plain, argument))
    return as_recipe(argument) if isinstance(argument, fx.Node) else argument
