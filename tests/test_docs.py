"""The manual's commands and snippets run, and its links lead somewhere.

A page's blocks run in order, in a folder that holds the built-in model's bundle. A block marked
title="sketch" needs something that a test does not have, such as a user's files or other hosts.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import lora_graph
from lora_graph import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    lora_graph.compile(out=(out := tmp_path_factory.mktemp("docs") / "bundle"))
    return out


def run_command(line):
    match shlex.split(line, comments=True):
        case ["lora-graph", *arguments]:
            assert cli.main(arguments) == 0, line
        case ["python", "-m", "lora_graph.export", *arguments]:
            assert cli.main(["export", *arguments]) == 0, line
        case ["echo", text, ">", file]:
            Path(file).write_text(text)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case [] | ["source", ".venv/bin/activate"]:
            pass
        case _:
            pytest.fail(f'No test can run `{line}`. Mark its block with title="sketch".')


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_page_runs(page, bundle, tmp_path, monkeypatch):
    shutil.copytree(bundle, tmp_path / "bundle")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_and_sketched_options_exist(page, capsys):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
            ]
    for command, rest in re.findall(
        r"lora-graph (export|verify|refit|generate|serve|inspect) ([^`\n]*)", text
    ):
        assert cli.main([command, "--help"]) == 0
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(
            re.findall(r"--[a-z-]+", capsys.readouterr().out)
        )
