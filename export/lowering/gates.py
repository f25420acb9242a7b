"""A gate between two integer products. The first one's scales take in the second one's balance.

    (gate ∘ x Wᵀ) ∘ balance  ->  gate ∘ x (balance ∘ W)ᵀ

ONNX Runtime multiplies them once, as it loads. The stored scales stay as they are.
"""

import torch
from torch import fx

from lora_graph.export.lowering.emitter import Emitter, lowering
from lora_graph.export.lowering.integers import balance_after, balanced, unbalanced
from lora_graph.graph.program import dtype_of, shape_of

aten = torch.ops.aten


def take_balance(piece: fx.Node, emit: Emitter) -> str | None:
    """The balance that a piece of a product will meet, if only a gate reads it."""
    match list(piece.users):
        case [gated] if gated.target is aten.mul.Tensor and gated.args[0] is not piece:
            if (shape_of(gated), dtype_of(gated)) == (shape_of(piece), dtype_of(piece)):
                return emit.once(("gated", gated), lambda: balance_after([gated], emit))
    return None


@lowering(aten.mul)
def gate(node: fx.Node, emit: Emitter) -> str | None:
    factor, piece = node.args
    balance = emit.once(("gated", node), lambda: None)
    if not (balance and isinstance(factor, fx.Node) and dtype_of(factor) == dtype_of(node)):
        return None
    return unbalanced(emit, emit.op("Mul", factor, balanced(emit, emit[piece], balance)), balance)
