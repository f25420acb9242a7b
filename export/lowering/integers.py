"""Products in integers. An input is balanced, rotated and rounded, and then multiplied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from onnx import numpy_helper
from torch import fx

from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints
from lora_graph.graph.program import args, recipe_of, shape_of
from lora_graph.weights.grouped import InGroups
from lora_graph.weights.quantised import Integers
from lora_graph.weights.rotation import hadamard

_ZERO = np.uint8(128)  # x86 has fast kernels only for unsigned inputs
_ONE = np.float32(1)


@dataclass(frozen=True)
class Operand:
    """What a product takes. If it has `steps`, it is a matrix of codes with a step for each row."""

    values: str
    steps: str | None = None


def balanced(emit: Emitter, x: str, balance: str) -> str:
    return emit.once(("balanced", x, balance), lambda: emit.op("Mul", x, balance))


def unbalanced(emit: Emitter, x: str, balance: str) -> str:
    """x / balance, which is never computed if only `balanced` asks for it."""
    plain = emit.op("Div", x, balance)
    emit.once(("balanced", plain, balance), lambda: x)
    return plain


def balance_after(results: Iterable[fx.Node], emit: Emitter) -> str | None:
    """That of the first integer product to read one of `results`."""
    for user in sorted(user for result in results for user in result.users):
        if user.target is torch.ops.aten.linear.default:
            weight = args(user)[1]
            if isinstance(recipe_of(weight), Integers) and len(shape_of(weight)) == 2:
                return emit.weight(weight)[-1]
    return None


def rotate(emit: Emitter, x: str, leading: Sequence[int], recipe: Integers) -> str:
    """Of a value that is `recipe.rotated_width` wide. `leading` is as Reshape takes it."""
    width, size = recipe.rotated_width, recipe.rotation
    if size == 1:
        return x
    runs = emit.op("Reshape", x, ints(*leading, width // size, size))
    rotated = emit.op("MatMul", runs, hadamard(size).numpy())
    return emit.op("Reshape", rotated, ints(*leading, width))


def pad_and_rotate(emit: Emitter, x: str, leading: Sequence[int], recipe: Integers) -> str:
    if padding := recipe.rotated_width - recipe.shape[-1]:
        x = emit.op("Pad", x, ints(0, padding), None, ints(-1))
    return rotate(emit, x, leading, recipe)


def operand(emit: Emitter, x: str, leading: Sequence[object], recipe: Integers) -> Operand:
    """Of a balanced input.

    `leading` stands for the sizes of all axes but the last: equal ones must mean equal sizes.
    """
    if isinstance(recipe, InGroups):
        return Operand(pad_and_rotate(emit, x, [0] * len(leading), recipe))
    rows = pad_and_rotate(emit, x, [-1], recipe)
    # Each token has its own step, so its result does not depend on the rest of the batch.
    largest = emit.op("ReduceMax", emit.op("Abs", rows), ints(-1))
    steps = emit.op("Mul", largest, np.float32(1 / 127))
    zeros = emit.once(("zeros", *leading), lambda: _filled(emit, emit.op("Shape", steps), _ZERO))
    codes = emit.op("QuantizeLinear", rows, steps, zeros, axis=1, block_size=recipe.rotated_width)
    return Operand(codes, steps)


def multiply(emit: Emitter, x: str, recipe: Integers, codes: str, scales: str) -> str:
    """An operand's values times Wᵀ. ONNX Runtime packs a weight once, as it loads."""
    if isinstance(recipe, InGroups):
        # Level 4 rounds each group of inputs to 8 bits, and multiplies in integers.
        sizes = {"K": recipe.rotated_width, "N": recipe.shape[-2], "block_size": recipe.group}
        sizes |= {"bits": recipe.bits, "accuracy_level": 4}
        return emit.op("MatMulNBits", x, codes, scales, domain=MICROSOFT, **sizes)
    # Of the 8-bit kernels only this takes W as it is stored. A transposed copy is slow to load.
    count = ints(emit.externals[codes].layout.shape[0])
    zeros = emit.once(("zero points", *count), lambda: _filled(emit, count, np.int8(0)))
    return emit.op("QGemm", x, _ONE, _ZERO, codes, scales, zeros, domain=MICROSOFT, transB=1)


def _filled(emit: Emitter, shape: str | np.ndarray, value: np.generic) -> str:
    return emit.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.array([value])))
