"""The two peers: where each runs, how it exports, and how it is loaded."""

import shutil
import sys
from pathlib import Path

from processes import HERE, Worker, measure

PEERS = {"openvino": "OpenVINO GenAI", "genai": "onnxruntime-genai"}

# optimum-intel needs an older transformers than ours. Unpinned, torch would bring CUDA's libraries.
OPENVINO_VERSION = "2026.4"
OPENVINO = [
    f"openvino-genai=={OPENVINO_VERSION}.*",
    "optimum-intel==2.4.*",
    "nncf",
    "peft",
    "torch==2.13.0",
]


def python(peer, work):
    """The peer's interpreter. OpenVINO's environment is made under `work` when first needed."""
    if peer == "genai":
        return Path(sys.executable)
    home = work / "openvino"
    if not (home / "installed").exists():
        measure(sys.executable, "-m", "venv", home)
        measure(home / "bin/python", "-m", "pip", "install", *OPENVINO)
        # It serves only vision models, and does not load beside torch's CPU build.
        measure(home / "bin/python", "-m", "pip", "uninstall", "--yes", "torchvision")
        (home / "installed").touch()
    return home / "bin/python"


def export(peer, work, base, adapter, precision, out, *options):
    """Merge `adapter`, if there is one, and export. Returns the seconds and the peak memory."""
    unfinished = out.with_suffix(".unfinished")
    for folder in (out, unfinished):
        shutil.rmtree(folder, ignore_errors=True)
    arguments = peer, base, precision, unfinished, *(["--adapter", adapter] if adapter else [])
    cost = measure(python(peer, work), HERE / "peer_export.py", *arguments, *options)
    unfinished.rename(out)
    return cost


def worker(peer, work, folder, engine=None, **options):
    return Worker(engine or peer, folder, [python(peer, work)], **options)
