"""scaled_dot_product_attention  ->  attention, and a causal mask  ->  `causal` and `window`.

Expects a canonical program. Leaves an explicit mask only where it says something else.
"""

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.program import args, calls, shape_of, tidy, unpack

aten = torch.ops.aten


def match_attention(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.scaled_dot_product_attention.default):
        _replace_sdpa(node)
    for node in calls(program, ops.attention):
        match unpack(node.args[3]):
            case ops.causal_mask, _, window:
                node.args = (*node.args[:3], None, *node.args[4:8], True, window)
    return tidy(program)


def _replace_sdpa(node: fx.Node) -> None:
    q, k, v, mask, _, causal = args(node)
    shapes = [shape_of(x) for x in (q, k, v)]
    if not all(len(shape) == 4 and all(map(is_buildable, shape)) for shape in shapes):
        return
    (batch, heads, seq, size), keys, values = shapes
    static = all(isinstance(x, int) for x in (heads, size, keys[1], values[3]))
    if not static or keys[:3] != values[:3] or keys[0] != batch or heads % keys[1]:
        return
    # torch gives zeros for a row that a mask hides whole, and ONNX Runtime does not.
    if mask is not None:
        return
    build = Builder(node)
    packed = [
        build.reshape(build.permute(x, (0, 2, 1, 3)), (shape[0], shape[2], shape[1] * shape[3]))
        for x, shape in zip((q, k, v), shapes, strict=True)
    ]
    scale = node.kwargs.get("scale")
    scale = size**-0.5 if scale is None else scale
    result = build.call(ops.attention, *packed, None, None, size, scale, 0.0, causal, 0)
    build.replace(
        build.permute(build.reshape(result, (batch, seq, heads, values[3])), (0, 2, 1, 3))
    )
