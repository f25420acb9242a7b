"""The report as one page that draws the ranks side by side. It loads nothing and runs nothing."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from lora_graph.errors import InputError
from lora_graph.manifest import Collective, Manifest
from lora_graph.report import text
from lora_graph.report.summary import over_layers, summarise, unit_bytes

SMALL = 0.005  # weights under this share of a rank are drawn as one row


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
    whole = tuple(matrix.name for matrix in manifest.replicated)
    groups: dict[tuple[str, bool], list[Counter[str]]] = defaultdict(
        lambda: [Counter() for _ in manifest.shards]
    )
    for rank, shard in enumerate(manifest.shards):
        for weight in shard.weights:
            key = over_layers(weight.name), weight.name.startswith(whole)
            groups[key][rank][weight.name] += weight.size
    rows = [
        WeightRow(
            name if max(map(len, held)) > 1 else next(name for names in held for name in names),
            max(map(len, held)),
            [names.total() for names in held],
            "replicated" if is_whole else "split",
        )
        for (name, is_whole), held in groups.items()
    ]
    least = SMALL * max(shard.weights_size for shard in manifest.shards)
    small = [row for row in rows if max(row.sizes) < least]
    rows = [row for row in rows if max(row.sizes) >= least]
    if small:
        sizes = [sum(sizes) for sizes in zip(*(row.sizes for row in small), strict=True)]
        rows.append(WeightRow("small weights", sum(row.count for row in small), sizes, "small"))
    return rows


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
