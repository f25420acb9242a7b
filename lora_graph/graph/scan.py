"""The `gated_scan` operator: h[t] = a[t] * h[t-1] + b[t], along axis 1 of [batch, time, dim].

Two steps make one step of the same form, (a₁a₀, a₁b₀ + b₁). So the scan reduces each chunk of
time to one step, scans those to learn where each chunk starts, and runs all chunks side by side:
linear work in a logarithmic number of tensor operations. It takes no logarithm and divides by
nothing, so gates of 0 and 1 are exact.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

CHUNK = 16
HUGE_PAGE = 2 << 20

# torch.library.custom_op would import torch._dynamo on the first call.
_library = torch.library.Library("lora_graph", "FRAGMENT")
_library.define("gated_scan(Tensor a, Tensor b, Tensor? state=None) -> Tensor")
_library.define("gated_scan_backward(Tensor grad, Tensor a, Tensor h) -> (Tensor, Tensor)")


def _forward(a: Tensor, b: Tensor, state: Tensor | None = None) -> Tensor:
    h = _accumulator(b)
    start = h.new_zeros(h.shape[0], h.shape[2]) if state is None else state.to(h.dtype)
    _scan(a.to(h.dtype), b.to(h.dtype), start, h, reverse=False)
    return h.to(b.dtype)


def _backward(grad: Tensor, a: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """From a zero state: db[t] = a[t+1] * db[t+1] + grad[t], and da[t] = db[t] * h[t-1]."""
    da, db = _accumulator(h), _accumulator(h)
    if h.shape[1]:
        da[:, 0], db[:, -1] = 0, grad[:, -1]
        _scan(a[:, 1:].to(db.dtype), grad[:, :-1].to(db.dtype), db[:, -1], db[:, :-1], reverse=True)
        torch.mul(db[:, 1:], h[:, :-1], out=da[:, 1:])
    return da.to(h.dtype), db.to(h.dtype)


def _accumulator(like: Tensor) -> Tensor:
    """In at least fp32, since half precision would lose small inputs beside a large state."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    size = like.numel() * dtype.itemsize
    if not like.is_cpu or size < HUGE_PAGE:
        return like.new_empty(like.shape, dtype=dtype)
    # Faulting in small pages costs as much as the scan itself. numpy asks for huge ones.
    memory = np.empty(size + 2 * HUGE_PAGE, np.uint8)
    aligned = memory[-memory.ctypes.data % HUGE_PAGE :][:size]
    return torch.from_numpy(aligned.view(f"f{dtype.itemsize}").reshape(like.shape))


def _scan(a: Tensor, b: Tensor, state: Tensor, out: Tensor, reverse: bool) -> None:
    """Fill `out` with the recurrence from `state`, from the last step to the first if `reverse`."""
    time = a.shape[1]
    if time <= 2 * CHUNK:
        return _step(a, b, state, out, reverse)
    spare = time % CHUNK
    body = slice(spare, None) if reverse else slice(time - spare)
    rest = slice(spare) if reverse else slice(time - spare, None)
    chunk_a, chunk_b, chunk_out = (x[:, body].unflatten(1, (-1, CHUNK)) for x in (a, b, out))

    gates, sums = _reduce(chunk_a, chunk_b, reverse)
    # edges[:, i] is the state between chunks i-1 and i.
    edges = sums.new_empty(sums.shape[0], sums.shape[1] + 1, sums.shape[2])
    starts, ends = (edges[:, 1:], edges[:, :-1]) if reverse else (edges[:, :-1], edges[:, 1:])
    first, last = (-1, 0) if reverse else (0, -1)
    starts[:, first] = state
    _scan(gates, sums, state, ends, reverse)
    if not gates.sum().isfinite():
        # A product of gates above 1 can overflow where the state itself does not.
        return _step(a, b, state, out, reverse)
    _step(chunk_a, chunk_b, starts, chunk_out, reverse)
    _step(a[:, rest], b[:, rest], ends[:, last], out[:, rest], reverse)


def _reduce(a: Tensor, b: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """The one step that equals all those along axis -2."""
    (_, first), (a_t, b_t), *later = _steps(a, b, reverse=reverse)
    sums = torch.addcmul(b_t, a_t, first)
    for a_t, b_t in later:
        torch.addcmul(b_t, a_t, sums, out=sums)
    return a.prod(-2), sums


def _step(a: Tensor, b: Tensor, state: Tensor, out: Tensor, reverse: bool) -> None:
    for a_t, b_t, out_t in _steps(a, b, out, reverse=reverse):
        if reverse:
            state = torch.addcmul(b_t, a_t, state, out=out_t)
        else:  # Slower than the fused form, but it rounds as the plain loop does.
            state = torch.mul(a_t, state, out=out_t).add_(b_t)


def _steps(*tensors: Tensor, reverse: bool) -> list[tuple[Tensor, ...]]:
    steps = list(zip(*(tensor.unbind(-2) for tensor in tensors), strict=True))
    return steps[::-1] if reverse else steps


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    a, _, state = inputs
    ctx.save_for_backward(a, output, state)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    a, h, state = ctx.saved_tensors
    if torch.is_grad_enabled():  # The same sums, in a form that can be differentiated again.
        db = torch.ops.lora_graph.gated_scan(a.roll(-1, 1).flip(1), grad.flip(1)).flip(1)
        da = db * torch.cat([torch.zeros_like(h[:, :1]), h[:, :-1]], dim=1)
    else:
        da, db = torch.ops.lora_graph.gated_scan_backward(grad, a, h)
    if state is None:
        return da, db, None
    da[:, :1] = db[:, :1] * state[:, None]
    return da, db, (a[:, :1] * db[:, :1]).sum(1)


def _fake_forward(a: Tensor, b: Tensor, state: Tensor | None = None) -> Tensor:
    return b.new_empty(b.shape)


def _fake_backward(grad: Tensor, a: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    return h.new_empty(h.shape), h.new_empty(h.shape)


_library.impl("gated_scan", _forward, "CompositeExplicitAutograd")
_library.impl("gated_scan_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("lora_graph::gated_scan", _fake_forward, lib=_library)
torch.library.register_fake("lora_graph::gated_scan_backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "lora_graph::gated_scan", _gradients, setup_context=_save, lib=_library
)
