"""RMS norms. Before an integer product, the gain takes in that product's balance.

    (norm(x) ∘ gain) ∘ balance  ->  norm(x) ∘ (gain ∘ balance)

ONNX Runtime multiplies the two vectors once, as it loads. The stored weights stay as they are, and
any other reader of the norm, such as a kept adapter's slot, divides the balance out again.
"""

import numpy as np
import torch
from torch import fx

from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, lowering
from lora_graph.export.lowering.integers import balance_after, unbalanced
from lora_graph.graph import ops
from lora_graph.graph.program import args, dtype_of

aten = torch.ops.aten


@lowering(aten.rms_norm.default)
def rms_norm(node: fx.Node, emit: Emitter) -> str | None:
    x, shape, gain, eps = args(node)
    if dtype_of(node) != torch.float32 or not all(isinstance(size, int) for size in shape):
        return None
    gain, balance = gain or np.ones(shape, np.float32), balance_after([node], emit)
    gain = emit.op("Mul", gain, balance) if balance else gain
    normed = emit.op("RMSNormalization", x, gain, axis=-len(shape), epsilon=float(eps))
    return unbalanced(emit, normed, balance) if balance else normed


@lowering(ops.add_rms_norm)
def add_rms_norm(node: fx.Node, emit: Emitter) -> list[str]:
    x, skip, gain, eps = args(node)
    balance = balance_after((item for item in node.users if item.args[1] == 0), emit)
    gain = emit.op("Mul", gain, balance) if balance else gain
    kernel = "SkipSimplifiedLayerNormalization"
    normed, _, _, total = emit.op_with_outputs(
        4, kernel, x, skip, gain, domain=MICROSOFT, epsilon=float(eps)
    )
    emit.nodes[-1].output[1:3] = ["", ""]  # statistics that only training wants
    return [unbalanced(emit, normed, balance) if balance else normed, total]
