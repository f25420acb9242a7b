"""attention(q, k, v) on an encoder's tokens  ->  softmax(q remember(kᵀ) + mask) remember(v)

`remember` changes nothing, so the program still computes the whole model. It marks where the
export parts the encoder, which runs once, from the step. A step's rows have sources of unequal
length, padded with zeros; a remembered row of ones tells which places are real.
"""

from functools import partial

import torch
from torch import Tensor, fx

from lora_graph.graph.builder import Builder
from lora_graph.graph.ops import define
from lora_graph.graph.program import args, facts, shape_of
from lora_graph.passes.declining import declined
from lora_graph.passes.state.step import Rewrite, Step
from lora_graph.passes.uniform import filling

aten = torch.ops.aten


@define(lambda x: x.new_empty(x.shape))
def remember(x: Tensor) -> Tensor:
    return x.clone()


def reads_encoder(node: fx.Node, step: Step) -> bool:
    """Whether an attention's keys are not the decoder's own."""
    return facts(step.program).has_encoder and not step.time.varies(args(node)[1])


def cross_attention(node: fx.Node, step: Step) -> Rewrite | None:
    q, _, _, mask, sinks, _, _, softcap, causal, _ = args(node)
    if not step.by_token(q) or sinks or softcap or causal or (mask and filling(mask) != 0):
        return declined(node, "cache", "it weighs the encoder's tokens by more than their keys")
    step.reads[node] = [q]
    return partial(_rewrite, step)


def _rewrite(step: Step, build: Builder) -> fx.Node:
    q, k, v, _, _, size, scale, *_ = args(build.node)
    (batch, seq, width), (_, length, key_width) = shape_of(q), shape_of(k)
    heads, call = key_width // size, build.call

    def by_head(x: fx.Node, dims: tuple[int, ...]) -> fx.Node:
        *tokens, features = shape_of(x)
        return build.permute(build.reshape(x, (*tokens, heads, features // heads)), dims)

    # Query heads that share their keys count as more queries.
    queries = build.reshape(
        by_head(q, (0, 2, 1, 3)), (batch, heads, seq * (width // key_width), size)
    )
    keys = by_head(k if scale == 1 else call(aten.mul.Tensor, k, scale), (0, 2, 3, 1))
    scores = call(aten.matmul.default, queries, call(remember, keys))
    if not isinstance(length, int):
        mask = step.once(remember, partial(_padding_mask, build, batch, length))
        scores = call(aten.add.Tensor, scores, mask)
    values = call(remember, by_head(v, (0, 2, 1, 3)))
    mixed = call(aten.matmul.default, call(aten.softmax.int, scores, -1), values)
    mixed = build.reshape(mixed, (batch, heads, seq, shape_of(build.node)[2] // heads))
    return build.reshape(build.permute(mixed, (0, 2, 1, 3)), shape_of(build.node))


def _padding_mask(build: Builder, batch: object, length: object) -> fx.Node:
    sizes = [build.size(batch), 1, 1, build.size(length)]
    real = build.call(remember, build.call(aten.ones.default, sizes, dtype=torch.float32))
    absent = build.call(aten.rsub.Scalar, real, 1.0)
    return build.call(aten.mul.Tensor, absent, torch.finfo(torch.float32).min)
