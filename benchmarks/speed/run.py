"""Times lora-graph beside PEFT's merge with onnxruntime-genai, and writes docs/benchmarks.md.

    python benchmarks/speed/run.py [--work FOLDER] [--models 135M 1B 8B] [--precisions ...]

A partial run replaces only its own rows. Run it on an idle machine, with 45 GB free.
This process imports little, since a child's peak memory starts from its parent's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import Row, record, table, write_page

HERE = Path(__file__).parent
MODELS, PRECISIONS = ["135M", "1B", "8B"], ["fp32", "int8", "int4"]
GB = 1e9

# How many times the peer's speed we aim for, by (work, model, precision).
TARGETS = {
    ("export", "135M", "fp32"): 1.5,
    ("export", "135M", "int8"): 1.5,
    ("export", "135M", "int4"): 1.5,
    ("export", "1B", "fp32"): 2,
    ("export", "1B", "int4"): 4,
    ("prefill", "135M", "int8"): 2,
    ("prefill", "1B", "int8"): 3,
    ("decode", "1B", "int8"): 1.5,
}
DEFAULT_TARGETS = {
    "prefill": 1,
    "decode": 0.9,
    "eight": 2,
    "copying": 2,
    "editing": 2,
    "quoting": 2,
    "fresh": 0.95,
}
TITLES = {
    "prefill": "Prefill, 256 tokens",
    "decode": "Decode step",
    "long prefill": "Prefill, 2,000 tokens",
    "long decode": "Decode step, after 2,000 tokens",
    "eight": "Eight requests at once",
    "inexact": "Decode step, batch_invariant=False",
    "copying": "Decode, answer copies a passage",
    "editing": "Decode, answer edits code",
    "quoting": "Decode, answer summarises or extracts",
    "fresh": "Decode, nothing to reuse, against our own with no speculation",
}


def measure(*command):
    """Seconds, peak RSS in bytes, and what it printed."""
    os.sync()  # or it pays for the last command's writes
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=output, stderr=errors
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        return seconds, usage.ru_maxrss * 1024, output.read()


def ours(folder, out, *arguments):
    shutil.rmtree(folder / out, ignore_errors=True)
    return measure("-m", "lora_graph", *arguments, "--out", folder / out)[:2]


def export(folder, out, precision, ranks=2, verify=False):
    sources = "--model", folder / "base", "--adapter", folder / "adapter"
    options = "--ranks", ranks, "--precision", precision, *([] if verify else ["--no-verify"])
    return ours(folder, out, "export", *sources, *options)


def peer_export(folder, precision):
    shutil.rmtree(folder / "peer", ignore_errors=True)
    return measure(
        HERE / "peer_export.py", folder / "base", folder / "adapter", precision, folder / "peer"
    )[:2]


def against_peer(name, folder, precision):
    def row(work, title, mine, theirs, target=None):
        target = target or TARGETS.get((work, name, precision), DEFAULT_TARGETS.get(work))
        return Row(title, name, precision, *mine[:1], theirs[0], target, *mine[1:], *theirs[1:])

    def infer(job, other):
        return json.loads(measure(HERE / "inference.py", job, folder / "ours", folder / other)[2])

    # A short export is mostly imports, whose time varies, so each side gets the best of three.
    turns = [
        (peer_export(folder, precision), export(folder, "ours", precision))
        for _ in range(3 if name == "135M" else 1)
    ]
    peer, mine = map(min, zip(*turns, strict=True))
    yield row("export", "Export, unverified", mine, peer)
    if precision == "fp32":
        target = 1 if name == "1B" else None
        yield row(
            "verified",
            "Export, verified",
            export(folder, "other", precision, verify=True),
            peer,
            target,
        )
    if (name, precision) == ("1B", "int4"):
        refit = "refit", folder / "ours", "--adapter", folder / "adapter2", "--no-verify"
        yield row("refit", "Refit, unverified", ours(folder, "other", *refit), peer, 8)
    extras = {"eight": precision == "int8", "inexact": precision != "fp32", "chats": name == "135M"}
    job = "+".join(["steps", *filter(extras.get, extras)])
    for work, (mine, theirs) in infer(job, "peer").items():
        yield row(work, TITLES[work], [mine], [theirs])
    if (name, precision) == ("1B", "int8"):
        export(folder, "other", precision, ranks=1)
        for work, (mine, theirs) in infer("one-rank", "other").items():
            yield row(
                work, f"{TITLES[work]}, against our one rank on one core", [mine], [theirs], 1.8
            )


def scale(name, folder):
    """How an int4 export's time and memory grow with the weights and with the ranks."""
    for ranks, verify in [(4, False), (4, True)] if name == "8B" else [(4, False), (16, False)]:
        seconds, memory = export(folder, "other", "int4", ranks, verify)
        title = f"Export at {ranks} ranks, {'verified' if verify else 'unverified'}"
        yield Row(title, name, "int4", seconds, memory=memory)


def rows(name, folder, precisions):
    if not (folder / "adapter2").exists():
        measure(HERE / "workloads.py", name, folder)
    for precision in precisions if name != "8B" else ():
        yield from against_peer(name, folder, precision)
    if name != "135M" and "int4" in precisions:
        yield from scale(name, folder)
    for made in ("ours", "other", "peer"):
        shutil.rmtree(folder / made, ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    options = parser.parse_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    needed = (20 if (work / "8B").exists() or "8B" not in options.models else 45) * GB
    if (free := shutil.disk_usage(work).free) < needed:
        sys.exit(f"{work} has {free / GB:.0f} GB free, and this needs {needed / GB:.0f}.")
    print(table([]), flush=True)
    for name in options.models:
        for row in rows(name, work / name, options.precisions):
            print(row.line(), flush=True)
            record(row)
    write_page()


if __name__ == "__main__":
    main()
