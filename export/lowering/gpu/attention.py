"""Attention. WebGPU's cached kernel takes no count of each row's new tokens, and CUDA's no fp32."""

import torch
from torch import fx

from lora_graph.export.lowering import kernels
from lora_graph.export.lowering.emitter import Emitter, gpu_lowering, ints
from lora_graph.export.lowering.gpu.halves import narrowed, widened
from lora_graph.graph import ops
from lora_graph.graph.program import args, calls, dtype_of, facts, shape_of


def prepare_caches(program: fx.GraphModule) -> None:
    """Give one rank's caches their stored type, and tell the manifest what the kernel needs."""
    known = facts(program)
    for node in calls(program, ops.cached_attention):
        assert known.decoder is not None
        _, softcap, _, bias = args(node)[11:]
        known.decoder.chunks_together = False
        known.decoder.capped_attention |= bool(softcap)
        if known.precision != "fp32" and bias is None:  # ALiBi's outgrows fp16's three digits.
            for cache in (*args(node)[3:5], *(item for item in node.users if item.args[1])):
                with known.fake_mode:
                    cache.meta["val"] = cache.meta["val"].half()


@gpu_lowering(ops.cached_attention)
def cached_attention(node: fx.Node, emit: Emitter) -> list[str]:
    halves = dtype_of(args(node)[3]) == torch.float16

    def operand(x: fx.Node) -> str:
        return narrowed(emit, emit[x]) if halves and dtype_of(x) == torch.float32 else emit[x]

    result, *caches = kernels.grouped_attention(node, emit, operand, counted=False)
    return [widened(emit, result) if halves else result, *caches]


@gpu_lowering(ops.attention)
def attention(node: fx.Node, emit: Emitter) -> None:
    """As products and a softmax, since WebGPU lacks ONNX's Attention."""


@gpu_lowering(ops.by_position)
def by_position(node: fx.Node, emit: Emitter) -> str:
    """Rows that no token has repeat the first token's, where zeros would come from the host."""
    x, positions, _ = args(node)
    first = emit.op("Slice", x, ints(0, 0), ints(1, 1))
    first = emit.op("Reshape", first, ints(1, shape_of(x)[2]))
    table = emit.op("Expand", first, kernels.table_shape(node, emit))
    return emit.op("ScatterND", table, emit.op("Unsqueeze", positions, ints(2)), x)
