import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from lora_graph.nn import gated_scan, rms_norm


def loop(a, b, state=None):
    h = torch.zeros_like(b[:, 0]) if state is None else state
    return torch.stack(
        [h := a_t * h + b_t for a_t, b_t in zip(a.unbind(1), b.unbind(1), strict=True)], 1
    )


def draw(batch, time, dim, dtype=torch.float64):
    torch.manual_seed(time)
    a, b = torch.rand(batch, time, dim, dtype=dtype), torch.randn(batch, time, dim, dtype=dtype)
    return a, b, torch.randn(batch, dim, dtype=dtype)


# Around one chunk, two chunks and two levels of chunks.
@pytest.mark.parametrize("time", [1, 2, 16, 32, 33, 34, 48, 49, 100, 528, 529, 1000])
@pytest.mark.parametrize("count", [2, 3], ids=["from zero", "from a state"])
def test_scan_and_its_gradients_equal_the_loop(time, count):
    a, b, state = draw(2, time, 3)
    inputs = [x.requires_grad_() for x in (a**0.02, b, state)[:count]]  # A long memory.
    ours, plain, weights = gated_scan(*inputs), loop(*inputs), torch.randn_like(b)
    assert_close(ours, plain, rtol=1e-11, atol=1e-11)
    gradients = [torch.autograd.grad(h, inputs, weights) for h in (ours, plain)]
    assert_close(*gradients, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 300, 8), (4, 2048, 256)])
def test_fp32_scan_is_within_a_millionth_of_the_loop(shape):
    a, b, _ = draw(*shape, torch.float32)
    assert_close(gated_scan(a, b), loop(a, b), rtol=0, atol=1e-6)


def test_finite_differences():
    inputs = [x.requires_grad_() for x in draw(2, 5, 3)]
    for check in (gradcheck, gradgradcheck):
        assert check(gated_scan, inputs) and check(gated_scan, inputs[:2])
    h, weights = gated_scan(*inputs), torch.randn_like(inputs[0])
    differentiable = torch.autograd.grad(h, inputs, weights, create_graph=True)
    assert_close(differentiable, torch.autograd.grad(h, inputs, weights))
    assert gradcheck(rms_norm, (torch.randn(3, 6, dtype=torch.float64, requires_grad=True), 1e-5))


def test_gates_of_zero_and_one_are_exact():
    a, b, _ = draw(2, 700, 3, torch.float32)
    assert torch.equal(gated_scan(torch.zeros_like(a), b), b)
    counts = (b * 10).round()
    assert torch.equal(gated_scan(torch.ones_like(a), counts), counts.cumsum(1))
    resets = (a > 0.02).float()
    assert torch.equal(gated_scan(resets, counts), loop(resets, counts))


@pytest.mark.parametrize("gate", [1e-4, 0.5, -0.9, 0.999])
def test_long_sequences_reach_the_fixed_point(gate):
    a = torch.full((1, 100_000, 2), gate)
    limit = 1 / (1 - a[:, -1].double())
    assert_close(gated_scan(a, torch.ones_like(a))[:, -1].double(), limit, rtol=1e-4, atol=0)


def test_gates_whose_product_overflows():
    a, b = torch.full((1, 2000, 1), 4.0), torch.zeros(1, 2000, 1)
    b[:, -10] = 1
    assert torch.equal(gated_scan(a, b), loop(a, b))


def test_half_precision_accumulates_in_fp32():
    ones = torch.ones(1, 1024, 1, dtype=torch.bfloat16)
    h = gated_scan(ones, ones)
    assert h.dtype == torch.bfloat16 and h[0, -1].item() == 1024
    assert gated_scan(ones, ones.float()).dtype == torch.float32


def test_scan_splits_over_time_and_over_channels():
    a, b, _ = draw(2, 90, 5)
    h = gated_scan(a, b)
    assert_close(gated_scan(a[:, 41:], b[:, 41:], h[:, 40]), h[:, 41:])
    assert_close(gated_scan(a[..., 2:], b[..., 2:]), h[..., 2:])


@pytest.mark.parametrize("shape", [(0, 40, 3), (2, 0, 3), (2, 40, 0)])
def test_empty_axes(shape):
    inputs = [x.requires_grad_() for x in draw(*shape)]
    gated_scan(*inputs).sum().backward()
    assert all(torch.equal(x.grad, torch.zeros_like(x)) for x in inputs)


def test_the_operator_keeps_torchs_rules():
    inputs = tuple(x.requires_grad_() for x in draw(2, 40, 3))
    results = torch.library.opcheck(torch.ops.lora_graph.gated_scan.default, inputs)
    assert set(results.values()) == {"SUCCESS"}


def test_refusals():
    a, b, state = draw(2, 5, 3)
    with pytest.raises(ValueError, match=r"\[2, 5, 3\].*\[2, 4, 3\]"):
        gated_scan(a, b[:, :4])
    with pytest.raises(ValueError, match=r"\[5, 3\]"):
        gated_scan(a[0], b[0])
    with pytest.raises(ValueError, match=r"\[3\].*\[2, 3\]"):
        gated_scan(a, b, state[0])
    with pytest.raises(ValueError, match="int64"):
        gated_scan(a.long(), b.long())
    with pytest.raises(ValueError, match="eps -1"):
        rms_norm(a, -1)


def test_rms_norm():
    x = torch.randn(2, 3, 6)
    assert_close(rms_norm(x, 0.1), x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt())
    assert rms_norm(torch.full((4,), 8000.0).half(), 1e-6).tolist() == [1, 1, 1, 1]
