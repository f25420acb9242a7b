"""Into and out of fp16. A value that goes from one fp16 kernel to the next is never widened."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from lora_graph.export.lowering.emitter import Emitter, ints

_LENGTH = np.float32(16)  # far from both ends of fp16's range, as are its products by weights


def narrowed(emit: Emitter, x: str) -> str:
    return emit.once(("half", x), lambda: emit.op("Cast", x, to=TensorProto.FLOAT16))


def widened(emit: Emitter, half: str) -> str:
    x = emit.op("Cast", half, to=TensorProto.FLOAT)
    emit.once(("half", x), lambda: half)
    return x


def in_halves(emit: Emitter, x: str, linear: Callable[[str], str], bounded: bool) -> str:
    """linear(x), which computes in fp16.

    An `x` that is not `bounded` is scaled to one length for each token, and its result back:
    f(x) = s f(x / s). So no input, however large or small, leaves fp16's range.
    """
    if bounded:
        return widened(emit, linear(narrowed(emit, x)))
    length = emit.op("ReduceL2", x, ints(-1))
    scale = emit.op("Max", emit.op("Div", length, _LENGTH), np.float32(1e-30))
    return emit.op("Mul", in_halves(emit, emit.op("Div", x, scale), linear, True), scale)
