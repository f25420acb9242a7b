"""Train on two processes, export at three ranks, and serve what was learnt."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from lora_graph.cli import main
from lora_graph.manifest import Manifest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune.py")
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
# The threads of a group that outlives its end abort the process now and then, as Python exits.
CHECKING_THE_GROUP_ENDS = f"""
import runpy, weakref, torch.distributed as dist

def destroy(original=dist.destroy_process_group):
    group = weakref.ref(dist.group.WORLD)
    original()
    assert group() is None

dist.destroy_process_group = destroy
runpy.run_path({EXAMPLE!r})
"""


def losses(output):
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]


def test_finetune_then_export_at_another_rank_count(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    Path("checked.py").write_text(CHECKING_THE_GROUP_ENDS)
    command = [sys.executable, *TORCHRUN.split(), "checked.py", "adapter"]
    two = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)
    assert two.returncode == 0, two.stderr

    monkeypatch.setattr(sys, "argv", [EXAMPLE, "alone"])
    text = runpy.run_path(EXAMPLE)["TEXT"]
    one = losses(capsys.readouterr().out)
    assert len(one) == 7 and one[-1] < one[0] / 10
    # They may round apart in the last printed digit.
    assert losses(two.stdout) == pytest.approx(one, abs=1.5e-4)

    assert main(["export", "--adapter", "adapter", "--ranks", "3"]) == 0
    assert Manifest.read(Path("bundle")).verdict
    capsys.readouterr()
    assert main(["generate", "bundle", "--prompt", "One model"]) == 0
    assert "One model" + capsys.readouterr().out.rstrip("\n") + "<|end|>" == text
