"""What a release stored must open, whole, in every later one. Never regenerate tests/formats."""

import json
from pathlib import Path

import pytest

import lora_graph
from lora_graph import cli
from lora_graph.manifest.bundle import FORMAT_VERSION
from lora_graph.runtime import load

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_bundle_verifies_generates_and_takes_a_stored_adapter(version, tmp_path):
    stored = FORMATS / str(version)
    expected = json.loads((stored / "tokens.json").read_text())
    assert cli.main(["verify", str(stored / "bundle")]) == 0
    with load(stored / "bundle", threads=1) as model:
        assert model.generate([expected["prompt"]], max_new_tokens=8) == [expected["base"]]
    lora_graph.refit(stored / "bundle", adapter=stored / "adapter", out=tmp_path / "refitted")
    with load(tmp_path / "refitted", threads=1) as model:
        assert model.generate([expected["prompt"]], max_new_tokens=8) == [expected["adapted"]]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_bundle_of_integers_verifies_and_is_refitted_under_its_own_graphs(
    version, tmp_path, capsys
):
    stored = FORMATS / str(version)
    assert cli.main(["verify", str(stored / "int4-bundle")]) == 0
    manifest = lora_graph.refit(
        stored / "int4-bundle", adapter=stored / "adapter", out=tmp_path / "refitted"
    )
    assert manifest.verdict.adapter_slope == pytest.approx(1, abs=0.1)
    assert "afresh" not in capsys.readouterr().err
