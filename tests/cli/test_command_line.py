"""The command line as a process: what it imports, prints and exits with."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import termios

import pytest

from lora_graph.cli import COMMANDS, main
from lora_graph.manifest import Manifest

HEAVY = ["torch", "transformers", "onnx", "onnxruntime"]


def python(*words, **options):
    options = {"capture_output": "stdout" not in options, "text": True, "timeout": 300} | options
    return subprocess.run([sys.executable, *map(str, words)], **options)


def without(packages, *commands):
    """Run the commands in one process that cannot import `packages`; gives their statuses."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
        "from lora_graph.cli import main\n"
        f"print([main(words) for words in {[list(map(str, words)) for words in commands]!r}])"
    )
    result = python("-c", script)
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = python("-m", "lora_graph.export", "--ranks", "2", cwd=folder, env=offline)
    return folder / "bundle", result


def test_the_first_command_reports_briefly_and_suggests_one_that_works(first_run, monkeypatch):
    bundle, result = first_run
    assert (result.returncode, result.stderr) == (0, "")
    for fact in ["130 vocabulary rows", "129 vocabulary rows", "11 folded", "5 all-reduces"]:
        assert fact in result.stdout
    for fact in ["1 all-gather", "whole graph", "per token", "largest error", "adapter's effect"]:
        assert fact in result.stdout
    *lines, last = result.stdout.splitlines()
    assert len(lines) < 15
    monkeypatch.chdir(bundle.parent)
    assert main(shlex.split(last.removeprefix("Try: lora-graph"))) == 0


def test_help_inspect_and_refusals_import_nothing_heavy(first_run, tmp_path):
    bundle, _ = first_run
    (tmp_path / "notes.txt").write_text("mine")
    fine = [["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)]
    fine.append(["inspect", bundle, "--html", tmp_path / "page.html"])
    refused = [
        [],
        ["export", "--ranks", "0"],
        ["export", "--ranks", "two"],
        ["export", "--vocab-layout", "10,x"],
        ["export", "--vocab-layout", "10,10", "--ranks", "3"],
        ["export", "--keep-adapter", "nameless"],
        ["export", "--keep-adapter", "a=x", "--keep-adapter", "a=y"],
        ["export", "--model", tmp_path / "absent"],
        ["export", "--out", tmp_path],
        ["verify", tmp_path],
        ["verify", bundle, "--prompts", tmp_path / "absent.txt"],
        ["verify", bundle, "--chat"],
        ["inspect", tmp_path],
        ["inspect", bundle, "--html", tmp_path / "absent" / "page.html"],
        ["inspect", bundle, "--html", bundle / "manifest.json"],
    ]
    statuses, errors = without(HEAVY, *fine, *refused)
    assert statuses == [0] * len(fine) + [2] * len(refused)
    assert "not installed" not in errors


def test_a_serving_host_verifies_and_says_what_it_cannot_do(first_run, tmp_path):
    bundle, _ = first_run
    unverified = tmp_path / "unverified"
    assert main(["export", "--no-verify", "--out", str(unverified)]) == 0
    (tmp_path / "prompts.txt").write_text("Hello")
    statuses, errors = without(
        ["torch", "transformers", "onnx", "peft", "huggingface_hub"],
        ["verify", bundle],
        ["verify", unverified],
        ["verify", bundle, "--prompts", tmp_path / "prompts.txt"],
        ["export", "--out", tmp_path / "new"],
    )
    assert statuses == [0, 2, 2, 2]
    assert errors.count("not installed") == len(errors.splitlines()) == 3
    assert not (tmp_path / "new").exists()


def test_a_dry_run_gives_the_plan_of_the_export_and_writes_nothing(first_run, tmp_path, capsys):
    bundle, _ = first_run
    assert main(["export", "--dry-run", "--json", "--out", str(tmp_path / "plan")]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert main(["inspect", str(bundle), "--json"]) == 0
    real = json.loads(capsys.readouterr().out)
    for key in ["ranks", "shards", "adapters_folded", "collectives", "traffic", "replicated"]:
        assert plan[key] == real[key]
    assert (plan["verified"], real["verified"]) == (False, True)
    sizes = [(bundle / f"rank{rank}" / "weights").stat().st_size for rank in (0, 1)]
    assert [shard["bytes"] for shard in plan["shards"]] == sizes
    assert list(tmp_path.iterdir()) == []


def test_slow_work_shows_progress_on_a_terminal_only():
    script = (
        "import time; from lora_graph.progress import progress\n"
        "for _ in progress('Working', range(3), delay=0): time.sleep(0.01)"
    )
    assert python("-c", script).stderr == ""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    python("-c", script, stdout=terminal, stderr=terminal)
    assert b"Working" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_a_layout_sets_the_rank_count(tmp_path, capsys):
    assert main(["export", "--dry-run", "--vocab-layout", "200, 64,8"]) == 0
    report = capsys.readouterr().out
    assert "3 ranks" in report
    assert "59 vocabulary rows (ids 200 to 258) and 5 of padding" in report
    assert "0 vocabulary rows and 8 of padding" in report


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_an_export_cleanly(first_run, number):
    bundle, _ = first_run
    before = Manifest.read(bundle)
    script = (
        "import sys, time, lora_graph\n"
        "from pathlib import Path\n"
        "from lora_graph.cli import main\n"
        "from lora_graph.export.destination import staging\n"
        "def slow_compile(model, out, **options):\n"
        "    with staging(out, 0):\n"
        "        print(flush=True)\n"
        "        time.sleep(100)\n"
        "lora_graph.compile = slow_compile\n"
        "sys.exit(main())"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, "export", "--out", bundle],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        assert len(list(bundle.parent.iterdir())) == 2
        process.send_signal(number)
        assert process.communicate(timeout=60)[1] == "lora-graph: Interrupted.\n"
    assert process.returncode == 128 + number
    assert list(bundle.parent.iterdir()) == [bundle]
    assert Manifest.read(bundle) == before


def test_a_closed_pipe_is_silent_and_a_full_disk_is_one_message(first_run):
    bundle, _ = first_run
    reader, writer = os.pipe()
    os.close(reader)
    closed = python("-m", "lora_graph", "inspect", bundle, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, "")
    with open("/dev/full", "w") as device:  # noqa: PTH123
        full = python("-m", "lora_graph", "inspect", bundle, stdout=device, stderr=subprocess.PIPE)
    assert full.returncode == 2
    assert full.stderr == (
        "lora-graph: No space left on device. Free some space, or write to another disk.\n"
    )
