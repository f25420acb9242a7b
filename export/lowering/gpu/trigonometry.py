"""Sine and cosine as polynomials, so that a rope's angles stay on the device.

WebGPU's kernels for them stop at opset 21. With x = kπ + r, sin x = (-1)ᵏ sin r, and likewise cos.
"""

import math

import numpy as np
import torch
from torch import fx

from lora_graph.export.lowering.emitter import Emitter, gpu_lowering
from lora_graph.graph.program import args, dtype_of

aten = torch.ops.aten

_DEGREE = 12  # For |r| ≤ π/2, the next term is under fp32's rounding.


def _pieces_of_pi() -> list[float]:
    """Each but the last has so few bits that its product by any k under 2¹⁸ is exact."""
    cuts = [0, *(math.floor(math.pi * 2**bits) / 2**bits for bits in (4, 10, 16)), math.pi]
    return [piece for piece in np.diff(cuts) if piece]


@gpu_lowering(aten.sin.default, aten.cos.default)
def wave(node: fx.Node, emit: Emitter) -> str | None:
    (x,), odd = args(node), node.target is aten.sin.default
    if dtype_of(x) != torch.float32:
        return None
    sign, r, square = emit.once(("reduced", emit[x]), lambda: _reduced(emit, emit[x]))
    powers = range(odd, _DEGREE + 1, 2)
    *factors, last = (np.float32((-1) ** (n // 2) / math.factorial(n)) for n in powers)
    total = emit.constant(last)
    for factor in reversed(factors):
        total = emit.op("Add", emit.op("Mul", total, square), factor)
    return emit.op("Mul", emit.op("Mul", total, r) if odd else total, sign)


def _reduced(emit: Emitter, x: str) -> tuple[str, str, str]:
    """(-1)ᵏ, r and r²."""
    op, number = emit.op, np.float32
    turns = op("Floor", op("Add", op("Mul", x, number(1 / math.pi)), number(0.5)))
    for piece in _pieces_of_pi():
        x = op("Sub", x, op("Mul", turns, number(piece)))
    return alternating(emit, turns), x, op("Mul", x, x)


def alternating(emit: Emitter, count: str) -> str:
    """(-1)ᶜᵒᵘⁿᵗ, of whole numbers in fp32."""
    half = emit.op("Mul", count, np.float32(0.5))
    even = emit.op("Equal", emit.op("Floor", half), half)
    return emit.op("Where", even, np.float32(1), np.float32(-1))
