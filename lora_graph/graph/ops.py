"""The ops that keep their meaning in a program, each with its torch body.

Attention and rotary take heads packed on the last axis, [batch, seq, heads * size], as the
products before them give and as ONNX Runtime's kernels take.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_graph.graph import hints, scan  # noqa: F401  (they define ops too)

BODIES: dict[Any, Callable[..., Any]] = {}

_library = torch.library.Library("lora_graph", "FRAGMENT")


def define(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make the function `torch.ops.lora_graph.<its name>`; `fake` gives the result's shape."""

    def register(body: Callable[..., Any]) -> Any:
        name = body.__name__
        _library.define(name + torch.library.infer_schema(body, mutates_args=()))
        _library.impl(name, body, "CompositeExplicitAutograd")
        torch.library.register_fake(f"lora_graph::{name}", fake, lib=_library)
        op = getattr(torch.ops.lora_graph, name).default
        BODIES[op] = body
        return op

    return register


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


hint = torch.ops.lora_graph.hint.default
gated_scan = torch.ops.lora_graph.gated_scan.default


@define(_like)
def lora(
    weight: Tensor, left: Tensor, right: Tensor, scale: float, magnitude: Tensor | None
) -> Tensor:
    """`weight` as its adapter changes it; see `recipes.Update`."""
    adapted = weight + scale * (left @ right).reshape(weight.shape)
    if magnitude is None:
        return adapted
    across = [dim for dim, size in enumerate(magnitude.shape) if size == 1]
    return adapted * magnitude / torch.linalg.vector_norm(adapted, dim=across, keepdim=True)


@define(lambda ids: ids.new_empty(ids.shape, dtype=torch.int64))
def positions(ids: Tensor) -> Tensor:
    """Each token's place in its sequence."""
    return torch.arange(ids.shape[1]).repeat(ids.shape[0], 1)


def hidden(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """Where the query at each position may not see the key at each position."""
    distance = queries.unsqueeze(-1) - keys
    return (distance < 0) | (distance >= window) if window else distance < 0


def _additive(unseen: Tensor) -> Tensor:
    return torch.where(unseen, torch.finfo(torch.float32).min, 0.0)


@define(lambda like, window: like.new_empty(like.shape[0], 1, like.shape[1], like.shape[1]))
def causal_mask(like: Tensor, window: int) -> Tensor:
    """The additive mask for `like`, [batch, seq]. A token sees the last `window`, or all if 0."""
    places = torch.arange(like.shape[1])
    return _additive(hidden(places, places, window)).expand(like.shape[0], 1, -1, -1).clone()


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """From [batch, heads, seq, size] to packed heads."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        sunk = sinks.reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sunk], -1).softmax(-1)[..., :-1]
    return (weights @ v).transpose(1, 2).flatten(2)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def _attention_shape(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:-1], q.shape[-1] * v.shape[-1] // k.shape[-1])


@define(_attention_shape)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    head_size: int,
    scale: float,
    softcap: float,
    causal: bool,
    window: int,
) -> Tensor:
    """`mask` is additive, [batch or 1, heads or 1, queries or 1, keys]; `sinks` is [heads]."""
    if causal:
        future = _additive(hidden(torch.arange(q.shape[1]), torch.arange(k.shape[1]), window))
        mask = future if mask is None else mask + future
    value_size = v.shape[-1] * head_size // k.shape[-1]
    heads = _heads(q, head_size), _heads(k, head_size), _heads(v, value_size)
    return _attend(*heads, mask, sinks, scale, softcap)


def _cached_shapes(
    q: Tensor, k: Tensor | None, v: Any, keys: Tensor, values: Tensor, *_: Any
) -> Any:
    packed = 0 if k is not None else 2 * keys.shape[1] * keys.shape[3]
    return q.new_empty(*q.shape[:2], q.shape[2] - packed), _like(keys), _like(values)


@define(_cached_shapes)
def cached_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    new_lengths: Tensor,
    last_positions: Tensor,
    longest: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
    window: int,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention that first appends each row's new tokens to `keys` and `values`.

    Without `k` and `v`, `q` holds all three. `cos` and `sin` are tables by position, for `rotary`.
    `bias` is added to the scores: [batch or 1, heads or 1, seq, longest].
    """
    heads, size = keys.shape[1], keys.shape[3]
    if k is None or v is None:
        q, k, v = q.tensor_split([-2 * heads * size, -heads * size], -1)
    starts = last_positions + 1 - new_lengths
    places = starts.unsqueeze(1) + torch.arange(q.shape[1])
    if cos is not None and sin is not None:
        q, k = (rotary(x, cos[places], sin[places]) for x in (q, k))
    growth = (0, 0, 0, max(0, int(longest) - keys.shape[2]))
    keys, values = F.pad(keys, growth), F.pad(values, growth)
    for row, (start, count) in enumerate(zip(starts.tolist(), new_lengths.tolist(), strict=True)):
        keys[row, :, start : start + count] = _heads(k, size)[row, :, :count]
        values[row, :, start : start + count] = _heads(v, size)[row, :, :count]
    mask = _additive(hidden(places.unsqueeze(1), torch.arange(keys.shape[2]), window))
    if bias is not None:
        mask = mask + F.pad(bias, (0, keys.shape[2] - bias.shape[3]))
    return _attend(_heads(q, size), keys, values, mask, sinks, scale, softcap), keys, values


def any_size() -> torch.SymInt:
    """For a fake result, a size that only running the op tells."""
    return torch.library.get_ctx().new_dynamic_size()


@define(lambda longest: longest.new_empty(any_size(), dtype=torch.int64))
def key_positions(longest: Tensor) -> Tensor:
    """The position of each key that a step's longest row holds."""
    return torch.arange(int(longest))


@define(lambda x, *_: x.new_empty(any_size(), x.shape[2]))
def by_position(x: Tensor, positions: Tensor, longest: Tensor) -> Tensor:
    """A table with each token's row of `x` at its position, long enough for the padding too."""
    return x.new_zeros(int(longest) + x.shape[1], x.shape[2]).index_put_((positions,), x)


@define(_like)
def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the two halves of each head; `cos` and `sin` are [batch, seq, head size / 2]."""
    first, second = x.unflatten(-1, (-1, 2, cos.shape[-1])).unbind(-2)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(2)


@define(lambda x, weight, chosen: x.new_empty(*chosen.shape, weight.shape[1]))
def expert_linear(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor:
    """[tokens, k or 1, in] by the `chosen` [tokens, k] of `weight` [experts, out, in]."""
    x = x.expand(*chosen.shape, -1)
    result = x.new_empty(*chosen.shape, weight.shape[1])
    for expert in chosen.unique():
        result[chosen == expert] = F.linear(x[chosen == expert], weight[expert])
    return result


@define(lambda x, *_: (_like(x), _like(x)))
def add_rms_norm(x: Tensor, skip: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum's norm, and the sum."""
    return F.rms_norm(x + skip, gain.shape, gain, eps), x + skip


@define(lambda x, places: x.new_empty(*places.shape, *x.shape[2:]))
def take_tokens(x: Tensor, places: Tensor) -> Tensor:
    """x[row, places[row]] for each row."""
    return x[torch.arange(x.shape[0]).unsqueeze(1), places]


# Until the program is split, one process holds every piece, and these three change nothing.


@define(_like)
def all_reduce(x: Tensor) -> Tensor:
    return x.clone()


@define(lambda x, dim, ranks: torch.cat([x] * ranks, dim))
def all_gather(x: Tensor, dim: int, ranks: int) -> Tensor:
    if ranks > 1:
        raise RuntimeError("A rank cannot run alone. Run the program that holds all the ranks.")
    return x.clone()


@define(_like)
def take_share(x: Tensor) -> Tensor:
    """Each rank keeps its own piece of a tensor that all hold. Nothing is sent."""
    return x.clone()


COLLECTIVES = (all_reduce, all_gather)
