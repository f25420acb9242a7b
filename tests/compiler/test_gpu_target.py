"""`target="gpu"`, as far as a machine with no GPU can check it."""

import numpy as np
import onnx
import pytest
import tiny
import torch
from torch import nn

import lora_graph
from lora_graph import InputError, VerificationError
from lora_graph.nn import gated_scan
from lora_graph.runtime import load
from lora_graph.runtime.engine.step import Row, Step
from lora_graph.runtime.execute import gpus
from lora_graph.runtime.execute.providers import Provider


def export(model, out, *example, **options):
    return lora_graph.compile(model, *example, out=out, target="gpu", **{"ranks": 1} | options)


def scaled(**factors):
    model = tiny.model(num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        parameter.data *= factors.get(name.split(".")[-2], 1)
    return model


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("gpu"), tiny.model(num_hidden_layers=1)
    saved = tiny.save(base, folder / "base", tiny.tokenizer())
    export(str(saved), folder / "bundle", ranks=3, precision="int4")
    return folder


def test_it_holds_only_operators_that_gpus_have(three_ranks):
    onnx.checker.check_model(file := three_ranks / "bundle/rank1/model.onnx")
    kinds = {node.op_type for node in onnx.load(file, load_external_data=False).graph.node}
    assert {"MatMulNBits", "GroupQueryAttention"} <= kinds
    assert not kinds & {"FusedMatMul", "MatMulIntegerToFloat", "QGemm", "Scan", "Sin", "Cos"}


def test_refit_keeps_the_target(three_ranks, tmp_path):
    tuned = tiny.adapt(tiny.model(num_hidden_layers=1))
    adapter = tiny.save(tuned, tmp_path / "adapter", base=three_ranks / "base")
    manifest = lora_graph.refit(three_ranks / "bundle", adapter=adapter, out=tmp_path / "new")
    assert manifest.target == "gpu" and manifest.verdict and "device-best.onnx" in manifest.files


def test_a_step_that_the_kernel_cannot_take_runs_in_pieces(three_ranks):
    """Here no row is longer than the step, which the kernel would take for a first step."""
    model, ids = load(three_ranks / "bundle"), tiny.ids(2, 5).tolist()
    runner, expected = model.runner, [model.logits(row, 5) for row in ids]
    for runner.ranks.widest_step in (None, 2):
        pool = runner.new_pool(2, 8)
        runner.run(pool, Step([Row(0, ids[1][:2], [])], 1), ("logits",))
        step = Step([Row(0, ids[0], [4, 0, 3]), Row(2, ids[1][2:4], [1])])
        logits = runner.run(pool, step, ("logits",))["logits"]
        tiny.assert_matches(logits[0], expected[0][[4, 0, 3]], 1e-2)
        tiny.assert_matches(logits[1, 0], expected[1][3], 1e-2)


def test_an_mlp_that_outgrows_fp16_is_kept_right(tmp_path):
    model, peaks = scaled(up_proj=1000, gate_proj=1000), []
    down = model.model.layers[0].mlp.down_proj
    with down.register_forward_hook(lambda _, x, y: peaks.extend([x[0].max(), y.max()])):
        expected = tiny.logits(model, tiny.ids())
    assert min(peaks) > 65504
    export(model, tmp_path / "bundle", precision="fp16")
    actual = load(tmp_path / "bundle").run({"input_ids": tiny.ids()})["logits"]
    tiny.assert_matches(actual, expected, 1e-2)


@pytest.mark.parametrize("name", ["v_proj", "o_proj", "up_proj"])
def test_any_other_overflow_is_refused(tmp_path, name):
    with pytest.raises(VerificationError, match="--precision fp32"):
        export(scaled(**{name: 1.5e5}), tmp_path / "bundle", precision="fp16")


class Waves(nn.Module):
    def forward(self, angles, a, b):
        return {"sin": angles.sin(), "cos": angles.cos(), "scan": gated_scan(a, b)}


def test_sines_and_scans_need_no_kernel_of_their_own(tmp_path):
    random = np.random.default_rng(0)
    angles = random.uniform(-1, 1, (2, 40, 6)) * 10.0 ** np.arange(6) * 5
    gates = random.uniform(-1.1, 1.1, (2, 40, 6)) * (random.random((2, 40, 6)) > 0.1)
    given = {"angles": angles, "a": gates, "b": random.normal(size=(2, 40, 6))}
    given = {name: torch.tensor(x, dtype=torch.float32) for name, x in given.items()}
    export(Waves(), tmp_path / "bundle", given, verify=False)
    for name, actual in load(tmp_path / "bundle").run(given).items():
        tiny.assert_matches(actual, Waves()(**given)[name], 2e-6)


def test_cuda_refuses_what_it_cannot_hold(three_ranks, monkeypatch):
    monkeypatch.setattr(gpus, "_cuda_memories", lambda: [1 << 30, 1 << 10])
    on_rank = [gpus.on_device(Provider(gpus.CUDA), place) for place in range(3)]
    on_rank[0].check_room(1 << 20)
    with pytest.raises(InputError, match=r"Device 1 .* too little memory"):
        on_rank[1].check_room(1 << 20)
    with pytest.raises(InputError, match=r"no device 2 .*it has 2.*device_id=0"):
        on_rank[2].check_room(1 << 20)
    manifest = load(three_ranks / "bundle").manifest
    on_rank[0].check_bundle(manifest)
    manifest.shards[0].states[0].dtype = "float32"
    with pytest.raises(InputError, match="--precision fp16"):
        on_rank[0].check_bundle(manifest)


def test_what_cannot_work_is_refused(three_ranks, tmp_path):
    with pytest.raises(InputError, match="cpu, gpu"):
        lora_graph.compile(out=tmp_path / "bundle", target="tpu")
    with pytest.raises(InputError, match="same bits"):
        load(three_ranks / "bundle", batch_invariant=True)
