"""The ops of recurrent layers, each with its torch body. All take [batch, seq, features].

One recurrence serves gated delta nets, KDA, Mamba and Mamba2. Each value head has a state S of
[key size, value size], and each token does

    S = exp(decay) S;    S += k (beta (v - Sᵀk))ᵀ, or k vᵀ with no beta;    out = scale Sᵀq
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_graph.graph.ops import define


def reach(weight: Any, dilation: int) -> int:
    """How many earlier tokens a convolution reads. `weight` is a shape."""
    return (weight[-1] - 1) * dilation


def _conv_shape(x: Tensor, weight: Tensor, bias: Any, dilation: int, padded: bool) -> Tensor:
    lost = 0 if padded else reach(weight.shape, dilation)
    return x.new_empty(x.shape[0], x.shape[1] - lost, weight.shape[0])


@define(_conv_shape)
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, padded: bool
) -> Tensor:
    """A convolution along the tokens, by `weight` [out, in / groups, 1, taps].

    If `padded`, zeros stand before the first token. If not, `x` starts with the earlier tokens.
    """
    x = F.pad(x.mT, (reach(weight.shape, dilation) * padded, 0))
    groups = x.shape[1] // weight.shape[1]
    return F.conv1d(x, weight[:, :, 0], bias, dilation=dilation, groups=groups).mT.contiguous()


@define(lambda q, k, v, decay, beta, state, *_: (v.new_empty(v.shape), v.new_empty(state.shape)))
def carried_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The outputs, and `state` [batch, heads, key size, value size] after the last token.

    Consecutive value heads share a head of `q` and `k`. `beta` has a value for each value head, and
    `decay` that or one for each key feature of each.
    """
    heads, size = state.shape[1:3]
    q, k = (x.unflatten(2, (-1, size, 1)) for x in (q, k))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    v, kept = v.unflatten(2, (heads, 1, -1)), decay.exp().unflatten(2, (heads, -1, 1))
    results = []
    for t in range(v.shape[1]):
        state, written = state * kept[:, t], v[:, t]
        if beta is not None:
            written = beta[:, t, :, None, None] * (written - k[:, t].mT @ state)
        state = state + k[:, t] * written
        results.append((q[:, t].mT @ state).flatten(1))
    return torch.stack(results, 1) * scale, state


@define(lambda q, k, v, *_: v.new_empty(v.shape))
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    key_size: int,
    value_size: int,
    scale: float,
) -> Tensor:
    """The same from a state of zeros."""
    state = v.new_zeros(v.shape[0], v.shape[2] // value_size, key_size, value_size)
    return carried_linear_attention(q, k, v, decay, beta, state, scale)[0]
