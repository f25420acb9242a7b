"""The benchmark's table and plot."""

import json
import os
import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "benchmarks.json"
START, END = "<!-- benchmarks/speed/run.py writes from here -->", "<!-- to here -->"


@dataclass
class Row:
    work: str
    model: str
    precision: str
    seconds: float
    other: float | None = None
    target: float | None = None
    memory: int | None = None
    other_memory: int | None = None

    @property
    def ratio(self):
        return self.other / self.seconds

    @property
    def met(self):
        return self.ratio >= (self.target or 1)

    def line(self):
        target = f"{self.target:g}×, {'met' if self.met else '**missed**'}" if self.target else ""
        ratio = f"{self.ratio:.2f}×" if self.other else ""
        costs = _cost(self.seconds, self.memory), _cost(self.other, self.other_memory)
        return f"| {' | '.join([self.work, self.model, self.precision, *costs, ratio, target])} |"


def _cost(seconds, memory):
    if seconds is None:
        return ""
    time = f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
    return f"{time}, {memory / 1e9:.2f} GB" if memory else time


def table(rows):
    header = ["| Work | Model | Precision | Ours | Peer | Speed-up | Target |", "|---" * 7 + "|"]
    return "\n".join(header + [row.line() for row in rows])


def machine():
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    features = [
        flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni") if flag in info.split()
    ]
    packages = ("torch", "transformers", "peft", "onnxruntime", "onnxruntime-genai")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()} "
        f"({', '.join(features)}), with {', '.join(f'{p} {version(p)}' for p in packages)}"
    )


def recorded():
    return [Row(**fields) for fields in json.loads(RESULTS.read_text())] if RESULTS.exists() else []


def record(new):
    rows = {(row.work, row.model, row.precision): vars(row) for row in [*recorded(), new]}
    RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")


def write_page():
    rows = recorded()
    order = list(dict.fromkeys(row.work for row in rows))
    rows = sorted(
        rows, key=lambda row: (not row.work.startswith(("Export", "Refit")), order.index(row.work))
    )
    plot([row for row in rows if row.other and "our " not in row.work])
    page = DOCS / "benchmarks.md"
    before, _, rest = page.read_text().partition(START)
    body = f"Measured on {machine()}.\n\n![Speed-up over the peer](benchmarks.svg)\n\n{table(rows)}"
    page.write_text(f"{before}{START}\n\n{body}\n\n{END}{rest.partition(END)[2]}")


def plot(rows, file=DOCS / "benchmarks.svg"):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.26 * len(rows) + 1), layout="constrained")
    labels = [f"{row.work}, {row.model} {row.precision}" for row in rows]
    colours = ["#2a7f62" if row.met else "#c0563b" for row in rows]
    axes.barh(labels, [row.ratio - 1 for row in rows], left=1, color=colours, height=0.6)
    for place, row in enumerate(rows):
        axes.annotate(
            f"{row.ratio:.2f}×", (1.01, place), xycoords=("axes fraction", "data"), va="center"
        )
        if row.target:
            axes.plot(row.target, place, "k|", markersize=11)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5×", "1×", "2×", "4×", "8×", "16×"])
    axes.set_xticks([], minor=True)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("Speed-up over the peer. A tick marks the target. Red is a miss, or a loss.")
    figure.savefig(
        file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None
    )
