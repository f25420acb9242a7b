"""The ops of recurrent layers.

ONNX Runtime also has GatedDeltaNet and VarlenCausalConvWithState, which take each row's length.
On the CPU they take about ten times as long over a prompt as the kernels chosen here, so
`add_state` blanks the padding instead. benchmarks/recurrences.py times them all.
"""

from typing import Any

from torch import fx

from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints, lowering
from lora_graph.graph import recurrent
from lora_graph.graph.program import args, shape_of


@lowering(recurrent.causal_conv)
def causal_conv(node: fx.Node, emit: Emitter) -> str:
    """As an image one pixel high, which has vectorised kernels that also absorb the transposes."""
    x, weight, bias, dilation, padded = args(node)
    image = emit.op("Transpose", emit.op("Unsqueeze", x, ints(1)), perm=[0, 3, 1, 2])
    result = emit.op(
        "Conv",
        *((image, weight, bias) if bias else (image, weight)),
        group=shape_of(x)[2] // shape_of(weight)[1],
        dilations=[1, dilation],
        pads=[0, recurrent.reach(shape_of(weight), dilation) * padded, 0, 0],
    )
    return emit.op("Squeeze", emit.op("Transpose", result, perm=[0, 2, 3, 1]), ints(1))


@lowering(recurrent.linear_attention)
def linear_attention(node: fx.Node, emit: Emitter) -> str:
    *tensors, key_size, value_size, scale = args(node)
    heads = shape_of(node)[2] // value_size
    return _kernel(emit, tensors, None, heads, key_size, scale)[0]


@lowering(recurrent.carried_linear_attention)
def carried_linear_attention(node: fx.Node, emit: Emitter) -> list[str]:
    *tensors, state, scale = args(node)
    _, heads, key_size, _ = shape_of(state)
    return _kernel(emit, tensors, state, heads, key_size, scale)


def _kernel(
    emit: Emitter, tensors: list[Any], state: Any, heads: int, key_size: int, scale: float
) -> list[str]:
    q, k, v, decay, beta = tensors
    return emit.op_with_outputs(
        2,
        "LinearAttention",
        *(q, k, v, state, decay, beta),
        domain=MICROSOFT,
        q_num_heads=shape_of(q)[2] // key_size,
        kv_num_heads=heads,
        scale=float(scale),
        update_rule="gated_delta" if beta else "gated",
    )
