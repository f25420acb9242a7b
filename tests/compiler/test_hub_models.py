"""benchmarks/hub_models.py runs the other models and rank counts."""

import shutil

import hub
import pytest

from lora_graph import cli


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # half a gigabyte each


@pytest.mark.parametrize(("name", "ranks"), list(zip(hub.GENERATORS, [4, 3], strict=True)))
def test_a_generator_gives_transformers_logits_and_text(name, ranks, folder, capsys):
    model = hub.adapted(name, folder / "adapter")
    *_, text = hub.check_generator(name, model, folder / "adapter", ranks, folder / "bundle")
    capsys.readouterr()
    options = ["--prompt", hub.TEXTS[0], "--max-new-tokens", "16"]
    assert cli.main(["generate", str(folder / "bundle"), *options]) == 0
    assert capsys.readouterr().out == f"{text}\n"


def test_an_encoder_matches_on_a_padded_batch(folder):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hub.adapted(name, folder / "adapter")
    manifest, _ = hub.check_encoder(name, model, folder / "adapter", 2, folder / "bundle")
    assert [collective.kind for collective in manifest.collectives].count("all_reduce") == 13
