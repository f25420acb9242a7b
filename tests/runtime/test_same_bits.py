"""In int8 and int4, a token's logits are the same bits alone, in a batch and with speculation."""

import itertools

import numpy as np
import onnx
import pytest
import tiny
import torch

import lora_graph
from lora_graph.runtime import load
from lora_graph.runtime.execute.sessions import open_session
from lora_graph.runtime.filler import Sensitivity, add_fillers
from lora_graph.runtime.onnx_schema import Model

PROMPTS = [tiny.ids(1, length, seed=length)[0].tolist() for length in (3, 9, 1, 40, 17)]


def assert_same_bits(model, **options):
    options |= {"max_new_tokens": 60, "ignore_eos": True, "logprobs": 1}
    solo = [model.complete([prompt], speculate=False, **options)[0] for prompt in PROMPTS]
    assert [model.complete([prompt], **options)[0] for prompt in PROMPTS] == solo
    assert model.complete(PROMPTS, **options) == solo
    assert model.complete(PROMPTS, speculate=False, **options) == solo


@pytest.mark.parametrize(
    ("model_type", "precision", "ranks"),
    [
        *itertools.product(["llama"], ["int8", "int4"], [1, 2, 3]),
        ("qwen3", "int8", 2),  # separate queries, keys and values
        ("gpt2", "int8", 2),
        ("mixtral", "int8", 2),  # a router in fp32
        ("mixtral", "int4", 2),  # experts that get one token
    ],
)
def test_models(compiled, model_type, precision, ranks):
    with compiled(tiny.model(model_type), ranks=ranks, precision=precision) as model:
        needed = Sensitivity.STEP if precision == "int4" else Sensitivity.NONE
        assert model.engine.stepper.schedule.sensitivity == needed
        assert_same_bits(model)


@pytest.mark.parametrize(("precision", "rank"), [("int8", 4), ("int8", 1), ("int4", 4)])
def test_a_kept_adapter(tmp_path, precision, rank):
    module = tiny.model()
    base = tiny.save(module, tmp_path / "base")
    kept = {"tuned": tiny.save(tiny.adapt(module, r=rank), tmp_path / "tuned", base=base)}
    out = tmp_path / "bundle"
    lora_graph.compile(base, precision=precision, keep_adapters=kept, out=out, verify=False)
    with load(out, threads=1) as model:
        assert_same_bits(model, adapter="tuned")
        tuned = model.run({"input_ids": [PROMPTS[3]]}, "tuned")["logits"]
    with load(out, threads=1, batch_invariant=False) as model:
        tiny.assert_matches(tuned, model.run({"input_ids": [PROMPTS[3]]}, "tuned")["logits"])


def test_a_slot_keeps_its_sign_whichever_op_multiplies_by_its_factors():
    a, b, x = (np.float32(tiny.ids(4, 4, seed=seed)) for seed in range(3))
    model = onnx.parser.parse_model("""
        <ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]>
        slot (float[4, 4] x, float[4, 4] a, float[4, 4] b) => (float[4, 4] y) {
            down = com.microsoft.FusedMatMul<transB = 1>(x, a)
            y = MatMul(down, b)
        }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (a, b), "ab"))
    model = Model.FromString(model.SerializeToString())
    add_fillers(model.graph)
    (y,) = open_session(model.SerializeToString(), 1).run(None, {"x": x})
    tiny.assert_matches(y, x @ a.T @ b)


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


def test_a_product_that_sees_each_rows_tokens(compiled):
    with compiled(Grouped(), (torch.tensor(tiny.ids()),), precision="int8") as model:
        assert model.engine.stepper.schedule.sensitivity == Sensitivity.ROW
        assert_same_bits(model)
