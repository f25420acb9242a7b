"""What transformers calls for attention, masks and experts while we trace its models."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import bidirectional_mask_function, eager_mask

from lora_graph.graph import ops
from lora_graph.private.torch import (
    DisableTorchFunction,
    disable_current_modes,
    unset_fake_temporarily,
)
from lora_graph.private.transformers import apply_gate, apply_post_expert_norm

# A causal language model is traced on unpadded rows, so its padding mask says nothing.
UNPADDED = "lora_graph_unpadded"
PADDED = "lora_graph_padded"
EXPERTS = "lora_graph"

_UNDERSTOOD = {
    "position_bias",
    "s_aux",
}  # with any other tensor, the model's own attention is traced
_FARTHEST = 1 << 40


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """As in eager attention, only the mask says what is causal: the keywords are often wrong."""
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    read = inspect.signature(eager).parameters.keys() - _UNDERSTOOD if eager else ()
    has_more = any(torch.is_tensor(options.get(name)) for name in read)
    has_more |= getattr(options.get("s_aux"), "ndim", 1) != 1  # our sinks are one for each head
    is_fixed = all(isinstance(x.shape[dim], int) for x in (query, value) for dim in (1, 3))
    if eager and (has_more or not is_fixed):
        return eager(module, query, key, value, attention_mask, **options)

    heads, size = query.shape[1], query.shape[3]
    mask, bias, scale = attention_mask, options.get("position_bias"), options.get("scaling")
    if bias is not None:
        mask = bias if mask is None else bias + mask
    packed = (x.transpose(1, 2).flatten(2) for x in (query, key, value))
    scores = size**-0.5 if scale is None else scale, options.get("softcap") or 0.0
    result = ops.attention(*packed, mask, options.get("s_aux"), size, *scores, False, 0)
    return result.unflatten(-1, (heads, -1)), None


def padded_mask(**arguments: Any) -> Tensor:
    return eager_mask(**arguments | {"allow_is_bidirectional_skip": False})


def unpadded_mask(**arguments: Any) -> Tensor | None:
    if arguments["mask_function"] is bidirectional_mask_function:
        return None
    window = _window(arguments["mask_function"])
    if window is None:
        return padded_mask(**arguments | {"attention_mask": None})
    return ops.causal_mask(torch.zeros(arguments["batch_size"], arguments["q_length"]), window)


def _window(sees: Callable[..., Tensor]) -> int | None:
    """How many tokens a causal mask shows (0 for all); None for any other pattern."""
    with disable_current_modes(), unset_fake_temporarily(), DisableTorchFunction():
        first = torch.zeros((), dtype=torch.int64)
        # Odd and uneven, so that no chunk of a chunked mask lines up with all of them.
        queries = torch.cat([torch.arange(70), 7 ** torch.arange(3, 15)]).unsqueeze(1)
        near, far = 0, _FARTHEST
        try:
            while near < far:
                middle = (near + far) // 2
                visible = sees(first, first, first + _FARTHEST, first + _FARTHEST - middle)
                near, far = (middle + 1, far) if visible else (near, middle)
            distances = torch.tensor([*range(-70, 70), near - 1, near])
            keys = (queries - distances).clamp(min=0)
            expected = (queries >= keys) & (queries - keys < near)
            if near == 0 or not torch.equal(sees(first, first, queries, keys), expected):
                return None
        except Exception:
            return None  # the mask reads a traced tensor, so it depends on more than positions
    return 0 if near == _FARTHEST else near


def experts(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Two `expert_linear` products, around the model's own gate."""

    def product(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        return ops.expert_linear(x, weight.mT if module.is_transposed else weight, chosen)

    def bias(name: str) -> Tensor:
        return getattr(module, f"{name}_bias")[chosen]

    def mix(x: Tensor) -> Tensor:
        return (x * weights.unsqueeze(-1)).sum(1)

    first = "gate_up_proj" if module.has_gate else "up_proj"
    inner = product(hidden.unsqueeze(1), first)
    if module.has_bias:
        inner = inner + bias(first)
    inner = apply_gate(module, inner) if module.has_gate else module.act_fn(inner)
    result = product(inner, "down_proj")
    if module.has_post_expert_norm:
        result = result + bias("down_proj") if module.has_bias else result
        normed = apply_post_expert_norm(module, result.flatten(0, 1), chosen.flatten())
        return mix(normed.view_as(result))
    # Mixed first, the ranks sum one row a token, not one for each chosen expert.
    return mix(result) + mix(bias("down_proj")) if module.has_bias else mix(result)


AttentionInterface.register(UNPADDED, attention)
AttentionInterface.register(PADDED, attention)
AttentionMaskInterface.register(UNPADDED, unpadded_mask)
AttentionMaskInterface.register(PADDED, padded_mask)
ExpertsInterface.register(EXPERTS, experts)
