"""x Wᵀ  ->  x Wᵀ + slot(x, A, B), where A and B are new inputs that a kept adapter feeds.

Expects one rank's finished program. Where W is split by columns, so is A, and the all-reduce that
sums the product sums the slot's term with it. An input that is not fed adds zeros.
"""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from lora_graph.graph import meta
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.ops import define
from lora_graph.graph.program import args, dtype_of, facts, inputs, recipe_of, shape_of
from lora_graph.weights.recipes import Recipe

aten = torch.ops.aten


@define(lambda x, a, b: x.new_empty(*x.shape[:-1], b.shape[-2]))
def slot(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a` is [lora_rank, in] and `b` [out, lora_rank], or they have one such for each row."""
    return x @ a.mT @ b.mT


def slot_names(weight: str) -> tuple[str, str]:
    return f"{weight}.lora_a", f"{weight}.lora_b"


def slots_by_row(program: fx.GraphModule) -> bool:
    """Whether each product's tokens lie row by row. Only a cached decoder's are known to."""
    if not (decoder := facts(program).decoder) or not decoder.cached:
        return False
    return all(_row_length(program, args(x)[0]) for nodes in _products(program) for x in nodes)


def add_slots(program: fx.GraphModule, names: Mapping[Recipe, str], by_row: bool) -> None:
    """`names` are the weights' in the rank's file."""
    unused = int(facts(program).target == "gpu")  # WebGPU crashes on a product of width 0.
    for products in _products(program):
        recipe, build = recipe_of(args(products[0])[1]), Builder(products[0])
        assert recipe is not None
        (out, features), width = recipe.shape, build.new_axis("lora_rank")
        rows = [build.new_axis("adapters")] * by_row
        factors = []
        for name, shape in zip(
            slot_names(names[recipe]), ([width, features], [out, width]), strict=True
        ):
            factors.append(build.input(name, [*rows, *shape], torch.float32))
            empty = [size if isinstance(size, int) else unused for size in shape]
            factors[-1].meta[meta.DEFAULT] = torch.zeros([1] * by_row + empty).numpy()
        for product in products:
            build, x = Builder(product.next), args(product)[0]
            build.module, users = product.meta[meta.MODULE], list(product.users)
            if by_row and len(shape_of(x)) != 3:
                x = build.reshape(x, (_batch(program), _row_length(program, x), features))
            update = build.reshape(build.call(slot, x, *factors), shape_of(product))
            adapted = build.call(aten.add.Tensor, product, update)
            for user in users:
                user.replace_input_with(product, adapted)


def _products(program: fx.GraphModule) -> list[list[fx.Node]]:
    """The products by each matrix that nothing else reads. A slot stands for a change to those."""
    readers: dict[Recipe, list[tuple[fx.Node, fx.Node]]] = {}
    for node in program.graph.nodes:
        if (recipe := recipe_of(node)) and len(recipe.shape) == 2 and node.users:
            readers.setdefault(recipe, []).extend((node, user) for user in node.users)
    return [
        sorted(user for _, user in pairs)
        for pairs in readers.values()
        if all(_multiplies_by(user, weight) for weight, user in pairs)
    ]


def _multiplies_by(node: fx.Node, weight: fx.Node) -> bool:
    is_product = node.target is aten.linear.default and dtype_of(node) == torch.float32
    return is_product and args(node)[1] is weight and args(node)[0] is not weight


def _batch(program: fx.GraphModule) -> Any:
    return shape_of(inputs(program)[0])[0]


def _row_length(program: fx.GraphModule, x: fx.Node) -> Any:
    """How many vectors of `x` each row has; None unless the rows are on its first axis."""
    shape, batch = shape_of(x), _batch(program)
    if len(shape) == 3:
        return shape[1] if shape[0] == batch else None
    length = sympy.prod(shape[:-1]) / batch
    return length if sympy.sympify(shape[0]).has(batch) and is_buildable(length) else None
