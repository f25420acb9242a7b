"""attention(q, k, v)  ->  cached_attention(q, k, v, past keys, past values, lengths)"""

from functools import partial

import torch
from torch import fx

from lora_graph.graph import ops
from lora_graph.graph.builder import Builder
from lora_graph.graph.program import args, shape_of
from lora_graph.passes.declining import declined
from lora_graph.passes.masks import Reading, read_mask
from lora_graph.passes.state.bias import step_bias
from lora_graph.passes.state.cross_attention import cross_attention, reads_encoder
from lora_graph.passes.state.step import Rewrite, Step, state_rule

aten = torch.ops.aten

_HEAD_SIZE_STEP = 8  # GroupQueryAttention takes multiples of this


@state_rule(ops.attention)
def attention(node: fx.Node, step: Step) -> Rewrite | None:
    if reads_encoder(node, step):
        return cross_attention(node, step)
    q, k, _, mask, *_, causal, _ = args(node)
    if not causal:
        return declined(node, "cache", "its mask is not known to hide later tokens")
    if not step.by_token(q, k):
        return declined(node, "cache", "its queries and keys are not one for each token")
    reading = mask and read_mask(mask, step.time.batch, step.time.seq)
    if mask and not reading:
        return declined(node, "cache", "its mask does not follow from positions and queries")
    if reading:
        others = [x for x in node.all_input_nodes if x is not mask]
        step.reads[node] = [*others, *reading.fixed, *(x for x, _ in reading.by_query)]
    return partial(_cache, step, reading)


def _cache(step: Step, reading: Reading | None, build: Builder) -> fx.Node:
    q, k, v, mask, sinks, size, scale, softcap, _, window = args(build.node)
    heads = shape_of(k)[2] // size
    value_size = shape_of(v)[2] // heads
    padded = -(-max(size, value_size) // _HEAD_SIZE_STEP) * _HEAD_SIZE_STEP
    sizes = (q, size), (k, size), (v, value_size)
    qkv = [_resize_heads(build, x, old, padded) for x, old in sizes]
    shape = [heads, build.new_axis("capacity"), padded]
    pasts = [step.past(build, name, shape) for name in ("keys", "values")]
    bias = reading and step_bias(step, build, mask, reading)
    options = None, None, sinks, scale, softcap, window, bias
    call = build.call(ops.cached_attention, *qkv, *pasts, *step.lengths, *options)
    result = step.carry_in_place(build, call, pasts, "appended")
    return _resize_heads(build, result, padded, value_size)


def _resize_heads(build: Builder, x: fx.Node, size: int, new_size: int) -> fx.Node:
    """Pad each head with zeros, which add nothing to a score, or trim them off again."""
    if size == new_size:
        return x
    *tokens, features = shape_of(x)
    x = build.reshape(x, (*tokens, features // size, size))
    if new_size > size:
        x = build.call(aten.constant_pad_nd.default, x, [0, new_size - size])
    else:
        x = build.slice(x, 3, 0, new_size)
    return build.reshape(x, (*tokens, features // size * new_size))
