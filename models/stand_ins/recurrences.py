"""Each model's file has its own copy of a recurrence, as a Python loop over chunks or tokens.

transformers marks every copy with the name of the kernel that may replace it, and we go by that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_graph.graph.recurrent import linear_attention
from lora_graph.private.transformers import kernel_mark

_L2_EPS = 1e-6  # as flash-linear-attention has it
# Only a model with a cache passes these, and we trace with none.
_WITH_STATE = (
    *("initial_state", "initial_states"),
    *("output_final_state", "return_final_states", "return_last_state"),
)


def recurrence_for(function: Any) -> Callable[..., Any] | None:
    ours = _RECURRENCES.get(kernel_mark(function))
    return ours and partial(_either, ours, function)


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
