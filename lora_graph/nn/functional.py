"""The recurrence and the norm."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

import lora_graph.graph.scan  # noqa: F401 (registers the operator)
from lora_graph.errors import InputError


def gated_scan(a: Tensor, b: Tensor, state: Tensor | None = None) -> Tensor:
    """Every h[t] = a[t] * h[t-1] + b[t], from `state` [batch, dim] or from zero.

    `a`, `b` and the result are [batch, time, dim]. To go on later, pass h[:, -1] as the state.
    """
    if a.ndim != 3 or a.shape != b.shape:
        raise InputError(
            f"gated_scan got a of shape {list(a.shape)} and b of shape {list(b.shape)}. "
            "Give both one shape, [batch, time, dim]."
        )
    if state is not None and state.shape != (b.shape[0], b.shape[2]):
        raise InputError(
            f"gated_scan got a state of shape {list(state.shape)} for inputs of shape "
            f"{list(b.shape)}. The state must be [batch, dim] = {[b.shape[0], b.shape[2]]}."
        )
    inputs = [a, b] if state is None else [a, b, state]
    # Done only where needed, since both the promotion and a cast leave nodes in a trace.
    if len(dtypes := {x.dtype for x in inputs}) > 1:
        dtype = reduce(torch.promote_types, dtypes)
        inputs = [x.to(dtype) for x in inputs]
    if not inputs[0].is_floating_point():
        raise InputError(f"gated_scan got {b.dtype} inputs. Convert them to floating point.")
    return torch.ops.lora_graph.gated_scan(*inputs)


def rms_norm(x: Tensor, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x², last axis) + eps), with no gain."""
    if not eps >= 0:
        raise InputError(f"rms_norm got eps {eps}; it must be at least 0.")
    if x.ndim == 0:
        raise InputError("rms_norm got a tensor with 0 axes; it needs at least 1.")
    return F.rms_norm(x, x.shape[-1:], eps=eps)
