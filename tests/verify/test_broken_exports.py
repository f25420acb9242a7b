"""A broken pipeline fails by its numbers, with every checksum in order, and writes nothing."""

import breakages
import pytest
import tiny

import lora_graph
from lora_graph import VerificationError

ATTENTION, MLP = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"
BREAKAGES = {
    "weight": lambda: breakages.changed_weight(f"{MLP}.weight", lambda w: w[:, :100].neg_()),
    "nan": lambda: breakages.poisoned(MLP),
    "collective": lambda: breakages.dropped_collective(ATTENTION),
    "bias": lambda: breakages.doubled_bias(ATTENTION),
    "adapter": breakages.lost_adapter,
}


@pytest.fixture(scope="module")
def model():
    return tiny.adapt(tiny.model(attention_bias=True, mlp_bias=True))


def failure(model, folder, passes, **options):
    with pytest.raises(VerificationError) as raised:
        lora_graph.compile(model, out=folder / "bundle", passes=passes, **options)
    assert raised.value.exit_status == 1
    assert list(folder.iterdir()) == []
    return str(raised.value)


@pytest.mark.parametrize(
    ("breakage", "expected"),
    [
        ("weight", f"differs is {MLP}, after {ATTENTION} agreed"),
        ("nan", f"differs is {MLP}, after {ATTENTION} agreed"),
        ("collective", f"differs is {MLP}, after model.embed_tokens agreed"),
        ("bias", f"differs is {MLP}, after {ATTENTION} agreed"),  # It is added after the sum.
        ("adapter", f"differs is {ATTENTION}, after model.embed_tokens agreed"),
    ],
)
def test_fp32_names_the_first_module_that_differs(model, tmp_path, breakage, expected):
    assert expected in failure(model, tmp_path, BREAKAGES[breakage]())


def test_one_wrong_logit_names_its_id_and_rank(model, tmp_path):
    passes = breakages.changed_weight("lm_head.weight", lambda weight: weight[100].mul_(1.01))
    message = failure(model, tmp_path, passes)
    assert "the fault comes after it" in message
    assert "at id 100, on rank 1" in message
