"""Times ONNX Runtime's ways to run a recurrent layer, on one thread: python recurrences.py

The first in each row is the one that lora-graph lowers to.
"""

import time

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from lora_graph.export.lowering.emitter import MICROSOFT, OPSETS
from lora_graph.export.lowering.kernels import scan_step

HEADS, SIZE, CHANNELS, TAPS = 16, 128, 6144, 4  # as in Qwen3.5-0.8B
SCANNED = 1024


def values(*shape):
    return np.random.default_rng(0).random(shape, np.float32) / 10


def milliseconds(nodes, feeds, weights=()):
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = list(map(helper.make_empty_tensor_value_info, nodes[-1].output))
    graph = helper.make_graph(nodes, "timed", typed, results, weights)
    opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    session, times = onnxruntime.InferenceSession(model.SerializeToString(), options), []
    for _ in range(8):
        start = time.thread_time()
        session.run(None, feeds)
        times.append(time.thread_time() - start)
    return 1e3 * min(times)


def kernel(op, *inputs, domain=MICROSOFT, **attributes):
    names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    node = helper.make_node(op, names, ["result", "state"], domain=domain, **attributes)
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    return f"{op} {milliseconds([node], feeds):.3f}"


def delta_rule(tokens, starts):
    state, gate = values(1, HEADS, SIZE, SIZE), values(tokens, HEADS)
    heads = {"q_num_heads": HEADS, "kv_num_heads": HEADS}
    packed = [values(1, tokens, HEADS * SIZE)] * 3
    yield kernel("LinearAttention", *packed, state, -gate[None], gate[None], **heads)
    yield kernel("GatedDeltaNet", *[values(tokens, HEADS, SIZE)] * 3, starts, -gate, gate, state)


def convolution(tokens, starts):
    weight, state = values(CHANNELS, 1, TAPS), values(1, CHANNELS, TAPS - 1)
    nodes = [
        helper.make_node("Transpose", ["x"], ["image"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["image", "weight"], ["mixed"], group=CHANNELS),
        helper.make_node("Transpose", ["mixed"], ["result"], perm=[0, 2, 3, 1]),
    ]
    feeds = {"x": values(1, 1, tokens + TAPS - 1, CHANNELS)}
    stored = numpy_helper.from_array(weight[:, None], "weight")
    yield f"Conv {milliseconds(nodes, feeds, [stored]):.3f}"
    yield kernel("CausalConvWithState", values(1, CHANNELS, tokens), weight, None, state)
    yield kernel("VarlenCausalConvWithState", values(tokens, CHANNELS), weight, starts, None, state)


def gated_scan(tokens, starts):
    x, one = values(1, tokens, SCANNED), values(1, tokens, 1)
    loop = {"body": scan_step("step", 1), "scan_input_axes": [1, 1], "scan_output_axes": [1]}
    yield kernel("Scan", x[:, 0], x, x, domain="", num_scan_inputs=2, **loop)
    gated = {"update_rule": "gated", "q_num_heads": 1, "kv_num_heads": SCANNED}
    yield kernel("LinearAttention", one, one, x, values(1, SCANNED, 1, 1), -x, **gated)


if __name__ == "__main__":
    for layer in (delta_rule, convolution, gated_scan):
        for tokens in (1, 256):
            ways = layer(tokens, np.array([0, tokens], np.int32))
            print(f"{layer.__name__}, {tokens} tokens, ms: {', '.join(ways)}")
