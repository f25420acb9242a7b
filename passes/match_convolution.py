"""conv1d(x, padding=reach)[..., :seq], or conv1d(pad(x, (reach, 0)))  ->  causal_conv(xᵀ)ᵀ

Expects a canonical program. `reach` is how many earlier tokens the taps span. Any other
convolution stays as it is.
"""

import torch
from torch import fx

from lora_graph.graph import recurrent
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, calls, dtype_of, shape_of, tidy, unpack
from lora_graph.passes.declining import declined

aten = torch.ops.aten

_SWAP = (0, 2, 1)


def match_convolution(program: fx.GraphModule) -> fx.GraphModule:
    for node in calls(program, aten.conv1d.default):
        x, weight, bias, stride, padding, dilation, _ = args(node)
        if len(shape_of(x)) != 3 or list(stride) != [1] or dtype_of(node) != torch.float32:
            continue
        reach = recurrent.reach(shape_of(weight), dilation[0])
        if not reach or not (found := _causal_use(node, padding[0], reach)):
            declined(node, "causal convolution", "it does not read just a token and earlier ones")
            continue
        x, result = found
        build = Builder(result)
        build.module = Builder(node).module
        out, inner, taps = shape_of(weight)
        weight = build.reshape(weight, (out, inner, 1, taps))
        tokens = build.permute(x, _SWAP)
        conv = build.call(recurrent.causal_conv, tokens, weight, bias, dilation[0], True)
        build.replace(build.permute(conv, _SWAP))
    return tidy(program)


def _causal_use(conv: fx.Node, padding: int, reach: int) -> tuple[fx.Node, fx.Node] | None:
    """The tokens that go in, and the node that holds one result for each."""
    x = args(conv)[0]
    match unpack(x), [unpack(user) for user in conv.users]:
        case (aten.constant_pad_nd.default, source, [before, 0], 0), _ if not padding:
            return (source, conv) if before == reach else None
        case _, [(aten.slice.Tensor, _, 2 | -1, 0 | None, _, 1)] if padding == reach:
            (kept,) = conv.users
            return (x, kept) if shape_of(kept)[2] == shape_of(x)[2] else None
    return None
