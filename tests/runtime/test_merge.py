from collections import Counter

import numpy as np
import pytest
import tiny
import torch

import lora_graph
from lora_graph.runtime import load, prepare
from lora_graph.runtime.bundle import Bundle

PRODUCTS = ("FusedMatMul", "MatMulNBits", "MatMulIntegerToFloat")
IDS = tiny.ids(1, 12)[0].tolist()


def export(module, folder, ranks=2, precision="fp32", inputs=None):
    out = folder / f"{ranks}-{precision}"
    lora_graph.compile(module, inputs, ranks=ranks, precision=precision, out=out, verify=False)
    return out


def counts(folder):
    """Of the products and the attentions that one process runs."""
    bundle = Bundle(folder)
    (joined,) = prepare.prepare(bundle, range(bundle.manifest.ranks), fillers=False)
    ops = Counter(node.op_type for node in joined.model.graph.node)
    return sum(ops[name] for name in PRODUCTS), ops["GroupQueryAttention"]


def stepped(folder):
    with load(folder, threads=1) as model:
        return model.logits(IDS, prefill=5)


@pytest.mark.parametrize(
    ("model_type", "ranks", "sizes"),
    [
        ("llama", 2, {}),
        ("llama", 3, {}),  # uneven shares of the heads and of the MLP
        ("llama", 4, {"num_key_value_heads": 2}),  # copied KV heads
        ("qwen2", 2, {}),  # biases
        ("qwen3", 2, {}),  # a norm of each head
        ("gpt2", 2, {}),  # one fused matrix, stored transposed
    ],
)
def test_merged_ranks_compute_the_model_with_fewer_products(tmp_path, model_type, ranks, sizes):
    module = tiny.model(model_type, num_hidden_layers=3, **sizes)
    bundle = export(module, tmp_path, ranks)
    tiny.assert_matches(stepped(bundle), tiny.logits(module, [IDS])[0])
    # The last attention's result is cut to the wanted tokens, so it stays apart, as the head does.
    assert counts(bundle) == (5 + 8 * ranks, 2 + ranks)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize(
    ("model_type", "ranks", "sizes"),
    [
        ("llama", 2, {}),
        ("qwen3", 2, {}),
        ("gpt2", 2, {}),
        ("llama", 3, {"intermediate_size": 250}),  # shares that end inside a group
        ("llama", 3, {"num_key_value_heads": 2}),  # 2, 2 and 4 heads on a KV head
    ],
)
def test_merging_changes_no_bit(tmp_path, monkeypatch, model_type, ranks, sizes, precision):
    bundle = export(tiny.model(model_type, **sizes), tmp_path, ranks, precision)
    merged, (products, _) = stepped(bundle), counts(bundle)
    monkeypatch.setattr(prepare, "MERGED_BYTES", 0)
    np.testing.assert_array_equal(merged, stepped(bundle))
    assert ranks == 3 or products < counts(bundle)[0]


class Shown(torch.nn.Module):
    """An MLP that also returns its hidden features."""

    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)

    def forward(self, x):
        hidden = self.up(x).relu()
        return {"y": self.down(hidden), "hidden": hidden}


def test_a_piece_that_is_read_elsewhere_is_not_computed_twice(tmp_path):
    module, x = Shown(), torch.randn(2, 3, 32)
    bundle = export(module, tmp_path, inputs=(x,))
    assert counts(bundle)[0] <= 4
    with load(bundle, threads=1) as model:
        for name, value in model.run({"x": x.numpy()}).items():
            tiny.assert_matches(value, module(x)[name])
