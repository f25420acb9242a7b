"""Products in integers. An input is balanced, rotated and rounded, and then multiplied."""

from collections.abc import Sequence

import numpy as np
from onnx import numpy_helper

from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints
from lora_graph.weights.grouped import GroupedInt8
from lora_graph.weights.quantised import Int4, Integers
from lora_graph.weights.rotation import hadamard

_ZERO = np.uint8(128)  # x86 has fast kernels only for unsigned inputs


def balanced(emit: Emitter, x: str, balance: str) -> str:
    return emit.once(("balanced", x, balance), lambda: emit.op("Mul", x, balance))


def unbalanced(emit: Emitter, x: str, balance: str) -> str:
    """x / balance, which is never computed if only `balanced` asks for it."""
    plain = emit.op("Div", x, balance)
    emit.once(("balanced", plain, balance), lambda: x)
    return plain


def rotate(emit: Emitter, x: str, ndim: int, recipe: Integers) -> str:
    """Of a value that is `recipe.rotated_width` wide."""
    same, width, size = [0] * (ndim - 1), recipe.rotated_width, recipe.rotation
    if size == 1:
        return x
    runs = emit.op("Reshape", x, ints(*same, width // size, size))
    rotated = emit.op("MatMul", runs, hadamard(size).numpy())
    return emit.op("Reshape", rotated, ints(*same, width))


def pad_and_rotate(emit: Emitter, x: str, ndim: int, recipe: Integers) -> str:
    if padding := recipe.rotated_width - recipe.shape[-1]:
        x = emit.op("Pad", x, ints(0, padding), None, ints(-1))
    return rotate(emit, x, ndim, recipe)


def operands(emit: Emitter, x: str, leading: Sequence[object], recipe: Integers) -> list[str]:
    """What `multiply` takes of a balanced input, each with a row for each token.

    `leading` stands for the sizes of all axes but the last: equal ones must mean equal sizes.
    """
    x = pad_and_rotate(emit, x, len(leading) + 1, recipe)
    if isinstance(recipe, Int4 | GroupedInt8):
        return [x]
    # Each token has its own step, so its result does not depend on the rest of the batch.
    largest = emit.op("ReduceMax", emit.op("Abs", x), ints(-1))
    step = emit.op("Mul", largest, np.float32(1 / 127))
    zero = numpy_helper.from_array(np.array([_ZERO]))
    zeros = emit.once(
        ("zero points", *leading),
        lambda: emit.op("ConstantOfShape", emit.op("Shape", step), value=zero),
    )
    block = recipe.rotated_width if leading else 0
    return [emit.op("QuantizeLinear", x, step, zeros, axis=len(leading), block_size=block), step]


def multiply(emit: Emitter, x: Sequence[str], recipe: Integers, codes: str, scales: str) -> str:
    """x Wᵀ. ONNX Runtime transposes and packs a weight once, as it loads."""
    if isinstance(recipe, Int4 | GroupedInt8):
        # Level 4 rounds each group of inputs to 8 bits, and multiplies in integers.
        sizes = {"K": recipe.rotated_width, "N": recipe.shape[-2], "block_size": recipe.group}
        sizes |= {"bits": recipe.bits, "accuracy_level": 4}
        return emit.op("MatMulNBits", *x, codes, scales, domain=MICROSOFT, **sizes)
    (inputs, step), matrix = x, emit.op("Transpose", codes)
    return emit.op("MatMulIntegerToFloat", inputs, matrix, step, scales, _ZERO, domain=MICROSOFT)
