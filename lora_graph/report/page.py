"""The report as one page that draws the ranks side by side. It loads nothing and runs nothing."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import WeightRange
from lora_graph.manifest.graphs import Collective
from lora_graph.report import text
from lora_graph.report.summary import over_layers, summarise, unit_bytes

SMALL = 0.005  # weights under this share of a rank are drawn as one row
PART = re.compile(r"\.(codes|scales|balance)$")  # of a matrix that is stored as integers


@dataclass
class WeightRow:
    """The weights of one name in every layer."""

    name: str
    count: int
    sizes: list[int]  # on each rank
    kind: str  # "split", "replicated" or "small"


@dataclass
class Repeat:
    """Collectives that come `times` in a row, once per layer."""

    collectives: list[Collective]
    times: int


def write_page(manifest: Manifest, bundle: Path, path: Path) -> None:
    folder, target = bundle.resolve(), path.resolve()
    if target.is_relative_to(folder):
        raise InputError(
            f"{path} lies in the bundle, which holds only what an export wrote. Name a file "
            "outside it."
        )
    summary, rows = summarise(manifest, bundle), _weight_rows(manifest)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html.jinja").render(
        summary=summary,
        facts=text.facts(summary, complete=True),
        rows=rows,
        widest=max((size for row in rows for size in row.sizes), default=0) or 1,
        repeats=_repeats(manifest.collectives),
        text=text,
        parts=re.compile(r"(?<=[.+])").split,
        over_layers=over_layers,
        unit_bytes=unit_bytes,
    )
    path.write_text(page, "utf-8")


def _weight_rows(manifest: Manifest) -> list[WeightRow]:
    whole = {matrix.name for matrix in manifest.replicated}
    groups: dict[tuple[str, bool], list[list[WeightRange]]] = defaultdict(
        lambda: [[] for _ in manifest.shards]
    )
    for rank, shard in enumerate(manifest.shards):
        for weight in shard.weights:
            name = PART.sub("", weight.name)
            groups[over_layers(name), name in whole][rank].append(weight)

    least = SMALL * max(shard.weights_size for shard in manifest.shards)
    rows, small = [], WeightRow("other weights", 0, [0] * manifest.ranks, "small")
    for (pattern, is_whole), held in groups.items():
        names = {PART.sub("", weight.name) for weights in held for weight in weights}
        sizes = [sum(weight.size for weight in weights) for weights in held]
        # The manifest lists only replicated matrices, so a norm shows by its checksums.
        is_copied = manifest.ranks > 1 and len({tuple(w.checksum for w in ws) for ws in held}) == 1
        if not is_whole and (is_copied or max(sizes) < least):
            small.count += len(names)
            small.sizes = [a + b for a, b in zip(small.sizes, sizes, strict=True)]
        else:
            name = pattern if len(names) > 1 else min(names)
            rows.append(WeightRow(name, len(names), sizes, "replicated" if is_whole else "split"))
    return [*rows, small] if small.count else rows


def _repeats(collectives: list[Collective]) -> list[Repeat]:
    """Fold runs of layers that make the same collectives."""

    def layer(collective: Collective) -> tuple[str, ...]:
        parts = collective.module.split(".")
        number = next((at for at, part in enumerate(parts) if part.isdecimal()), len(parts))
        return tuple(parts[: number + 1])

    def pattern(members: list[Collective]) -> list[object]:
        return [(c.kind, over_layers(c.module), unit_bytes([c])) for c in members]

    layers = [list(members) for _, members in groupby(collectives, layer)]
    runs = [list(run) for _, run in groupby(layers, pattern)]
    return [Repeat(run[0], len(run)) for run in runs]
