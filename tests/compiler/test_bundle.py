"""What an export leaves on disk."""

import errno
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from torch import nn

import lora_graph
from lora_graph import InputError
from lora_graph.export import destination
from lora_graph.manifest import Manifest
from lora_graph.runtime import load

ROOT = Path(__file__).parents[2]


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }


def export(out, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    return lora_graph.compile(model, torch.zeros(2, 3, dtype=torch.long), out=out, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    export(out := tmp_path_factory.mktemp("export") / "bundle", ranks=4)
    return out


@pytest.fixture
def bundle(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "bundle"))


def test_a_rank_s_model_has_its_collectives_and_no_lora_product(tmp_path):
    manifest = lora_graph.compile(tiny.adapt(tiny.model()), ranks=2, out=tmp_path / "bundle")
    for path in (tmp_path / "bundle").glob("rank*/*.onnx"):
        onnx.checker.check_model(path)
    graph = onnx.load(tmp_path / "bundle/rank0/model.onnx").graph
    kinds = [node.op_type for node in graph.node]
    assert (kinds.count("AllReduce"), kinds.count("AllGather")) == (5, 1)
    assert kinds.count("FusedMatMul") == 2 * 4 + 1
    assert kinds.count("GroupQueryAttention") == 2 and "RotaryEmbedding" not in kinds
    gather = graph.node[kinds.index("AllGather")]
    assert gather.domain == "com.microsoft"
    assert {attribute.name: attribute.i for attribute in gather.attribute} == {
        "axis": 2,
        "group_size": 2,
    }
    assert "model.layers.0.self_attn.q_proj+k_proj+v_proj.weight" in {
        x.name for x in graph.initializer
    }
    assert len(manifest.folded) == 14


def test_exporting_over_a_bundle_leaves_nothing_of_it(bundle, tmp_path_factory):
    export(bundle, ranks=2)
    export(fresh := tmp_path_factory.mktemp("fresh") / "bundle", ranks=2)
    assert contents(bundle) == contents(fresh)
    assert list(bundle.parent.iterdir()) == [bundle]


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_export_leaves_the_old_bundle_whole(bundle, monkeypatch, fault):
    def fail(*_):
        raise fault

    before = contents(bundle.parent)
    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(type(fault)):
        export(bundle)
    assert contents(bundle.parent) == before


def test_folders_are_swapped_where_the_system_cannot_exchange_them(bundle, monkeypatch):
    monkeypatch.setattr(destination.ctypes, "CDLL", lambda _: None)
    export(bundle, ranks=1)
    assert Manifest.read(bundle).ranks == 1
    assert list(bundle.parent.iterdir()) == [bundle]


def test_a_killed_export_s_folder_is_removed_and_a_running_one_s_is_not(bundle):
    (killed := bundle.with_name(".bundle.lora-graph-0000")).mkdir()
    with pytest.raises(KeyboardInterrupt), destination.staging(bundle, 0) as running:
        export(bundle)
        assert running.exists() and not killed.exists()
        raise KeyboardInterrupt


def test_a_bundle_too_large_for_the_disk_is_refused_before_it_is_written(tmp_path):
    with (
        pytest.raises(InputError, match="Free some space"),
        destination.staging(tmp_path / "b", 1 << 60),
    ):
        pass


@pytest.mark.parametrize("stranger", ["notes.txt", "rank1/notes.txt", "manifest.json"])
def test_a_folder_that_holds_anything_else_is_refused(bundle, stranger):
    (bundle / stranger).write_text("{}")
    before = contents(bundle.parent)
    with pytest.raises(InputError, match=f"holds .*{stranger}"):
        export(bundle)
    assert contents(bundle.parent) == before


def test_a_file_or_the_working_directory_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="working directory"):
        export(".")
    Path("file").touch()
    with pytest.raises(InputError, match="is a file"):
        export("file/bundle")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "from 1 to 256"),
        ({"ranks": 10**6}, "from 1 to 256"),
        ({"precision": "int3"}, "Use one of fp32"),
        ({"vocab_layout": [50]}, "one width for each rank"),
        ({"vocab_layout": [50, 0]}, "at least 1"),
        ({"vocab_layout": [20, 20]}, "stores 40 rows, but the vocabulary has 50"),
        ({"vocab_layout": [20, 10**9]}, "Pad less"),
        ({"dynamic_axes": {"x": [0]}}, r"the inputs are input \[2, 3\]"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(tmp_path / "new/bundle", **options)
    assert not list(tmp_path.iterdir())


def test_a_rank_past_2_gb_loads_after_it_is_moved(tmp_path):
    rows, ends = 620_000, [0, 1, -2, -1]
    # numpy's zeros take no memory until they are written.
    table = torch.from_numpy(np.zeros((rows, 1024), np.float32))
    table[ends] = torch.randn(4, 1024)
    model = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Linear(1024, 4))
    ids = torch.tensor([ends, ends]) % rows
    try:
        manifest = lora_graph.compile(model, ids, ranks=1, out=tmp_path / "bundle", verify=False)
        assert manifest.shards[0].weights[-1].offset > 2.5e9
        with load((tmp_path / "bundle").rename(tmp_path / "moved"), threads=1) as moved:
            tiny.assert_matches(moved.run({"input": ids.numpy()})["output"], model(ids))
    finally:
        shutil.rmtree(tmp_path)


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        p.parent.relative_to(ROOT)
        for top in ("lora_graph", "export", "models", "passes")
        for p in (ROOT / top).rglob("__init__.py")
    ]
    found = {".".join(dict.fromkeys(("lora_graph", *folder.parts))) for folder in folders}
    assert set(listed) == found
