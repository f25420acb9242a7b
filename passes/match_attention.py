"""scaled_dot_product_attention  ->  attention, and a causal mask  ->  `causal` and `window`.

Expects a canonical program. Leaves an explicit mask only where it says something else.
"""

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder, is_buildable
from lora_graph.graph.program import args, calls, dtype_of, shape_of, tidy, unpack
from lora_graph.passes.declining import declined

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
        return declined(node, "attention", "its inputs are not [batch, heads, seq, size]")
    (batch, heads, seq, size), keys, values = shapes
    static = all(isinstance(x, int) for x in (heads, size, keys[1], values[3]))
    if not static or keys[:3] != values[:3] or keys[0] != batch or heads % keys[1]:
        return declined(node, "attention", "its heads vary in size, or are broadcast")
    build = Builder(node)
    packed = [
        build.reshape(build.permute(x, (0, 2, 1, 3)), (shape[0], shape[2], shape[1] * shape[3]))
        for x, shape in zip((q, k, v), shapes, strict=True)
    ]
    scale = node.kwargs.get("scale")
    scale = size**-0.5 if scale is None else scale
    additive, sees_any = _finite_mask(build, mask) if mask else (None, None)
    result = build.call(ops.attention, *packed, additive, None, size, scale, 0.0, causal, 0)
    result = build.permute(build.reshape(result, (batch, seq, heads, values[3])), (0, 2, 1, 3))
    # torch gives zeros for a query from which the mask hides every key.
    build.replace(build.call(aten.mul.Tensor, result, sees_any) if sees_any else result)


def _finite_mask(build: Builder, mask: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The mask as an additive one with four axes, and whether each query sees any key."""
    mask = build.reshape(mask, (1,) * (4 - len(shape_of(mask))) + shape_of(mask))
    lowest = torch.finfo(torch.float32).min
    if dtype_of(mask) == torch.bool:
        visible = build.cast(mask, torch.float32)
        additive = build.call(aten.mul.Tensor, build.call(aten.rsub.Scalar, visible, 1.0), lowest)
    else:
        visible = build.cast(build.call(aten.gt.Scalar, mask, -torch.inf), torch.float32)
        additive = build.call(aten.clamp_min.default, mask, lowest)
    return additive, build.call(aten.amax.default, visible, [3], True)
