"""A broken pipeline fails by its numbers, with every checksum in order, and writes nothing."""

import re

import breakages
import numpy as np
import pytest
import tiny
import torch

import lora_graph
from lora_graph import VerificationError
from lora_graph.weights import writer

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


def test_a_fault_in_one_of_two_parallel_branches_is_named(tmp_path):
    mlp = "gpt_neox.layers.0.mlp"
    passes = breakages.changed_weight(f"{mlp}.dense_h_to_4h.weight", lambda w: w.mul_(1.1))
    assert f"differs is {mlp}.dense_4h_to_h" in failure(tiny.model("gpt_neox"), tmp_path, passes)


@pytest.mark.parametrize("window", [32, 250])
def test_a_window_that_the_model_does_not_have_fails(tmp_path, window):
    model = tiny.model(num_hidden_layers=1, max_position_embeddings=1024)
    assert "layers.0.self_attn" in failure(model, tmp_path, breakages.windowed(window))


def test_one_wrong_logit_names_its_id_and_rank(model, tmp_path):
    passes = breakages.changed_weight("lm_head.weight", lambda weight: weight[100].mul_(1.01))
    message = failure(model, tmp_path, passes)
    assert "differs is lm_head" in message
    assert "at id 100, on rank 1" in message


@pytest.mark.parametrize("breakage", ["weight", "collective", "adapter"])
def test_int4_is_no_cover_for_a_fault(model, tmp_path, breakage):
    failure(model, tmp_path, BREAKAGES[breakage](), precision="int4")


def test_a_fault_smaller_than_int4s_own_error_fails(model, tmp_path):
    sound = lora_graph.compile(model, out=tmp_path / "sound", precision="int4").verdict
    assert sound.graph_error < sound.graph_limit == 1e-4
    assert sound.adapter_slope == pytest.approx(1, abs=0.02)

    passes = breakages.changed_weight(f"{ATTENTION}.bias", lambda bias: bias.mul_(1.01))
    with pytest.raises(VerificationError, match=f"differs is {MLP}") as raised:
        lora_graph.compile(model, out=tmp_path / "broken", passes=passes, precision="int4")
    assert float(re.search(r"error is ([\d.]+)", str(raised.value))[1]) < sound.rms_error / 10


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(("part", "factor"), [("scales", 4), ("balance", 100), ("balance", 1e-6)])
def test_a_stored_value_that_rounding_cannot_explain_fails(
    model, tmp_path, monkeypatch, precision, part, factor
):
    def damaging(files, write=writer.write):
        ranges = write(files)
        file, weights = next(iter(ranges.items()))
        (place,) = (x for x in weights if x.name == f"{MLP}.weight.{part}")
        np.memmap(file, np.float32, "r+", place.offset, 4)[:] *= factor
        return ranges

    monkeypatch.setattr(writer, "write", damaging)
    message = failure(model, tmp_path, None, precision=precision)
    assert f"{MLP}.weight on rank 0 is further from the model's" in message


def test_a_column_that_is_small_but_for_one_row_is_no_fault(tmp_path):
    """flan-T5 has such columns. Their balance leaves that row's other weights little precision."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 512, bias=False)
    layer.weight.data[:, ::16] /= 100
    layer.weight.data[100, ::16] = torch.randn(16) / 4
    inputs, options = (torch.randn(2, 256),), {"ranks": 1, "precision": "int4"}
    assert (
        lora_graph.compile(layer, inputs, out=tmp_path / "b", **options).verdict.graph_error < 1e-4
    )


def test_a_dropped_collective_fails_however_little_it_changes(tmp_path):
    quiet = tiny.model(num_hidden_layers=1)
    quiet.get_submodule(ATTENTION).weight.data *= 1e-3
    message = failure(quiet, tmp_path, breakages.dropped_collective(ATTENTION), precision="int8")
    assert f"differs is {MLP}" in message


def test_a_lost_adapter_that_is_inside_the_error_limit_fails_by_its_slope(tmp_path):
    faint = tiny.adapt(tiny.model(num_hidden_layers=1), lora_alpha=64 * 2e-5)
    assert "did not survive" in failure(faint, tmp_path, breakages.lost_adapter())


def test_an_adapter_that_rounding_takes_out_again_fails_by_its_slope(tmp_path):
    faint = tiny.adapt(tiny.model(num_hidden_layers=1).half().float(), lora_alpha=64 * 2e-5)
    assert "did not survive" in failure(faint, tmp_path, None, precision="fp16")


def test_a_model_that_is_itself_nan_is_not_verified(tmp_path):
    broken = tiny.model(num_hidden_layers=1)
    broken.model.norm.weight.data[3] = torch.nan
    assert "itself gives no finite output" in failure(broken, tmp_path, None)
