"""With batch_invariant, logits are the same bits alone, in a batch and with speculation.

Whether a host's kernels allow that differs between processors. Where they do not, `load` refuses.
"""

import itertools

import numpy as np
import pytest
import tiny
import torch

import lora_graph
from lora_graph import InputError
from lora_graph.runtime import load
from lora_graph.runtime.engine.runner import Runner

PROMPTS = [tiny.ids(1, length, seed=length)[0].tolist() for length in (3, 9, 1, 40, 17)]


def assert_same_bits_or_refused(bundle, **options):
    try:
        model = load(bundle, threads=1, batch_invariant=True)
    except InputError as error:
        assert "this host's kernels round a token otherwise" in str(error)
        print("REFUSED")
        return
    with model:
        options |= {"max_new_tokens": 60, "ignore_eos": True, "logprobs": 1}
        solo = [model.complete([prompt], speculate=False, **options)[0] for prompt in PROMPTS]
        assert [model.complete([prompt], **options)[0] for prompt in PROMPTS] == solo
        assert model.complete(PROMPTS, **options) == solo
        assert model.complete(PROMPTS, speculate=False, **options) == solo


@pytest.mark.parametrize(
    ("model_type", "precision", "ranks"),
    [
        *itertools.product(["llama"], ["int8", "int4"], [1, 3]),
        ("llama", "fp32", 2),
        ("qwen3", "int8", 2),  # separate queries, keys and values
        ("gpt2", "int8", 2),
        ("mixtral", "int8", 2),  # a router in fp32
        ("mixtral", "int4", 2),  # experts that get one token
    ],
)
def test_models(tmp_path, model_type, precision, ranks):
    options = {"ranks": ranks, "precision": precision, "verify": False}
    lora_graph.compile(tiny.model(model_type), out=tmp_path / "bundle", **options)
    assert_same_bits_or_refused(tmp_path / "bundle")


def test_int4_with_matrices_large_enough_to_rotate(tmp_path):
    model = tiny.model(num_hidden_layers=1, intermediate_size=16384)
    lora_graph.compile(model, out=tmp_path / "bundle", ranks=1, precision="int4", verify=False)
    assert_same_bits_or_refused(tmp_path / "bundle")


@pytest.mark.parametrize(("precision", "rank"), [("int8", 4), ("int8", 1), ("int4", 4)])
def test_a_kept_adapter(tmp_path, precision, rank):
    module = tiny.model()
    base = tiny.save(module, tmp_path / "base")
    kept = {"tuned": tiny.save(tiny.adapt(module, r=rank), tmp_path / "tuned", base=base)}
    out = tmp_path / "bundle"
    lora_graph.compile(base, precision=precision, keep_adapters=kept, out=out, verify=False)
    assert_same_bits_or_refused(out, adapter="tuned")


class Grouped(torch.nn.Module):
    """A language model with a product for each group of features, whose rows are the tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(128, 128), torch.nn.Linear(128, 128)
        self.groups = torch.nn.Parameter(torch.randn(2, 64, 64) / 8)

    def forward(self, input_ids):
        x = self.table(input_ids).unflatten(2, (2, 64)).transpose(1, 2)
        return self.head((x @ self.groups).transpose(1, 2).flatten(2))


def test_a_product_that_sees_each_rows_tokens(tmp_path):
    lora_graph.compile(Grouped(), (torch.tensor(tiny.ids()),), precision="int8", out=tmp_path / "b")
    assert_same_bits_or_refused(tmp_path / "b")


def test_fillers_change_no_result_and_a_host_that_rounds_by_the_batch_is_refused(
    llama, loaded, monkeypatch
):
    run = Runner.run

    def rounding_by_batch(runner, pool, step, *arguments):
        outputs = run(runner, pool, step, *arguments)
        return {name: x + np.float32(1e-6 * len(step.rows)) for name, x in outputs.items()}

    with monkeypatch.context() as patch:
        patch.setattr("lora_graph.runtime.opening.check_invariance", lambda *_: None)
        with load(llama.bundle, threads=1, batch_invariant=True) as model:
            assert model.generate(PROMPTS, 20) == loaded.generate(PROMPTS, 20)
            ids = {"input_ids": tiny.ids(2, 1)}
            tiny.assert_matches(model.run(ids)["logits"], loaded.run(ids)["logits"])
    monkeypatch.setattr(Runner, "run", rounding_by_batch)
    with pytest.raises(InputError, match=r"same bits.*Leave batch_invariant off"):
        load(llama.bundle, threads=1, batch_invariant=True)
