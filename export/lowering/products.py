"""Products by a stored matrix, and lookups in one."""

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from lora_graph.errors import InputError
from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints, lowering
from lora_graph.graph import ops
from lora_graph.graph.program import args, dtype_of, name_of, recipe_of, shape_of
from lora_graph.passes.add_slots import slot
from lora_graph.weights.quantised import Int4, Integers, Quantised, hadamard
from lora_graph.weights.recipes import Recipe

aten = torch.ops.aten

_ZERO = np.uint8(128)  # x86 has fast kernels only for unsigned inputs


def multiply(emit: Emitter, x: str, ndim: int, weight: fx.Node, expert: int | None = None) -> str:
    """x Wᵀ. W is stored as [out, in], so that it is written in the order that it is read.

    ONNX Runtime casts, transposes and packs a weight once, as it loads.
    """
    recipe, (matrix, *rest) = recipe_of(weight), emit.weight(weight, expert)
    if not isinstance(recipe, Integers):
        return emit.op("FusedMatMul", x, _widen(emit, matrix, recipe), domain=MICROSOFT, transB=1)
    (scales, balance), (out, features) = rest, recipe.shape[-2:]
    x = emit.op("Mul", x, balance)
    if isinstance(recipe, Int4):
        # Level 4 rounds each group of inputs to 8 bits, and multiplies in integers.
        sizes = {"K": features, "N": out, "bits": 4, "block_size": recipe.group}
        return emit.op(
            "MatMulNBits", x, matrix, scales, domain=MICROSOFT, accuracy_level=4, **sizes
        )
    if padding := -features % recipe.group:
        x = emit.op("Pad", x, ints(0, padding), None, ints(-1))
    # Each token has its own step, so its result does not depend on the rest of the batch.
    x = _rotate(emit, x, ndim, recipe, 1 / 127)
    step = emit.op("ReduceMax", emit.op("Abs", x), ints(-1))
    codes = emit.op("QuantizeLinear", emit.op("Div", x, step), np.float32(1 / 127), _ZERO)
    matrix = emit.op("Transpose", matrix)
    return emit.op("MatMulIntegerToFloat", codes, matrix, step, scales, _ZERO, domain=MICROSOFT)


def _rotate(emit: Emitter, x: str, ndim: int, recipe: Integers, gain: float = 1) -> str:
    same = [0] * (ndim - 1)
    grouped = emit.op("Reshape", x, ints(*same, recipe.groups, recipe.group))
    rotated = emit.op("MatMul", grouped, hadamard(recipe.group).numpy() * np.float32(gain))
    return emit.op("Reshape", rotated, ints(*same, recipe.groups * recipe.group))


def _widen(emit: Emitter, x: str, recipe: Recipe | None) -> str:
    return emit.op("Cast", x, to=TensorProto.FLOAT) if isinstance(recipe, Quantised) else x


@lowering(aten.linear.default)
def linear(node: fx.Node, emit: Emitter) -> str | None:
    x, weight, bias = args(node)
    if not recipe_of(weight) or len(shape_of(weight)) != 2 or dtype_of(x) != torch.float32:
        return None
    product = multiply(emit, emit[x], len(shape_of(x)), weight)
    return emit.op("Add", product, bias) if bias else product


@lowering(slot)
def low_rank(node: fx.Node, emit: Emitter) -> str:
    x, a, b = args(node)
    down = emit.op("FusedMatMul", x, a, domain=MICROSOFT, transB=1)
    return emit.op("FusedMatMul", down, b, domain=MICROSOFT, transB=1)


@lowering(aten.embedding.default)
def embedding(node: fx.Node, emit: Emitter) -> str:
    table, ids = args(node)[:2]
    recipe = recipe_of(table)
    if isinstance(recipe, Int4):
        raise InputError(f"{name_of(table)} is a table, which cannot be Int4. Make it Int8.")
    rows = _widen(emit, emit.op("Gather", table, ids), recipe)
    if not isinstance(recipe, Integers):
        return rows
    _, scales, balance = emit.weight(table)
    rows = emit.op("Mul", rows, emit.op("Unsqueeze", emit.op("Gather", scales, ids), ints(-1)))
    rows = _rotate(emit, rows, len(shape_of(node)), recipe)
    if recipe.shape[-1] % recipe.group:
        rows = emit.op("Slice", rows, ints(0), ints(recipe.shape[-1]), ints(-1))
    return emit.op("Mul", rows, balance)


@lowering(ops.expert_linear)
def expert_linear(node: fx.Node, emit: Emitter) -> str:
    """Sort the rows by expert, so that each expert multiplies only its own, which may be none."""
    x, weight, chosen = args(node)
    experts, out, features = shape_of(weight)
    picks = shape_of(chosen)[1]
    paired = isinstance(recipe_of(weight), Int4)
    order, inverse, counts = emit.once(
        ("routes", emit[chosen], paired), lambda: _route(emit, chosen, experts, paired)
    )
    if shape_of(x)[1] != picks:
        order = emit.op("Div", order, np.int64(picks))
    rows = emit.op("Gather", emit.op("Reshape", x, ints(-1, features)), order)
    shares = emit.op_with_outputs(experts, "Split", rows, counts, axis=0)
    products = [multiply(emit, share, 2, weight, expert) for expert, share in enumerate(shares)]
    unsorted = emit.op("Gather", emit.op("Concat", *products, axis=0), inverse)
    return emit.op("Reshape", unsorted, ints(-1, picks, out))


def _route(emit: Emitter, chosen: fx.Node, experts: int, paired: bool) -> tuple[str, str, str]:
    """The order that sorts the choices by expert, its inverse, and each expert's count.

    If `paired`, an expert with one row gets a second, which the inverse leaves out. MatMulNBits
    rounds a lone row otherwise than it does several, so a token would depend on its batch.
    """

    def count(choices: str, size: str) -> str:
        ones, zeros = emit.op("Expand", np.int64(1), size), np.zeros(experts, np.int64)
        return emit.op("ScatterElements", zeros, choices, ones, reduction="add")

    choices = emit.op("Reshape", emit.op("Cast", chosen, to=TensorProto.INT64), ints(-1))
    size = real = emit.op("Shape", choices)
    if paired:
        lone = emit.op("Equal", count(choices, size), np.int64(1))
        choices = emit.op("Concat", choices, emit.op("Compress", np.arange(experts), lone), axis=0)
        size = emit.op("Shape", choices)
    _, order = emit.op_with_outputs(2, "TopK", choices, size, largest=0)
    _, inverse = emit.op_with_outputs(2, "TopK", order, real, largest=0)
    return emit.op("Mod", order, real) if paired else order, inverse, count(choices, size)
