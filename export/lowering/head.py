"""A head in two steps: score every token in four bits, then the best again from the int8 table."""

import numpy as np
import onnx
from onnx import TensorProto, helper
from torch import fx

from lora_graph.export.lowering import integers
from lora_graph.export.lowering.emitter import Emitter, ints
from lora_graph.graph import meta
from lora_graph.graph.program import args, facts
from lora_graph.weights.quantised import TwoStep

SHORTLIST = 256  # the tokens after these hold too little probability for their error to matter


def two_steps(emit: Emitter, head: fx.Node, recipe: TwoStep) -> str:
    """The logits, less the head's bias."""
    x, weight, bias = args(head)
    codes, scales, *rough_parts, balance = emit.weight(weight)
    balanced = integers.balanced(emit, emit[x], balance)
    rotated = integers.pad_and_rotate(emit, balanced, [0, 0], recipe)
    rough = integers.multiply(emit, rotated, recipe.rough, *rough_parts)
    merit = emit.op("Add", rough, _preference(emit, head, recipe))
    merit = emit.op("Add", merit, bias) if bias else merit
    _, best = emit.op_with_outputs(2, "TopK", merit, ints(SHORTLIST), sorted=0)

    # A place at a time, since its rows in fp32 take several times the memory of its logits.
    places = (
        emit.op("Reshape", rotated, ints(-1, recipe.rotated_width, 1)),
        emit.op("Reshape", best, ints(-1, SHORTLIST)),
    )
    body = _score_rows(emit.fresh_name("rescore"), codes)
    sums = emit.op("Scan", *places, body=body, num_scan_inputs=2)
    sums = emit.op("Reshape", sums, emit.op("Shape", best))
    fine = emit.op("Mul", sums, emit.op("Gather", scales, best))
    return emit.op("ScatterElements", rough, best, fine, axis=2)


def _preference(emit: Emitter, head: fx.Node, recipe: TwoStep) -> str:
    """This rank's columns of the optional input. Its padding is never picked."""
    assert head.graph.owning_module is not None
    known, tokens = facts(head.graph.owning_module), head.meta[meta.TOKENS]
    assert known.layout and known.decoder and known.decoder.preference
    none = np.zeros((1, 1, 1), np.float32)
    shifts = emit.optional_input(known.decoder.preference, none, [None] * 3)
    if len(tokens) == recipe.shape[0] == known.layout.vocab_size:
        return shifts
    shifts = emit.op("Expand", shifts, ints(known.layout.vocab_size))
    shifts = emit.op("Slice", shifts, ints(tokens.start), ints(tokens.stop), ints(2))
    if padding := recipe.shape[0] - len(tokens):
        return emit.op("Pad", shifts, ints(0, padding), np.float32(-np.inf), ints(2))
    return shifts


def _score_rows(name: str, codes: str) -> onnx.GraphProto:
    x, ids, rows, floats, sums = (f"{name}/{n}" for n in ("x", "ids", "rows", "floats", "sums"))
    nodes = [
        helper.make_node("Gather", [codes, ids], [rows]),
        helper.make_node("Cast", [rows], [floats], to=TensorProto.FLOAT),
        helper.make_node("MatMul", [floats, x], [sums]),
    ]
    typed = helper.make_tensor_value_info
    takes = [typed(x, TensorProto.FLOAT, [None, 1]), typed(ids, TensorProto.INT64, [SHORTLIST])]
    return helper.make_graph(nodes, name, takes, [typed(sums, TensorProto.FLOAT, [SHORTLIST, 1])])
