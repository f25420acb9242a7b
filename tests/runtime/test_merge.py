from collections import Counter

import numpy as np
import pytest
import tiny
import torch

import lora_graph
from lora_graph.runtime import load, prepare
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.filler import Sensitivity

PRODUCTS = ("FusedMatMul", "MatMulNBits", "MatMulIntegerToFloat")
IDS = tiny.ids(1, 12)[0].tolist()


def export(module, folder, ranks=2, precision="fp32", inputs=None):
    out = folder / f"{ranks}-{precision}"
    lora_graph.compile(module, inputs, ranks=ranks, precision=precision, out=out, verify=False)
    return out


def prepared(folder):
    bundle = Bundle(folder)
    (graph,) = prepare.prepare(bundle, range(bundle.manifest.ranks), fillers=False)
    return graph


def counts(folder):
    ops = Counter(node.op_type for node in prepared(folder).model.graph.node)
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
def test_merged_ranks_compute_the_model_with_one_ranks_products(tmp_path, model_type, ranks, sizes):
    module = tiny.model(model_type, num_hidden_layers=3, **sizes)
    bundle = export(module, tmp_path, ranks)
    tiny.assert_matches(stepped(bundle), tiny.logits(module, [IDS])[0])
    # The head stays in pieces, and so does the last attention, whose result is cut to some tokens.
    assert counts(bundle) == (10 + 3 * ranks, 2 + ranks)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_rounded_ranks_merge_too(tmp_path, monkeypatch, precision):
    module = tiny.model(num_hidden_layers=3)
    bundle, expected = export(module, tmp_path, 2, precision), tiny.logits(module, [IDS])[0]
    assert counts(bundle) == (16, 4)
    merged = stepped(bundle)
    monkeypatch.setattr(prepare, "MERGED_BYTES", 0)
    assert counts(bundle) == (26, 6)
    errors = [np.linalg.norm(logits - expected) for logits in (merged, stepped(bundle))]
    assert errors[0] == pytest.approx(errors[1], rel=0.2)


@pytest.mark.parametrize(
    ("ranks", "precision", "sizes"),
    [
        (3, "fp32", {"num_key_value_heads": 2}),  # 2, 2 and 4 heads on a KV head
        (3, "int8", {}),  # shares that end inside a group
        (3, "int4", {}),
    ],
)
def test_unlike_ranks_stay_apart(tmp_path, monkeypatch, ranks, precision, sizes):
    bundle = export(tiny.model(**sizes), tmp_path, ranks, precision)
    assert counts(bundle)[1] == 2 * ranks
    logits = stepped(bundle)
    monkeypatch.setattr(prepare, "MERGED_BYTES", 0)
    tiny.assert_matches(logits, stepped(bundle))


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


def test_only_some_products_need_the_filler(tmp_path, llama):
    module = tiny.model()
    assert prepared(export(module, tmp_path, 2, "int8")).sensitivity == Sensitivity.NONE
    assert prepared(export(module, tmp_path, 2, "int4")).sensitivity == Sensitivity.STEP
    assert prepared(llama.bundle).sensitivity == Sensitivity.STEP  # a kept adapter's factors
