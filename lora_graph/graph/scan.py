"""The `gated_scan` operator: h[t] = a[t] * h[t-1] + b[t], along axis 1 of [batch, time, dim].

Two steps make one step of the same form, (a₁a₀, a₁b₀ + b₁). So the scan reduces each chunk of
time to one step, scans those to learn where each chunk starts, and runs all chunks side by side:
linear work in a logarithmic number of tensor operations. It takes no logarithm and divides by
nothing, so gates of 0 and 1 are exact.
"""

from typing import Any

import torch
from torch import Tensor

CHUNK = 16

# torch.library.custom_op would import torch._dynamo on the first call.
_library = torch.library.Library("lora_graph", "FRAGMENT")
_library.define("gated_scan(Tensor a, Tensor b, Tensor? state=None) -> Tensor")
# The scan's transpose in b, which runs back in time: g[t] = a[t+1] * g[t+1] + b[t].
_library.define("gated_scan_adjoint(Tensor a, Tensor b) -> Tensor")


def _gated_scan(a: Tensor, b: Tensor, state: Tensor | None = None) -> Tensor:
    h = _accumulator(b)
    start = h.new_zeros(h.shape[0], h.shape[2]) if state is None else state.to(h.dtype)
    _scan(a.to(h.dtype), b.to(h.dtype), start, h, reverse=False)
    return h.to(b.dtype)


def _gated_scan_adjoint(a: Tensor, b: Tensor) -> Tensor:
    g = _accumulator(b)
    if g.shape[1]:
        g[:, -1] = b[:, -1]
        _scan(a[:, 1:].to(g.dtype), b[:, :-1].to(g.dtype), g[:, -1], g[:, :-1], reverse=True)
    return g.to(b.dtype)


def _accumulator(like: Tensor) -> Tensor:
    """Half precision would lose small inputs beside a large state."""
    return like.new_empty(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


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
    first, *later = _steps(a, b, reverse=reverse)
    gates, sums = (x.clone(memory_format=torch.contiguous_format) for x in first)
    for a_t, b_t in later:
        gates.mul_(a_t)
        torch.addcmul(b_t, a_t, sums, out=sums)
    return gates, sums


def _step(a: Tensor, b: Tensor, state: Tensor, out: Tensor, reverse: bool) -> None:
    for a_t, b_t, out_t in _steps(a, b, out, reverse=reverse):
        state = torch.addcmul(b_t, a_t, state, out=out_t)


def _steps(*tensors: Tensor, reverse: bool) -> list[tuple[Tensor, ...]]:
    steps = list(zip(*(tensor.unbind(-2) for tensor in tensors), strict=True))
    return steps[::-1] if reverse else steps


def _gate_gradient(g: Tensor, h: Tensor, state: Tensor | None) -> Tensor:
    """g[t] * h[t-1]"""
    first = torch.zeros_like(h[:, :1]) if state is None else state[:, None][:, : h.shape[1]]
    return torch.cat([first, h[:, :-1]], dim=1).mul_(g)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, _, *state = inputs
    ctx.save_for_backward(a, output, *state)


def _scan_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, h, state = ctx.saved_tensors
    g = torch.ops.lora_graph.gated_scan_adjoint(a, grad)
    grad_a = _gate_gradient(g, h, state) if ctx.needs_input_grad[0] else None
    return grad_a, g, None if state is None else (a[:, :1] * g[:, :1]).sum(1)


def _adjoint_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, g = ctx.saved_tensors
    h = torch.ops.lora_graph.gated_scan(a, grad)
    return _gate_gradient(g, h, None), h


def _fake(a: Tensor, b: Tensor, state: Tensor | None = None) -> Tensor:
    return b.new_empty(b.shape)


for _name, _body, _backward in [
    ("lora_graph::gated_scan", _gated_scan, _scan_backward),
    ("lora_graph::gated_scan_adjoint", _gated_scan_adjoint, _adjoint_backward),
]:
    _library.impl(_name, _body, "CompositeExplicitAutograd")
    torch.library.register_fake(_name, _fake, lib=_library)
    torch.library.register_autograd(_name, _backward, setup_context=_save, lib=_library)
