"""The report and the page, from a manifest alone."""

import json
import shlex
from html.parser import HTMLParser

import pytest

from lora_graph import VocabLayout
from lora_graph.cli import main
from lora_graph.manifest import Manifest

HOSTILE = '<script src="x.js">&"\''


@pytest.fixture
def bundle(tmp_path):
    def collective(kind, module, width):
        names = {"input": "x", "output": "y", "dtype": "float32", "module": module}
        return {"kind": kind, "shape": ["batch", "seq", width], **names}

    collectives = [collective("all_reduce", f"layers.{n}.out", 64) for n in range(12)]
    collectives.append(collective("all_gather", HOSTILE, 50))
    names = [f"layers.{n}.{name}" for n in range(12) for name in ("out.weight", "mix.weight")]
    weights = [
        [{"name": name, "offset": 0, "size": 1000, "checksum": str(rank)} for name in names]
        for rank in (0, 1)
    ]
    replicated = [
        {"name": f"layers.{n}.mix.weight", "size": 1000, "reason": f"layers.{n}.fft has no rule"}
        for n in range(12)
    ]
    folder = tmp_path / "it's a $bundle"
    folder.mkdir()
    Manifest(
        export_id="id",
        entry="forward",
        ranks=2,
        precision="fp32",
        vocab_layout=VocabLayout([50, 50], 99),
        inputs=[],
        outputs=[],
        schedule=[{"file": "stage.onnx", "collective": c} for c in collectives],
        shards=[{"weights": held, "weights_size": 24_000} for held in weights],
        model={"kind": "folder", "name": HOSTILE},
        replicated=replicated,
        notes=[HOSTILE],
    ).write(folder)
    return folder


def test_inspect_groups_layers_and_quotes_the_next_command(bundle, capsys):
    assert main(["inspect", str(bundle)]) == 0
    report = capsys.readouterr().out
    assert "24.0 kB   49 vocabulary rows (ids 50 to 98) and 1 of padding" in report
    assert "12 all-reduces, 1 all-gather" in report
    assert "12.0 kB in layers.*.mix.weight (12): layers.*.fft has no rule" in report
    assert shlex.split(report.splitlines()[-1])[:4] == [
        "Try:",
        "lora-graph",
        "inspect",
        str(bundle),
    ]


def test_traffic_is_what_a_rank_puts_in_for_one_token(bundle, capsys):
    assert main(["inspect", str(bundle), "--json"]) == 0
    traffic = json.loads(capsys.readouterr().out)["traffic"]
    assert (traffic["all_reduce"], traffic["all_gather"]) == (12 * 64 * 4, 50 * 4)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_each_rank_loads_nothing_and_keeps_names_as_text(bundle, tmp_path):
    assert main(["inspect", str(bundle), "--html", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.text.count(HOSTILE) == 4  # the title, the heading, the note and the module
    for fact in ["Rank 0", "Rank 1", "layers.*.out.weight", "in each of 12 layers"]:
        assert fact in page.text
