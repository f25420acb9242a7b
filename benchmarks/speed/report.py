"""The benchmark's tables and plot."""

import json
import os
import platform
import re
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from peers import OPENVINO_VERSION, PEERS

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "benchmarks.json"
START, END = "<!-- benchmarks/speed/run.py writes from here -->", "<!-- to here -->"
NEAR_BARE = 0.85  # of the bare kernels' speed, which meets a target that they cannot reach

RIVALS = ["Ours", *PEERS.values()]
TABLES = {
    "peers": ("Against the faster peer", [*RIVALS, "Speed-up", "Target", "Bare kernels"]),
    "own": ("Against ourselves", ["With", "Without", "Speed", "Target"]),
    "quality": ("Quality", [*RIVALS, "Less KL by", "Target"]),
}


@dataclass
class Row:
    """`figures` are by side: ours, each peer, the bare kernels, or our own baseline."""

    work: str
    model: str
    precision: str
    figures: dict[str, float]
    target: float | None = None
    memory: dict[str, int] = field(default_factory=dict)
    top1: dict[str, float] = field(default_factory=dict)

    @property
    def table(self):
        return "quality" if self.top1 else "own" if "own" in self.figures else "peers"

    @property
    def best_other(self):
        return min((x for side, x in self.figures.items() if side in (*PEERS, "own")), default=None)

    @property
    def ratio(self):
        return self.best_other and self.best_other / self.figures["ours"]

    @property
    def reached(self):
        return self.ratio >= (self.target or 1)

    @property
    def met(self):
        if self.reached or not self.target or not (bare := self.figures.get("bare")):
            return self.reached
        return self.best_other / bare < self.target and bare / self.figures["ours"] >= NEAR_BARE

    def line(self):
        sides = ["ours", "own"] if self.table == "own" else ["ours", *PEERS]
        cells = [self.work, self.model, self.precision, *map(self._cell, sides)]
        cells += [f"{self.ratio:.2f}×" if self.ratio else "", self._verdict()]
        if self.table == "peers":
            cells.append(self._bare())
        return f"| {' | '.join(cells)} |"

    def _cell(self, side):
        if (figure := self.figures.get(side)) is None:
            return ""
        if self.top1:
            return f"{figure:.3g}, top-1 {self.top1[side]:.2f}"
        time = f"{figure:.3g} s" if figure >= 1 else f"{1000 * figure:.3g} ms"
        return f"{time}, {self.memory[side] / 1e9:.2f} GB" if self.memory else time

    def _verdict(self):
        if not self.target:
            return ""
        word = "met" if self.reached else "met at the kernels' limit" if self.met else "**missed**"
        return f"{self.target:.3g}×, {word}"

    def _bare(self):
        if not (bare := self.figures.get("bare")) or self.reached:
            return ""
        share = bare / self.figures["ours"]
        return f"{self._cell('bare')}, {self.best_other / bare:.2f}×; we reach {share:.0%}"


def tables(rows):
    for kind, (title, columns) in TABLES.items():
        if lines := [row.line() for row in rows if row.table == kind]:
            columns = ["Work", "Model", "Precision", *columns]
            header = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
            yield "\n".join([f"## {title}", "", *header, *lines])


def machine():
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    features = [
        flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni") if flag in info.split()
    ]
    packages = ("torch", "transformers", "peft", "onnxruntime", "onnxruntime-genai")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {name[1] if name else platform.machine()} "
        f"({', '.join(features)}), with {', '.join(f'{p} {version(p)}' for p in packages)} "
        f"and openvino-genai {OPENVINO_VERSION}"
    )


def recorded():
    return [Row(**fields) for fields in json.loads(RESULTS.read_text())] if RESULTS.exists() else []


def record(new):
    rows = {(row.work, row.model, row.precision): vars(row) for row in [*recorded(), new]}
    RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")


def write_page():
    rows = recorded()
    order = list(dict.fromkeys(row.work for row in rows))
    rows.sort(key=lambda row: order.index(row.work))
    parts = [f"Measured on {machine()}.", *tables(rows)]
    if races := [row for row in rows if row.table == "peers" and row.ratio]:
        plot(races)
        parts.insert(1, "![Speed-up over the faster peer](benchmarks.svg)")
    page = DOCS / "benchmarks.md"
    before, _, rest = page.read_text().partition(START)
    page.write_text("\n\n".join([before + START, *parts, END + rest.partition(END)[2]]))


def plot(rows, file=DOCS / "benchmarks.svg"):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 0.26 * len(rows) + 1), layout="constrained")
    labels = [f"{row.work}, {row.model} {row.precision}" for row in rows]
    colours = ["#2a7f62" if row.reached else "#d9a441" if row.met else "#c0563b" for row in rows]
    axes.barh(labels, [row.ratio - 1 for row in rows], left=1, color=colours, height=0.6)
    for place, row in enumerate(rows):
        axes.annotate(
            f"{row.ratio:.2f}×", (1.01, place), xycoords=("axes fraction", "data"), va="center"
        )
        if row.target:
            axes.plot(row.target, place, "k|", markersize=11)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5×", "1×", "2×", "4×", "8×"])
    axes.set_xticks([], minor=True)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(
        "Speed-up over the faster peer. A tick marks the target.\n"
        "Red is a miss or a loss, and amber one at the bare kernels' limit."
    )
    figure.savefig(
        file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None
    )
