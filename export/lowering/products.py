"""Products by a stored matrix, and lookups in one."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from lora_graph.errors import InputError
from lora_graph.export.lowering import integers
from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints, lowering
from lora_graph.export.lowering.gates import take_balance
from lora_graph.export.lowering.head import two_steps
from lora_graph.graph import meta, ops
from lora_graph.graph.builder import is_buildable
from lora_graph.graph.program import args, dtype_of, name_of, recipe_of, shape_of, unpack
from lora_graph.passes.add_slots import slot
from lora_graph.weights.grouped import InGroups
from lora_graph.weights.quantised import Integers, Quantised, TwoStep, UnbalancedInt4
from lora_graph.weights.recipes import Recipe

aten = torch.ops.aten

_WIDE = 128  # a narrower piece costs less to copy than to give a product of its own


@lowering(aten.linear.default)
def linear(node: fx.Node, emit: Emitter) -> str | None:
    """W is stored as [out, in], so that it is written in the order that it is read."""
    x, weight, bias = args(node)
    recipe = recipe_of(weight)
    if not recipe or len(recipe.shape) != 2 or dtype_of(x) != torch.float32:
        return None
    if isinstance(recipe, TwoStep) and meta.TOKENS in node.meta:
        product = two_steps(emit, node, recipe)
    elif isinstance(recipe, Integers):
        product = _in_integers(emit, node, recipe)
    else:
        product = _in_floats(emit, emit[x], emit[weight], recipe)
    return emit.op("Add", product, bias) if bias else product


def _in_floats(emit: Emitter, x: str, matrix: str, recipe: Recipe | None) -> str:
    return emit.op("FusedMatMul", x, _widen(emit, matrix, recipe), domain=MICROSOFT, transB=1)


def _widen(emit: Emitter, x: str, recipe: Recipe | None) -> str:
    return emit.op("Cast", x, to=TensorProto.FLOAT) if isinstance(recipe, Quantised) else x


def _in_integers(emit: Emitter, node: fx.Node, recipe: Integers) -> str:
    x, weight, _ = args(node)
    balance = emit.weight(weight)[-1]
    leading = [size if is_buildable(size) else x for size in shape_of(x)[:-1]]
    x = emit[x] if isinstance(recipe, UnbalancedInt4) else integers.balanced(emit, emit[x], balance)
    inputs, cuts = integers.operand(emit, x, leading, recipe), _cuts(node, emit)

    def product(rows: range | None = None, factors: str | None = None) -> str:
        codes, scales, *_ = emit.weight(weight, rows)
        scales = emit.op("Mul", scales, factors) if factors else scales
        sums = integers.multiply(emit, inputs.values, recipe, codes, scales)
        if not inputs.steps:
            return sums
        width = len(rows) if rows else recipe.shape[0]
        outer = emit.once(("outer", *leading), lambda: emit.op("Shape", x, end=-1))
        shape = emit.once((outer, width), lambda: emit.op("Concat", outer, ints(width), axis=0))
        return emit.op("Reshape", emit.op("Mul", sums, inputs.steps), shape, allowzero=1)

    if not cuts:
        return product()
    if inputs.steps:
        pieces = [product(rows, taken) for rows, taken in cuts.items()]
    else:  # It stays whole, as its kernel would round the inputs for each piece.
        factors = (taken or np.ones(len(rows), np.float32) for rows, taken in cuts.items())
        column = emit.op("Unsqueeze", emit.op("Concat", *factors, axis=0), ints(1))
        whole = product(None, column if any(cuts.values()) else None)
        pieces = emit.op_with_outputs(len(cuts), "Split", whole, ints(*map(len, cuts)), axis=-1)
    pieces = [
        integers.unbalanced(emit, piece, taken) if taken else piece
        for piece, taken in zip(pieces, cuts.values(), strict=True)
    ]
    joined = emit.op("Concat", *pieces, axis=-1)  # never computed, as `split` finds the pieces
    emit.once(("pieces", joined), lambda: pieces)
    return joined


def _cuts(product: fx.Node, emit: Emitter) -> dict[range, str | None]:
    """The rows of each piece of `product`, if nothing else reads it, with a balance to take in."""
    match [unpack(user) for user in product.users]:
        case [(aten.split_with_sizes.default, _, sizes, -1)] if not args(product)[2]:
            if min(sizes) >= _WIDE:
                (split,), spans = product.users, pairwise([0, *accumulate(sizes)])
                taken = {piece.args[1]: take_balance(piece, emit) for piece in split.users}
                return {range(*span): taken.get(index) for index, span in enumerate(spans)}
    return {}


@lowering(aten.split_with_sizes.default)
def split(node: fx.Node, emit: Emitter) -> list[str] | None:
    x, sizes, dim = args(node)
    if not all(isinstance(size, int) for size in sizes):
        return None
    return emit.once(("pieces", emit[x]), list) or emit.op_with_outputs(
        len(sizes), "Split", x, ints(*sizes), axis=dim % len(shape_of(x))
    )


@lowering(slot)
def low_rank(node: fx.Node, emit: Emitter) -> str:
    x, a, b = args(node)
    down = emit.op("FusedMatMul", x, a, domain=MICROSOFT, transB=1)
    return emit.op("FusedMatMul", down, b, domain=MICROSOFT, transB=1)


@lowering(aten.embedding.default)
def embedding(node: fx.Node, emit: Emitter) -> str:
    table, ids = args(node)[:2]
    recipe = recipe_of(table)
    if isinstance(recipe, InGroups):
        kind = type(recipe).__name__
        raise InputError(f"{name_of(table)} is a table, which cannot be {kind}. Make it Int8.")
    rows = _widen(emit, emit.op("Gather", table, ids), recipe)
    if not isinstance(recipe, Integers):
        return rows
    _, scales, *_, balance = emit.weight(table)
    rows = emit.op("Mul", rows, emit.op("Unsqueeze", emit.op("Gather", scales, ids), ints(-1)))
    rows = integers.rotate(emit, rows, [0] * len(shape_of(ids)), recipe)
    if recipe.rotated_width > recipe.shape[-1]:
        rows = emit.op("Slice", rows, ints(0), ints(recipe.shape[-1]), ints(-1))
    return emit.op("Mul", rows, balance)


@lowering(ops.expert_linear)
def expert_linear(node: fx.Node, emit: Emitter) -> str:
    weight = args(node)[1]
    experts, recipe = shape_of(weight)[0], recipe_of(weight)

    def by_experts(rows: str, owners: str, counts: str) -> str:
        def shares(value: str) -> list[str]:
            return emit.op_with_outputs(experts, "Split", value, counts, axis=0)

        if not isinstance(recipe, Integers):
            products = [
                _in_floats(emit, share, emit.weight(weight, expert)[0], recipe)
                for expert, share in enumerate(shares(rows))
            ]
            return emit.op("Concat", *products, axis=0)
        # All rows are made ready at once: an idle expert then costs a step only one node.
        inputs = integers.operand(emit, rows, [owners], recipe)
        products = [
            integers.multiply(emit, share, recipe, *emit.weight(weight, expert)[:2])
            for expert, share in enumerate(shares(inputs.values))
        ]
        sums = emit.op("Concat", *products, axis=0)
        return emit.op("Mul", sums, inputs.steps) if inputs.steps else sums

    return sorted_by_expert(node, emit, by_experts)


def sorted_by_expert(node: fx.Node, emit: Emitter, multiply: Callable[[str, str, str], str]) -> str:
    """Sort the rows by expert, so that each expert multiplies only its own, which may be none.

    `multiply` takes the sorted and balanced rows, each one's expert, and each expert's count.
    """
    x, weight, chosen = args(node)
    (experts, out, features), picks = shape_of(weight), shape_of(chosen)[1]
    owners, order, inverse, counts = emit.once(
        ("routes", emit[chosen]), lambda: _route(emit, chosen, experts)
    )
    if shape_of(x)[1] != picks:
        order = emit.op("Div", order, np.int64(picks))
    rows = emit.op("Gather", emit.op("Reshape", x, ints(-1, features)), order)
    if isinstance(recipe_of(weight), Integers):
        rows = emit.op("Mul", rows, emit.op("Gather", emit.weight(weight)[-1], owners))
    unsorted = emit.op("Gather", multiply(rows, owners, counts), inverse)
    return emit.op("Reshape", unsorted, ints(-1, picks, out))


def _route(emit: Emitter, chosen: fx.Node, experts: int) -> tuple[str, ...]:
    """The choices sorted, the order that sorts them, its inverse, and each expert's count."""
    choices = emit.op("Reshape", emit.op("Cast", chosen, to=TensorProto.INT64), ints(-1))
    size = emit.op("Shape", choices)
    owners, order = emit.op_with_outputs(2, "TopK", choices, size, largest=0)
    _, inverse = emit.op_with_outputs(2, "TopK", order, size, largest=0)
    ones, zeros = emit.op("Expand", np.int64(1), size), np.zeros(experts, np.int64)
    return owners, order, inverse, emit.op("ScatterElements", zeros, choices, ones, reduction="add")
