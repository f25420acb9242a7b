"""Stand-ins for the parts of a transformers model that cannot be traced as they are written.

Each model's file has its own copy of a recurrence, as a Python loop over chunks or tokens. But
transformers marks every copy with the name of the kernel that may replace it, and so do we.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.graph.recurrent import linear_attention
from lora_graph.graph.scopes import intercepting
from lora_graph.private.torch import check, own_buffers
from lora_graph.private.transformers import kernel_mark

_L2_EPS = 1e-6  # as flash-linear-attention has it
# Only a model with a cache passes these, and we trace with none.
_WITH_STATE = (
    *("initial_state", "initial_states"),
    *("output_final_state", "return_final_states", "return_last_state"),
)


@contextmanager
def standing_in(module: nn.Module, unpadded: bool) -> Iterator[None]:
    """While `module` is traced. With `unpadded`, no row of its input has padding."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import masking_utils

    ropes = {path: part for path, part in module.named_modules() if _has_dynamic_rope(part)}
    with ExitStack() as stack:
        for file in {sys.modules.get(type(part).__module__) for part in module.modules()}:
            for name, function in list(getattr(file, "__dict__", {}).items()):
                if ours := _RECURRENCES.get(kernel_mark(function)):
                    stack.enter_context(patch.object(file, name, partial(_either, ours, function)))
        if unpadded:
            stack.enter_context(patch.object(masking_utils, "chunked_overlay", _same_chunk))
        stack.enter_context(intercepting(ropes, partial(_unstretched_rope, ropes)))
        yield


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **named: Any) -> Any:
    stateful = any(named.get(key) is not None and named[key] is not False for key in _WITH_STATE)
    return (theirs if stateful else ours)(*args, **named)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """On [batch, seq, heads, size]. The decay `g` is by head, or in KDA by key feature."""
    size = key.shape[3]
    if use_qk_l2norm_in_kernel:
        gain = torch.full((size,), size**-0.5)
        query, key = (F.rms_norm(x, (size,), gain, _L2_EPS / size) for x in (query, key))
    packed = (x.flatten(2) for x in (query, key, value, g))
    result = linear_attention(*packed, beta, size, value.shape[3], size**-0.5)
    return result.unflatten(2, value.shape[2:]), None


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """`x` is [batch, seq, heads, size]; `B` and `C` are [batch, seq, groups, state size]."""
    dt = _time_step(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    packed = (part.flatten(2) for part in (C, B, x * dt.unsqueeze(3)))
    result = linear_attention(*packed, dt * A, None, B.shape[3], x.shape[3], 1.0)
    result = result.unflatten(2, x.shape[2:])
    return result if D is None else result + x * D.unsqueeze(1)


def _mamba(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """On [batch, features, seq]. Each channel is a head, whose values have one feature."""
    x, dt = x.mT, _time_step(dt.mT, delta_bias, delta_softplus)
    decay = (dt.unsqueeze(3) * A).flatten(2)
    result = linear_attention(C.mT, B.mT, x * dt, decay, None, A.shape[1], 1, 1.0)
    result = result if D is None else result + x * D
    return (result if z is None else result * F.silu(z.mT)).mT


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return F.softplus(dt) if softplus else dt


_RECURRENCES: dict[str | None, Callable[..., Any]] = {
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba_chunk_scan_combined": _mamba2,
    "selective_scan_fn": _mamba,
}


def _same_chunk(size: int, left_padding: Tensor) -> Callable[..., Tensor]:
    """transformers counts each row's padding, which would make the mask depend on every token."""
    return lambda row, head, query, key: query // size == key // size


def _has_dynamic_rope(module: nn.Module) -> bool:
    return "dynamic" in str(vars(module).get("rope_type")) and "original_max_seq_len" in vars(
        module
    )


def _unstretched_rope(
    ropes: dict[str, Any], path: str, forward: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    """Dynamic rope up to its original length.

    Past that, every new token changes the angles of all the others, so no cache could be right.
    """
    rope = ropes[path]
    positions = args[1] if len(args) > 1 else named["position_ids"]
    check(positions.shape[-1] <= rope.original_max_seq_len)

    def fixed(kind: str) -> str:
        return "default" if "dynamic" in kind else kind

    kinds = rope.rope_type  # one, or one for each type of layer
    kinds = fixed(kinds) if isinstance(kinds, str) else {k: fixed(x) for k, x in kinds.items()}
    # A model that has run on a longer text still holds the stretched frequencies.
    buffers = own_buffers(rope)
    originals = {
        name.replace("original_", ""): x for name, x in buffers.items() if "original_" in name
    }
    with patch.object(rope, "rope_type", kinds), patch.dict(buffers, originals):
        return forward(*args, **named)
