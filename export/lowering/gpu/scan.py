"""gated_scan with no loop, which WebGPU lacks and CUDA drives from the host.

h = a h + b is linear attention with a head of size one for each channel. That kernel's decay is
positive, so with s the running product of a's signs it computes g = s h:  g = |a| g + s b.
"""

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from lora_graph.export.lowering import kernels
from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, gpu_lowering, ints
from lora_graph.export.lowering.gpu.trigonometry import alternating
from lora_graph.graph import ops
from lora_graph.graph.program import args, dtype_of, shape_of


@gpu_lowering(ops.gated_scan)
def gated_scan(node: fx.Node, emit: Emitter) -> str:
    a, b, state = args(node)
    channels, op, number = shape_of(node)[2], emit.op, np.float32
    if dtype_of(node) != torch.float32 or not isinstance(channels, int):
        return kernels.gated_scan(node, emit)
    flips = op("CumSum", op("Cast", op("Less", a, number(0)), to=TensorProto.FLOAT), np.int64(1))
    signs = alternating(emit, flips)
    ones, decay = op("Abs", signs), op("Log", op("Max", op("Abs", a), number(1e-37)))
    scanned, _ = emit.op_with_outputs(
        2,
        "LinearAttention",
        *(ones, ones, op("Mul", signs, b), state and op("Unsqueeze", state, ints(2, 3)), decay),
        domain=MICROSOFT,
        q_num_heads=channels,
        kv_num_heads=channels,
        scale=1.0,
        update_rule="gated",
    )
    return op("Mul", signs, scanned)
