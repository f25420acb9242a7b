"""The graphs that lora_graph/manifest/device.py describes."""

import numpy as np
import onnx
from onnx import helper, parser

from lora_graph.manifest import Manifest
from lora_graph.manifest.device import BEST_FILE, cut_file, stack_file

_HEADER = '<ir_version: 11, opset_import: ["": 23], producer_name: "lora-graph">'

# Columns are counted in floats, since WebGPU has few kernels for int64. Its ArgMax also gives a
# whole row to one thread, where a reduction shares it out.
_BEST = """
best (float[rows, places, width] logits, int64[1] count) => (float[rows, places, 3] best)
<int64[1] first = {0}, int64[1] last = {-1}, float zero = {0}, float one = {1}> {
    own = Slice(logits, first, count, last)
    score = ReduceMax(own, last)
    total = ReduceSum(own, last)
    limit = Squeeze(count)
    beyond = Cast<to: int = 1>(limit)
    columns = Range(zero, beyond, one)
    largest = Equal(own, score)
    tied = Where(largest, columns, beyond)
    column = ReduceMin(tied, last)
    best = Concat<axis: int = -1>(column, score, total)
}"""
_CUT = """
cut (TYPE[] x, int64[axes] starts, int64[axes] stops, int64[sides] pads) => (TYPE[] y) {
    box = Slice(x, starts, stops)
    y = Pad(box, pads)
}"""
_STACK = """
stack (TYPE[] first, TYPE[] second) => (TYPE[] both) {
    both = Concat<axis: int = 0>(first, second)
}"""


def device_graphs(manifest: Manifest) -> dict[str, onnx.ModelProto]:
    """By their files' names."""
    texts = {BEST_FILE: _BEST}
    for dtype in manifest.state_dtypes:
        name = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        texts[cut_file(dtype)] = _CUT.replace("TYPE", name.lower())
        texts[stack_file(dtype)] = _STACK.replace("TYPE", name.lower())
    return {file: parser.parse_model(_HEADER + text) for file, text in texts.items()}
