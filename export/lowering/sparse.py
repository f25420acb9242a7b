"""The ops of sparse attention that their torch bodies do not lower."""

import numpy as np
import onnx
from torch import fx

from lora_graph.export.lowering.emitter import Emitter, ints, lowering
from lora_graph.graph import sparse
from lora_graph.graph.program import args, shape_of


@lowering(sparse.key_groups)
def key_groups(node: fx.Node, emit: Emitter) -> str:
    x, size, count = args(node)
    axis = len(shape_of(x)) - 2
    if count:
        tokens = emit.op("Cast", count, to=onnx.TensorProto.INT64)
    else:
        tokens = emit.op("Gather", emit.op("Shape", x), np.int64(axis))
    firsts = emit.op("Unsqueeze", emit.op("Range", np.int64(0), tokens, np.int64(size)), ints(1))
    last = emit.op("Sub", tokens, np.int64(1))
    places = emit.op("Min", emit.op("Add", firsts, ints(*range(size))), last)
    return emit.op("Gather", x, places, axis=axis)


@lowering(sparse.append_tokens)
def append_tokens(node: fx.Node, emit: Emitter) -> str:
    past, x, places = args(node)
    return emit.op("ScatterND", past, places, x)
