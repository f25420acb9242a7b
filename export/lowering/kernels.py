"""Our own ops, and the few ATen ops with a better kernel than torch's translation gives them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from torch import fx

from lora_graph.export.lowering import recurrences, sparse  # noqa: F401  (they register)
from lora_graph.export.lowering.emitter import MICROSOFT, Emitter, ints, lowering, onnx_dtype
from lora_graph.graph import ops
from lora_graph.graph.program import args, dtype_of, shape_of

aten = torch.ops.aten


@lowering(operator.getitem)
def getitem(node: fx.Node, emit: Emitter) -> str:
    return emit[node.args[0]][node.args[1]]


@lowering(aten.reshape.default)
def reshape(node: fx.Node, emit: Emitter) -> str | None:
    """To a constant shape where that can be, so that no size is computed or crosses a stage."""
    x = args(node)[0]
    before, after = shape_of(x), shape_of(node)
    kept = [dim < len(before) and size == before[dim] for dim, size in enumerate(after)]
    sizes = [
        size if isinstance(size, int) else 0 if same else -1
        for size, same in zip(after, kept, strict=True)
    ]
    if sizes.count(-1) > 1 or 0 in after or dtype_of(node).is_complex:
        return None
    return emit.op("Reshape", x, ints(*sizes))


@lowering(aten.slice.Tensor)
def slice_(node: fx.Node, emit: Emitter) -> str | None:
    """One node for fixed bounds, where torch's translation takes thirteen."""
    x, dim, start, stop, step = args(node)
    if not all(isinstance(bound, int) for bound in (start, stop, step)):
        return None
    return emit.op("Slice", x, ints(start), ints(stop), ints(dim % len(shape_of(x))), ints(step))


@lowering(aten.silu.default)
def silu(node: fx.Node, emit: Emitter) -> str | None:
    if dtype_of(node) != torch.float32:
        return None
    return emit.op("QuickGelu", node.args[0], domain=MICROSOFT, alpha=1.0)


@lowering(aten.softplus.default)
def softplus(node: fx.Node, emit: Emitter) -> str | None:
    """From 20 on, the kernel gives x in fp32, as torch's threshold does."""
    x, beta, threshold = args(node)
    if dtype_of(node) != torch.float32 or beta != 1 or threshold < 20:
        return None
    return emit.op("Softplus", x)


@lowering(aten.masked_fill.Scalar)
def masked_fill(node: fx.Node, emit: Emitter) -> str | None:
    """torch's translation would cast the number at every step."""
    x, mask, value = args(node)
    if dtype_of(node) != torch.float32 or isinstance(value, fx.Node):
        return None
    return emit.op("Where", mask, np.float32(value), x)


@lowering(aten.signbit.default, torch.ops.prims.signbit.default)
def signbit(node: fx.Node, emit: Emitter) -> str | None:
    """Only its reciprocal tells -0 from 0."""
    if dtype_of(x := args(node)[0]) != torch.float32:
        return None
    return emit.op("Less", emit.op("Add", x, emit.op("Reciprocal", x)), np.float32(0))


@lowering(ops.rotary)
def rotary(node: fx.Node, emit: Emitter) -> str:
    x, cos, sin = args(node)
    return emit.op(
        "RotaryEmbedding", x, cos, sin, num_heads=shape_of(x)[2] // (2 * shape_of(cos)[2])
    )


@lowering(ops.attention)
def attention(node: fx.Node, emit: Emitter) -> str | None:
    q, k, v, mask, sinks, size, scale, softcap, causal, window = args(node)
    # The kernel has no sinks or window, and caps scores after it adds the mask, not before.
    if sinks or window or softcap:
        return None
    if mask and shape_of(mask)[-2:] != (shape_of(q)[1], shape_of(k)[1]):
        return None
    heads = {"q_num_heads": shape_of(q)[2] // size, "kv_num_heads": shape_of(k)[2] // size}
    # ONNX's shape inference takes a width that it could not work out for 0, so spell it out.
    v = emit.op("Reshape", v, ints(0, 0, shape_of(v)[2]))
    operands = (q, k, v, mask) if mask else (q, k, v)
    return emit.op("Attention", *operands, is_causal=int(causal), scale=float(scale), **heads)


@lowering(ops.cached_attention)
def cached_attention(node: fx.Node, emit: Emitter) -> list[str]:
    return grouped_attention(node, emit, emit.__getitem__, counted=True)


def grouped_attention(
    node: fx.Node, emit: Emitter, operand: Callable[[fx.Node], str], counted: bool
) -> list[str]:
    """If `counted`, the kernel is told how many new tokens each row has."""
    *tensors, new_lengths, last_positions, longest, cos, sin, sinks = args(node)[:11]
    scale, softcap, window, bias = args(node)[11:]
    _, kv_heads, _, size = shape_of(tensors[3])
    counts = [*[None] * 4, new_lengths] if counted else []
    operands = *tensors, last_positions, longest, cos, sin, None, bias, sinks, *counts
    return emit.op_with_outputs(
        3,
        "GroupQueryAttention",
        *(x and operand(x) for x in operands),
        domain=MICROSOFT,
        num_heads=node.meta["val"][0].shape[2] // size,
        kv_num_heads=kv_heads,
        do_rotary=int(cos is not None),
        scale=float(scale),
        softcap=float(softcap),
        local_window_size=window or -1,
    )


@lowering(ops.key_positions)
def key_positions(node: fx.Node, emit: Emitter) -> str:
    count = emit.op("Cast", node.args[0], to=onnx.TensorProto.INT64)
    return emit.op("Range", np.int64(0), count, np.int64(1))


@lowering(ops.by_position)
def by_position(node: fx.Node, emit: Emitter) -> str:
    x, positions, _ = args(node)

    def blank() -> tuple[str, str]:
        zeros = emit.op("ConstantOfShape", table_shape(node, emit))
        return zeros, emit.op("Unsqueeze", positions, ints(2))

    # Rows that land on one position are equal, so their order does not matter.
    return emit.op("ScatterND", *emit.once(("table", shape_of(x)[2]), blank), x)


def table_shape(node: fx.Node, emit: Emitter) -> str:
    x, positions, longest = args(node)
    seq = emit.op("Shape", positions, start=1)
    rows = emit.op("Add", emit.op("Cast", longest, to=onnx.TensorProto.INT64), seq)
    return emit.op("Concat", rows, ints(shape_of(x)[2]), axis=0)


@lowering(ops.gated_scan)
def gated_scan(node: fx.Node, emit: Emitter) -> str:
    a, b, state = args(node)
    dtype = onnx_dtype(dtype_of(node))
    if state is None:
        zero = helper.make_tensor("zero", dtype, [1], [0])
        shape = emit.op("Gather", emit.op("Shape", b), ints(0, 2))
        state = emit.op("ConstantOfShape", shape, value=zero)
    body = scan_step(emit.fresh_name("step"), dtype)
    axes: dict[str, Any] = {"scan_input_axes": [1, 1], "scan_output_axes": [1]}
    return emit.op_with_outputs(2, "Scan", state, a, b, body=body, num_scan_inputs=2, **axes)[1]


def scan_step(name: str, dtype: int) -> onnx.GraphProto:
    past, a, b, kept, state, copy = (
        f"{name}/{x}" for x in ("past", "a", "b", "kept", "state", "copy")
    )

    def values(*names: str) -> list[Any]:
        return [helper.make_tensor_value_info(name, dtype, [None, None]) for name in names]

    nodes = [
        helper.make_node("Mul", [a, past], [kept]),
        helper.make_node("Add", [kept, b], [state]),
        helper.make_node("Identity", [state], [copy]),
    ]
    return helper.make_graph(nodes, name, values(past, a, b), values(state, copy))


@lowering(ops.take_tokens)
def take_tokens(node: fx.Node, emit: Emitter) -> str:
    x, places = args(node)
    indices = emit.once(("places", emit[places]), lambda: emit.op("Unsqueeze", places, ints(2)))
    return emit.op("GatherND", x, indices, batch_dims=1)


@lowering(ops.all_reduce)
def all_reduce(node: fx.Node, emit: Emitter) -> str:
    return emit.op("AllReduce", node.args[0], domain=MICROSOFT)


@lowering(ops.all_gather)
def all_gather(node: fx.Node, emit: Emitter) -> str:
    x, dim, ranks = args(node)
    return emit.op("AllGather", x, domain=MICROSOFT, axis=dim, group_size=ranks)
