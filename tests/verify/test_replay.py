"""`lora-graph verify` on a finished bundle: checksums first, and numbers where those agree."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import breakages
import numpy as np
import onnx
import pytest
import tiny
import xxhash

import lora_graph
from lora_graph import VerificationError
from lora_graph.cli import main
from lora_graph.export.bundle import list_files
from lora_graph.manifest import Manifest
from lora_graph.runtime import load
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.graphs import check_collectives
from lora_graph.verify.replay import check_loaded

ATTENTION, MLP = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def model():
    return tiny.adapt(tiny.model(attention_bias=True, mlp_bias=True, vocab_size=2000))


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay") / "bundle"
    lora_graph.compile(model, out=folder)
    return folder


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "bundle")


@pytest.fixture
def verify(capsys):
    def run(bundle, status, *options):
        assert main(["verify", str(bundle), *options]) == status
        out, err = capsys.readouterr()
        assert (out if status else err) == ""
        return err if status else out

    return run


def weight(bundle, rank, name):
    """Its values, in the file."""
    (found,) = [w for w in Manifest.read(bundle).shards[rank].weights if w.name == name]
    path = bundle / f"rank{rank}" / "weights"
    return np.memmap(path, np.float32, "r+", found.offset, found.size // 4)


def reseal(bundle):
    """Make every checksum agree, as if the export itself had gone wrong."""
    manifest = Manifest.read(bundle)
    for rank, shard in enumerate(manifest.shards):
        data = (bundle / f"rank{rank}" / "weights").read_bytes()
        for entry in shard.weights:
            entry.checksum = xxhash.xxh3_64_hexdigest(data[entry.offset :][: entry.size])
    list_files(bundle, manifest)


def test_a_sound_bundle_passes_and_is_left_as_it_was(bundle, verify):
    before = {path: path.read_bytes() for path in bundle.rglob("*") if path.is_file()}
    assert verify(bundle, 0).startswith(f"{bundle}: verified")
    result = json.loads(verify(bundle, 0, "--json"))
    assert result["ranks"] == [0, 1]
    assert result["probes"] == 4
    assert result["error"] < 1e-5
    assert result["limit"] == pytest.approx(1e-4, rel=0.01)
    assert before == {path: path.read_bytes() for path in bundle.rglob("*") if path.is_file()}


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_one_changed_value_is_named_by_its_checksum_and_by_its_numbers(bundle, verify, value):
    weight(bundle, 1, f"{MLP}.weight")[7] = value
    assert f"{MLP}.weight on rank 1" in verify(bundle, 1)
    reseal(bundle)
    assert f"first module that differs is {MLP}, after {ATTENTION}" in verify(bundle, 1)


def test_a_doubled_bias(bundle, verify):
    for rank in (0, 1):
        weight(bundle, rank, f"{ATTENTION}.bias")[:] *= 2
    assert f"{ATTENTION}.bias on rank 0" in verify(bundle, 1)
    reseal(bundle)
    assert f"after {ATTENTION} agreed" in verify(bundle, 1)


def test_a_lost_adapter(model, bundle, verify, tmp_path):
    lost = tmp_path / "lost"
    lora_graph.compile(model, out=lost, passes=breakages.lost_adapter(), verify=False)
    for rank, shard in enumerate(Manifest.read(bundle).shards):
        for entry in shard.weights:
            weight(bundle, rank, entry.name)[:] = weight(lost, rank, entry.name)
    assert "model.layers.0.self_attn" in verify(bundle, 1)
    reseal(bundle)
    assert f"first module that differs is {ATTENTION}" in verify(bundle, 1)


def test_one_wrong_logit_shows_in_the_small_record(bundle, verify):
    assert (bundle / "probes.safetensors").stat().st_size < 250_000
    weight(bundle, 1, "lm_head.weight").reshape(1000, -1)[500] *= 1.05
    reseal(bundle)
    assert "near id 1500, on rank 1" in verify(bundle, 1)


def test_a_weight_that_only_the_second_rank_has_wrong_after_the_last_sum(bundle, verify):
    weight(bundle, 1, "model.norm.weight")[:] *= 1.01
    reseal(bundle)
    assert "on rank 1" in verify(bundle, 1)


def test_a_collective_dropped_from_the_manifest(bundle, verify):
    manifest = Manifest.read(bundle)
    manifest.schedule[1].collective = None
    manifest.write(bundle)
    assert "stages do not run" in verify(bundle, 1)


def test_a_collective_dropped_from_model_onnx(bundle, verify):
    path = bundle / "rank1" / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    node = [node for node in model.graph.node if node.op_type == "AllReduce"][1]
    node.op_type, node.domain = "Identity", ""
    path.write_bytes(model.SerializeToString())
    assert str(path) in verify(bundle, 1)
    reseal(bundle)
    with pytest.raises(VerificationError, match=f"rank 1's model.onnx .* of {ATTENTION}"):
        check_collectives(Bundle(bundle))


def test_a_stage_that_leaves_out_its_ranks_term(bundle, verify):
    path = bundle / "rank1" / "stage1.onnx"
    model = onnx.load(path, load_external_data=False)
    term = Manifest.read(bundle).collectives[1].input
    (last,) = [node for node in model.graph.node if term in node.output]
    last.output[0] = "unsent"
    model.graph.node.append(onnx.helper.make_node("Sub", ["unsent", "unsent"], [term]))
    path.write_bytes(model.SerializeToString())
    assert str(path) in verify(bundle, 1)
    reseal(bundle)
    assert f"first module that differs is {ATTENTION}" in verify(bundle, 1)


@pytest.mark.parametrize("name", ["probes.safetensors", "rank1/weights", "rank0/stage2.onnx"])
def test_a_file_that_is_cut_short_or_missing(bundle, verify, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-10])
    assert name in verify(bundle, 1)
    (bundle / name).unlink()
    assert name in verify(bundle, 1)


def test_swapped_ranks(bundle, verify):
    (bundle / "rank0").rename(bundle / "aside")
    (bundle / "rank1").rename(bundle / "rank0")
    (bundle / "aside").rename(bundle / "rank1")
    assert "rank 1" in verify(bundle, 1)


def test_a_host_with_one_rank_checks_its_files_and_says_that_nothing_ran(bundle, verify):
    shutil.rmtree(bundle / "rank0")
    report = verify(bundle, 0)
    assert "checksums only" in report
    assert "--transport mpi" in report
    weight(bundle, 1, f"{MLP}.weight")[0] += 1
    assert "on rank 1" in verify(bundle, 1)
    shutil.rmtree(bundle / "rank1")
    assert "rank0" in verify(bundle, 1)


def test_under_mpi_each_host_has_only_its_own_rank(bundle, tmp_path):
    hosts = []
    for rank in (0, 1):
        others = shutil.ignore_patterns(f"rank{1 - rank}")
        hosts.append(shutil.copytree(bundle, tmp_path / f"host{rank}", ignore=others))

    def run():
        verify = [sys.executable, "-m", "lora_graph", "verify", "--transport", "mpi"]
        mpiexec = Path(sys.executable).with_name("mpiexec")
        command = [mpiexec, "-n", "1", *verify, hosts[0], ":", "-n", "1", *verify, hosts[1]]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    passed = run()
    assert passed.returncode == 0, passed.stderr
    assert passed.stdout.count("4 stored probes") == 1
    weight(hosts[1], 1, f"{MLP}.weight")[0] += 1
    failed = run()
    assert failed.returncode == 1
    assert failed.stderr.count(f"{MLP}.weight on rank 1") == 1


def test_check_loaded_refuses_wrong_numbers(bundle):
    with load(bundle) as model:
        assert check_loaded(model)
    weight(bundle, 0, f"{MLP}.weight")[:50] += 0.1
    with load(bundle) as model, pytest.raises(VerificationError, match="one row"):
        check_loaded(model)


def test_an_unverified_bundle_is_compared_with_its_sources(tmp_path, verify):
    bundle = tmp_path / "bundle"
    lora_graph.compile(out=bundle, verify=False)
    with load(bundle) as model:
        assert not check_loaded(model)
    assert "compared with its sources" in verify(bundle, 0)
    weight(bundle, 1, "blocks.1.down.weight")[:20] += 0.1
    reseal(bundle)
    assert "first module that differs is blocks.1.down" in verify(bundle, 1)
