"""A gate between two integer products. The first one's scales take in the second one's balance.

    (gate ∘ x Wᵀ) ∘ balance  ->  gate ∘ x (balance ∘ W)ᵀ

ONNX Runtime multiplies them once, as it loads. The stored scales stay as they are.
"""

import torch
from torch import fx

from lora_graph.export.lowering.emitter import Emitter, lowering
from lora_graph.export.lowering.integers import balance_after, balanced, unbalanced
from lora_graph.graph.program import dtype_of, shape_of, unpack

aten = torch.ops.aten


def take_balance(piece: fx.Node, emit: Emitter) -> str | None:
    """The balance that a piece of a product will meet, if only a gate reads it."""
    match [(user, *unpack(user)) for user in piece.users]:
        case [(gated, aten.mul.Tensor, fx.Node() as factor, _)] if factor is not piece:
            if shape_of(gated) == shape_of(piece) and dtype_of(factor) == dtype_of(piece):
                return emit.once(("gated", gated), lambda: balance_after([gated], emit))
    return None


@lowering(aten.mul)
def gate(node: fx.Node, emit: Emitter) -> str | None:
    if not (balance := emit.once(("gated", node), lambda: None)):
        return None
    factor, piece = node.args
    return unbalanced(emit, emit.op("Mul", factor, balanced(emit, emit[piece], balance)), balance)
