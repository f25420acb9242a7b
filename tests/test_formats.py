"""What a release stored must open, whole, in every later one. Never regenerate tests/formats."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lora_graph
from lora_graph import cli
from lora_graph.manifest.bundle import FORMAT_VERSION
from lora_graph.runtime import load

FORMATS = Path(__file__).parent / "formats"
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_bundle_verifies_generates_and_takes_a_stored_adapter(version, tmp_path):
    stored = FORMATS / str(version)
    expected = json.loads((stored / "tokens.json").read_text())
    assert cli.main(["verify", str(stored / "bundle")]) == 0
    with load(stored / "bundle", threads=1) as model:
        assert model.generate([expected["prompt"]], max_new_tokens=8) == [expected["base"]]
    lora_graph.refit(stored / "bundle", adapter=stored / "adapter", out=tmp_path / "refitted")
    with load(tmp_path / "refitted", threads=1) as model:
        assert model.generate([expected["prompt"]], max_new_tokens=8) == [expected["adapted"]]


@pytest.mark.parametrize("version", VERSIONS)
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


def test_a_stored_llama_with_small_matrices_verifies_and_is_refitted(tmp_path, capsys):
    stored = FORMATS / "2" / "llama"
    assert cli.main(["verify", str(stored / "int4-bundle")]) == 0
    sources = {"model": stored / "base", "adapter": stored / "adapter"}
    manifest = lora_graph.refit(stored / "int4-bundle", out=tmp_path / "refitted", **sources)
    assert manifest.verdict.adapter_slope == pytest.approx(1, abs=0.1)
    assert "afresh" not in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int4"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_bundle_keeps_its_adapter_and_takes_more(version, precision, tmp_path, capsys):
    stored, adapter = FORMATS / str(version), FORMATS / "1" / "adapter"
    expected = json.loads((stored / "tokens.json").read_text())
    bundle = shutil.copytree(stored / f"kept-{precision}-bundle", tmp_path / "bundle")

    def logits(*adapters):
        with load(bundle, threads=1) as model:
            for name in adapters if precision == "fp32" else ():
                tokens = model.generate([expected["prompt"]] * 2, 8, adapter=name)
                assert tokens == [expected["adapted" if name else "base"]] * 2
            assert len(model.generate([[1], [2, 3]], 4, adapter=adapters[-1])[0]) == 4
            return [model.run({"input_ids": [expected["prompt"]]}, x)["logits"] for x in adapters]

    assert cli.main(["verify", str(bundle)]) == 0
    plain, tuned = logits(None, "tuned")
    assert not np.allclose(plain, tuned, atol=0.01)
    lora_graph.refit(bundle, keep_adapters={"again": adapter}, out=bundle)
    np.testing.assert_array_equal(logits(None, "tuned", "again"), [plain, tuned, tuned])
    lora_graph.refit(bundle, adapter=adapter, keep_adapters={"tuned": adapter}, out=bundle)
    assert cli.main(["verify", str(bundle)]) == 0
    assert "afresh" not in capsys.readouterr().err


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_bundle_takes_its_first_kept_adapter(version, tmp_path):
    stored = FORMATS / str(version)
    expected = json.loads((stored / "tokens.json").read_text())
    kept = {"tuned": FORMATS / "1" / "adapter"}
    lora_graph.refit(stored / "bundle", keep_adapters=kept, out=tmp_path / "bundle")
    with load(tmp_path / "bundle", threads=1) as model:
        assert model.generate([expected["prompt"]], 8, adapter="tuned") == [expected["adapted"]]
