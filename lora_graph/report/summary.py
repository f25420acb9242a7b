"""The facts of a report. `--json` prints them as they are."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable
from math import prod
from pathlib import Path

from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import Pin, Precision
from lora_graph.manifest.graphs import Collective
from lora_graph.manifest.schema import Schema
from lora_graph.manifest.verdict import Verdict
from lora_graph.report.fewer_ranks import advice


class RankSummary(Schema):
    rank: int
    bytes: int
    tokens: tuple[int, int] | None  # its vocabulary rows: the first id, and one past the last
    padding_rows: int


class Traffic(Schema):
    """The bytes that each rank puts into the collectives."""

    per: str  # "token", or "row" of the batch for a model with no sequence axis
    all_reduce: int
    all_gather: int
    logits_stay_split: bool  # generation exchanges candidates, and skips the last gather


class ReplicatedGroup(Schema):
    name: str  # with * for a layer's number
    count: int
    bytes: int
    reason: str


class Summary(Schema):
    bundle: str | None
    export_id: str
    model: Pin
    adapter: Pin | None
    precision: Precision
    ranks: int
    shards: list[RankSummary]
    adapters_folded: int
    kept_adapters: dict[str, Pin]
    collectives: dict[str, int]
    traffic: Traffic
    replicated: list[ReplicatedGroup]
    speed: list[str]  # when fewer ranks would be faster
    verified: bool
    verdict: Verdict | None
    notes: list[str]
    next_command: str | None


def summarise(manifest: Manifest, bundle: Path | None) -> Summary:
    verdict = manifest.verdict
    return Summary(
        bundle=None if bundle is None else str(bundle),
        export_id=manifest.export_id,
        model=manifest.model,
        adapter=manifest.adapter,
        precision=manifest.precision,
        ranks=manifest.ranks,
        shards=[_rank(manifest, rank) for rank in range(manifest.ranks)],
        adapters_folded=len(manifest.folded),
        kept_adapters={name: kept.source for name, kept in manifest.kept_adapters.items()},
        collectives=Counter(collective.kind for collective in manifest.collectives),
        traffic=_traffic(manifest),
        replicated=_replicated(manifest),
        speed=advice(manifest),
        verified=verdict is not None,
        verdict=verdict,
        notes=[*manifest.notes, *(verdict.notes if verdict else [])],
        next_command=None if bundle is None else _next_command(manifest, bundle),
    )


def over_layers(name: str) -> str:
    """layers.3.mlp.fc1 -> layers.*.mlp.fc1"""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def unit_bytes(collectives: Iterable[Collective]) -> int:
    """One rank's input to `collectives`, with every dynamic axis at size 1."""
    return sum(
        _item_size(c.dtype) * prod(size for size in c.shape if isinstance(size, int))
        for c in collectives
    )


def _item_size(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


def _rank(manifest: Manifest, rank: int) -> RankSummary:
    size, layout = manifest.shards[rank].weights_size, manifest.vocab_layout
    if layout is None:
        return RankSummary(rank=rank, bytes=size, tokens=None, padding_rows=0)
    rows = layout.tokens(rank)
    padding = layout.widths[rank] - len(rows)
    return RankSummary(rank=rank, bytes=size, tokens=(rows.start, rows.stop), padding_rows=padding)


def _traffic(manifest: Manifest) -> Traffic:
    collectives = manifest.collectives
    has_sequence = any(sum(isinstance(size, str) for size in c.shape) > 1 for c in collectives)
    return Traffic(
        per="token" if has_sequence or manifest.decoder else "row",
        all_reduce=unit_bytes(c for c in collectives if c.kind == "all_reduce"),
        all_gather=unit_bytes(c for c in collectives if c.kind == "all_gather"),
        logits_stay_split=bool(manifest.decoder and manifest.decoder.split_logits),
    )


def _replicated(manifest: Manifest) -> list[ReplicatedGroup]:
    """Largest first. A matrix that has no twin in another layer keeps its own name."""
    alike = defaultdict(list)
    for matrix in manifest.replicated:
        alike[over_layers(matrix.name), over_layers(matrix.reason)].append(matrix)
    groups = [
        ReplicatedGroup(
            name=name if len(matrices) > 1 else matrices[0].name,
            count=len(matrices),
            bytes=sum(matrix.size for matrix in matrices),
            reason=reason if len(matrices) > 1 else matrices[0].reason,
        )
        for (name, reason), matrices in alike.items()
    ]
    return sorted(groups, key=lambda group: -group.bytes)


def _next_command(manifest: Manifest, bundle: Path) -> str:
    folder = f"./{bundle}" if str(bundle).startswith("-") else str(bundle)
    if manifest.task or manifest.speech:
        words = ["serve", folder]
    elif manifest.decoder is None or manifest.text is None:
        words = ["inspect", folder, "--html", "ranks.html"]
    elif manifest.text.chat_template:
        words = ["generate", folder, "--chat", "--prompt", "What is a compiler?"]
    else:
        words = ["generate", folder, "--prompt", "Once upon a time"]
    return shlex.join(["lora-graph", *words])
