import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lora_graph.nn import LoRALinear


@pytest.fixture
def layer():
    base = nn.Linear(2, 2)
    base.load_state_dict(
        {"weight": torch.tensor([[1.0, 3], [2, 4]]), "bias": torch.tensor([0.5, -0.5])}
    )
    return LoRALinear(base, rank=1, alpha=2)


@pytest.fixture
def trained(layer):
    layer.lora_a.data = torch.tensor([[1.0, -2]])
    layer.lora_b.data = torch.tensor([[0.25], [-0.5]])
    return layer


def test_known_values_of_a_new_layer(layer):
    x = torch.tensor([[1.0, -1]], requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert layer.scale == 2
    assert y.tolist() == [[-1.5, -2.5]]
    assert x.grad.tolist() == [[3, 7]]
    assert layer.base.weight.grad is None and layer.base.bias.grad is None


def test_known_values_of_a_trained_layer(trained):
    x = torch.tensor([[[2.0, 1], [-1, 3]]], requires_grad=True)
    y = trained(x)
    y.sum().backward()
    assert y.tolist() == [[[5.5, 7.5], [5, 16.5]]]
    assert x.grad.tolist() == [[[2.5, 8], [2.5, 8]]]
    assert trained.lora_a.grad.tolist() == [[-0.5, -2]]
    assert trained.lora_b.grad.tolist() == [[-14], [-14]]


def test_merge_makes_a_new_frozen_layer(trained):
    merged = trained.merge()
    assert type(merged) is nn.Linear
    assert merged.weight.tolist() == [[1.5, 2], [1, 6]]
    assert merged.bias.tolist() == [0.5, -0.5]
    assert not any(p.requires_grad for p in merged.parameters())
    merged.bias.zero_()
    assert trained.base.weight.tolist() == [[1, 3], [2, 4]]
    assert trained.base.bias.tolist() == [0.5, -0.5]


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 4), (0,)])
def test_a_new_layer_equals_its_base_and_keeps_its_parameters(leading):
    base = nn.Linear(5, 7)
    weight, bias = base.weight, base.bias
    layer = LoRALinear(base, 3, 6, dropout=0.5)
    x = torch.randn(*leading, 5)
    assert torch.equal(layer(x), base(x))
    assert layer.base is base and base.weight is weight and base.bias is bias
    assert (layer.lora_a.shape, layer.lora_b.shape) == ((3, 5), (7, 3))
    assert layer.lora_a.count_nonzero() == 15


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_factors_are_trainable_leaves(dtype):
    layer = LoRALinear(nn.Linear(4, 3, bias=False, dtype=dtype), 2, 4)
    layer(torch.ones(2, 4, dtype=dtype)).sum().backward()
    for factor in (layer.lora_a, layer.lora_b):
        assert factor.dtype == factor.grad.dtype == dtype and factor.is_leaf
    assert layer.merge().weight.dtype == dtype and layer.merge().bias is None


def test_dropout_reaches_only_the_update_and_only_in_training(trained):
    trained.dropout.p = 0.5
    x = torch.randn(50, 2)
    torch.manual_seed(0)
    y = copy.deepcopy(trained)(x)
    torch.manual_seed(0)
    assert_close(y, trained.base(x) + 2 * F.dropout(x, 0.5) @ trained.lora_a.T @ trained.lora_b.T)
    assert_close(trained.eval()(x), trained.merge()(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 1), "rank is 0"),
        ((-2, 1), "rank is -2"),
        ((1.5, 1), "rank is 1.5"),
        ((1, float("nan")), "alpha is nan"),
        ((1, 1, 1.5), "dropout is 1.5"),
        ((1, 1, -0.1), "dropout is -0.1"),
    ],
)
def test_bad_arguments_leave_the_base_alone(arguments, message):
    base = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=message):
        LoRALinear(base, *arguments)
    assert base.weight.requires_grad


def test_the_base_must_be_linear():
    with pytest.raises(ValueError, match="not a Conv1d"):
        LoRALinear(nn.Conv1d(2, 2, 1), 1, 1)
