"""Let attention run a filler after each row's one token, while every other op runs without it.

    attention(x)  ->  attention(x[:, [0, 0]])[:, [0]]

Attention has another kernel for one token of a row than for several, which rounds otherwise.
Products by a stored matrix see only how many tokens a step has in all, so a filler would waste
their time. A step asks for one by giving a new length of 2 to a row of one id.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from lora_graph.runtime.onnx_schema import FLOAT_ATTRIBUTE, INT64, INT_ATTRIBUTE, Graph

_WIDENED, _NARROWED = "/filler/widened", "/filler/narrowed"
_FLOAT_PRODUCTS = {"MatMul", "FusedMatMul", "Gemm", "Einsum", "Conv"}


class Sensitivity(IntEnum):
    """Where a lone token takes other kernels outside attention too, and needs a filler there."""

    NONE = 0
    STEP = 1  # when it is the only token of its step
    ROW = 2  # when it is the only token of its row


def filler_feeds(width: int, longest: int) -> dict[str, np.ndarray]:
    """For a step of `width` ids a row, which attention sees as `longest` tokens."""
    return {
        _WIDENED: np.arange(longest).clip(max=width - 1),
        _NARROWED: np.arange(width),
    }


def add_fillers(graph: Any) -> None:
    _negate_slots(graph)
    if not any(node.op_type == "GroupQueryAttention" for node in graph.node):
        return
    for name in (_WIDENED, _NARROWED):
        tensor = graph.input.add(name=name).type.tensor_type
        tensor.elem_type = INT64
        tensor.shape.dim.add()
    old = Graph(node=graph.node)
    del graph.node[:]
    for node in old.node:
        if node.op_type != "GroupQueryAttention":
            graph.node.append(node)
            continue
        result = node.output[0]
        for at, x in enumerate(node.input[:3]):
            node.input[at] = x and _take(graph, x, _WIDENED, f"{result}/widened_{at}")
        node.output[0] = f"{result}/wide"
        graph.node.append(node)
        _take(graph, node.output[0], _NARROWED, result)


def sensitivity(graph: Any) -> Sensitivity:
    """Of the graph's products. Those in int8, or by one float matrix, have one kernel for all."""
    matrices = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
    if any(x.op_type in _FLOAT_PRODUCTS and x.input[-1] not in matrices for x in graph.node):
        return Sensitivity.ROW
    has_int4 = any(node.op_type == "MatMulNBits" for node in graph.node)
    return Sensitivity.STEP if has_int4 else Sensitivity.NONE


def _negate_slots(graph: Any) -> None:
    """A kept adapter's two factors are not packed, so a lone token has its own kernel for them.

    That kernel cannot scale its result, so scaling both products by -1 keeps them out of it.
    """
    slots = {value.name for value in graph.input} & {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if not slots.isdisjoint(node.input):  # Both, or the adapter would change its sign.
            node.op_type, node.domain = "FusedMatMul", "com.microsoft"  # MatMul has no scale.
            node.attribute.add(name="alpha", f=-1, type=FLOAT_ATTRIBUTE)


def _take(graph: Any, x: str, places: str, result: str) -> str:
    node = graph.node.add(op_type="Gather", input=[x, places], output=[result])
    node.attribute.add(name="axis", i=1, type=INT_ATTRIBUTE)
    return result
