"""round(x) Wᵀ  ->  x Wᵀ, for each kernel that rounds its inputs.

A new kernel of that kind needs a rule here. Until it has one, its bundles fail verification.
"""

from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

from lora_graph.verify.twin.edit import Edit, integer, module_of
from lora_graph.weights.quantised import ROUGH

TRIED = "/tried"  # an optional input: on how many rows the kernels are tried

_MICROSOFT = "com.microsoft"
_FIRST = np.array([0], np.int64)
_TRIED_ROWS = np.full((1, 1, 1), 8, np.int64)  # of each step
_FINER = 254  # What rounding leaves is half a step at most, and the codes reach 127.
_DIGITS = 3  # of 8 bits each, which come to fp32's own


def _in_bytes(edit: Edit, node: onnx.NodeProto) -> str:
    """The very kernel multiplies x's codes, and then the codes of what they left over."""
    codes, _, zero, matrix, scales, _ = node.input
    digits = _digits(edit, codes)
    if matrix in edit.unrounded:
        x = _unrounded(edit, digits, zero)
        product = edit.op("FusedMatMul", x, matrix, domain=_MICROSOFT, transB=1)
        return edit.op("Mul", product, scales)
    sums = edit.like(node, edit.op("Flatten", digits, axis=2))[0]
    shape = edit.op("Concat", np.array([_DIGITS, -1]), edit.op("Shape", scales), axis=0)
    return _number(edit, edit.op("Reshape", sums, shape))


def _in_bytes_of_format_1(edit: Edit, node: onnx.NodeProto) -> str:
    """A refit keeps a stored bundle's graphs, whose kernel applies the inputs' steps itself."""
    codes, matrix, step, scales, zero, *_ = node.input
    digits, source = _digits(edit, codes), edit.makers.get(matrix)
    if (source.input[0] if source else matrix) not in edit.unrounded:
        return _number(edit, edit.like(node, digits)[0])
    x = edit.op("Mul", _unrounded(edit, digits, zero), step)
    return edit.op("Mul", edit.op("MatMul", x, matrix), scales)


def _unrounded(edit: Edit, digits: str, zero: str) -> str:
    signed = edit.op("Sub", *(edit.op("Cast", x, to=TensorProto.FLOAT) for x in (digits, zero)))
    return _number(edit, signed)


def _digits(edit: Edit, codes: str) -> str:
    """`codes` and their further digits, on a new first axis."""
    node = edit.makers[codes]

    def stack() -> list[str]:
        if node.op_type == "Split":  # Experts share out rows that were rounded together.
            return edit.like(node, _digits(edit, node.input[0]), axis=integer(node, "axis") + 1)
        (rest, *grid), digits = node.input, [codes]
        layout = {x.name: x.i for x in node.attribute if x.name in ("axis", "block_size")}
        while len(digits) < _DIGITS:
            rounded = edit.op("DequantizeLinear", digits[-1], *grid, **layout)
            rest = edit.op("Mul", edit.op("Sub", rest, rounded), np.float32(_FINER))
            digits += edit.like(node, rest)
        return [edit.op("Concat", *(edit.op("Unsqueeze", x, _FIRST) for x in digits), axis=0)]

    return edit.once(node.output[0], stack)[list(node.output).index(codes)]


def _number(edit: Edit, digits: str) -> str:
    first, *finer = (edit.op("Gather", digits, np.int64(at)) for at in range(_DIGITS))
    terms = (edit.op("Mul", x, np.float32(_FINER**-at)) for at, x in enumerate(finer, 1))
    return edit.op("Sum", first, *terms)


def _in_blocks(edit: Edit, node: onnx.NodeProto) -> str | None:
    """The kernel rounds x out of sight, so another takes its place, and it is tried beside that."""
    x, codes, scales = node.input[:3]
    if codes in edit.unrounded:
        floats = edit.op("Cast", x, to=TensorProto.FLOAT)
        product = edit.op("FusedMatMul", floats, codes, domain=_MICROSOFT, transB=1)
        # The floats have only the stored scales in them.
        if (scaling := edit.makers.get(scales)) and scaling.op_type == "Mul":
            product = edit.op("Mul", product, edit.op("Squeeze", scaling.input[1]))
        product = edit.op("CastLike", product, x)
        return edit.op("Sum", product, *filter(None, node.input[5:]))
    if (level := integer(node, "accuracy_level")) < 2:
        return None
    rounded, exact = (partial(edit.like, node, accuracy_level=x) for x in (level, 1))
    # A head's rough scores only pick the tokens that are judged, so they may stay rounded.
    is_rough = codes.endswith(f"{ROUGH}.codes")
    (result,) = rounded() if is_rough else exact()
    (rival,) = (exact if is_rough else rounded)(_first_rows(edit, x, integer(node, "K")))
    own = _first_rows(edit, result, integer(node, "N"))
    edit.rivals.append((module_of(node), *((own, rival) if is_rough else (rival, own))))
    return result


def _first_rows(edit: Edit, x: str, width: int) -> str:
    rows = edit.op("Reshape", x, np.array([-1, width], np.int64))
    return edit.op("Slice", rows, _FIRST, edit.once("tried rows", lambda: _tried(edit)), _FIRST)


def _tried(edit: Edit) -> str:
    by_place = edit.optional_input(TRIED, _TRIED_ROWS)
    return edit.op("Unsqueeze", edit.op("ReduceMax", by_place, keepdims=0), _FIRST)


RULES = {
    "QGemm": _in_bytes,
    "MatMulIntegerToFloat": _in_bytes_of_format_1,
    "MatMulNBits": _in_blocks,
}
