"""Lazy tensors compute what tensors do, and read no more than they must."""

import pytest
import torch
import torch.nn.functional as F

from lora_graph.weights import lazy
from lora_graph.weights.lazy import Lazy, Missing
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Concat, Values

VALUES = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda x: x.transpose(0, -1).contiguous().view(-1, 4).t(),
        lambda x: x.permute(2, 0, -2).flatten(0, 1).clone().detach().float(),
        lambda x: x[-1, 1:5:2, :-3],
        lambda x: x[torch.tensor([[3, -4], [1, 1]])],
        lambda x: x.chunk(3, dim=-1)[2],
        lambda x: x.split([1, 5], dim=1)[1].unsqueeze(-1),
        lambda x: torch.cat([torch.stack([x[0], x[2]], dim=1), x[1].view(6, 1, 8)], dim=-2),
        lambda x: x.index_copy(0, torch.tensor([2, 0]), x[2:]),
    ],
)
def test_rearranging_reads_nothing(rearrange):
    assert rearrange(Lazy(Missing("x", (4, 6, 8)))).shape == rearrange(VALUES).shape
    assert torch.equal(read(rearrange(Lazy(Values(VALUES))).recipe), rearrange(VALUES))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_products_go_block_by_block(mode, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_VALUES", 32)
    x, weight, bias = VALUES[:2], VALUES[2], VALUES[3, :, 0]
    with mode():
        result = F.linear(x, Lazy(Values(weight)), Lazy(Values(bias)))
    torch.testing.assert_close(result, F.linear(x, weight, bias))


def test_lookup_reads_only_its_rows():
    table = Lazy(Concat((Values(VALUES[0]), Missing("rest", (1000, 8))), 0))
    ids = torch.tensor([[5, 0], [5, 2]])
    assert torch.equal(F.embedding(ids, table), VALUES[0][ids])
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([-1]), table)


def test_writing_reaches_the_parameter_but_never_its_source():
    source, expected = VALUES.clone(), VALUES.clone()
    parameter = lazy.lazy_parameter(Values(source))
    for tensor in (parameter, expected):
        tensor.data[1].zero_()
        tensor.chunk(2)[1].copy_(VALUES[:2])
        tensor.mul_(2)
    assert torch.equal(read(parameter.recipe), expected)
    assert torch.equal(source, VALUES)
