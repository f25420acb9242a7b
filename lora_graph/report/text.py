"""The report as a few lines of text."""

import textwrap
from collections import defaultdict

from lora_graph.manifest.bundle import Pin
from lora_graph.manifest.verdict import Verdict
from lora_graph.phrases import some
from lora_graph.report.summary import RankSummary, Summary

LABEL_WIDTH = 13
LINE_WIDTH = 100
REASONS_SHOWN = 3

Fact = tuple[str, list[str]]  # a label and its lines


def render(summary: Summary, complete: bool) -> str:
    ranks = [
        (f"rank {shard.rank}", [f"{size(shard.bytes):>9}   {vocabulary_rows(shard)}"])
        for shard in summary.shards
    ]
    text = f"{headline(summary)}\n{table([*ranks, *facts(summary, complete)])}"
    return f"{text}\nTry: {summary.next_command}" if summary.next_command else text


def table(rows: list[Fact]) -> str:
    return "\n".join(
        textwrap.fill(
            line,
            LINE_WIDTH,
            initial_indent=f"  {'' if index else label:<{LABEL_WIDTH}}",
            subsequent_indent=" " * (LABEL_WIDTH + 4),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, lines in rows
        for index, line in enumerate(lines)
    )


def headline(summary: Summary) -> str:
    place = "Plan, not written" if summary.bundle is None else summary.bundle
    return f"{place}: {source(summary.model)}, {summary.precision}, {count(summary.ranks, 'rank')}"


def facts(summary: Summary, complete: bool) -> list[Fact]:
    """What holds for all ranks. A fact with nothing to say is left out."""
    rows = [
        ("adapters", _adapters(summary)),
        ("collectives", _collectives(summary)),
        ("traffic", _traffic(summary)),
        ("replicated", _replicated(summary, complete)),
        ("speed", summary.speed),
        ("verified", _verified(summary)),
        ("notes", summary.notes),
    ]
    return [(label, lines) for label, lines in rows if lines]


def figures(verdict: Verdict) -> list[str]:
    lines = [
        f"largest error {verdict.max_error:.1e} of the largest output{_limit(verdict.limit)}, "
        f"over {count(verdict.probes, 'probe')}"
    ]
    if verdict.graph_error is not None:
        lines.append(f"apart from rounding, {verdict.graph_error:.1e}{_limit(verdict.graph_limit)}")
    if verdict.rms_error is not None:
        lines.append(f"rms error {verdict.rms_error:.2g}")
    if verdict.kl is not None:
        lines[-1] += f", KL divergence {verdict.kl:.2g}, top-1 agreement {verdict.top1:.0%}"
    if verdict.adapter_slope is not None:
        lines.append(f"{verdict.adapter_slope:.1%} of the adapter's effect survived")
    return lines


def _limit(limit: float | None) -> str:
    return "" if limit is None else f" (limit {limit:.1e})"


def vocabulary_rows(shard: RankSummary) -> str:
    if shard.tokens is None:
        return ""
    start, stop = shard.tokens
    rows = count(stop - start, "vocabulary row")
    if stop > start:
        rows += f" (ids {start} to {stop - 1})"
    return f"{rows} and {shard.padding_rows:,} of padding" if shard.padding_rows else rows


def source(pin: Pin) -> str:
    if pin.kind == "built-in":
        return "the built-in model"
    return f"{pin.name}@{pin.commit[:7]}" if pin.commit else pin.name


def size(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale * 0.99995:
            return f"{byte_count / scale:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{byte_count} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _adapters(summary: Summary) -> list[str]:
    folded = f"{summary.adapters_folded} folded" if summary.adapters_folded else "none folded"
    if summary.adapter:
        folded += f", from {source(summary.adapter)}"
    kept = summary.kept_adapters.items()
    return [folded, *(f"{name} kept unfolded, from {source(pin)}" for name, pin in kept)]


def _collectives(summary: Summary) -> list[str]:
    if not summary.collectives:
        return ["none"]
    kinds = sorted(summary.collectives.items(), reverse=True)
    return [
        ", ".join(count(number, kind.replace("_", "-")) for kind, number in kinds),
        "model.onnx is a rank's whole graph; its stages are what ONNX Runtime runs",
    ]


def _traffic(summary: Summary) -> list[str]:
    traffic = summary.traffic
    if not summary.collectives:
        return []
    lines = [
        f"{size(traffic.all_reduce + traffic.all_gather)} per {traffic.per} from each rank: "
        f"{size(traffic.all_reduce)} summed, {size(traffic.all_gather)} gathered"
    ]
    if traffic.logits_stay_split:
        lines.append("greedy and top-k generation exchange candidates instead of gathering logits")
    return lines


def _replicated(summary: Summary, complete: bool) -> list[str]:
    by_reason = defaultdict(list)
    for group in summary.replicated:
        by_reason[group.reason].append(group)
    lines = []
    for reason, groups in by_reason.items():
        names = [g.name if g.count == 1 else f"{g.name} ({g.count})" for g in groups]
        listed = ", ".join(names) if complete else some(names)
        lines.append(f"{size(sum(g.bytes for g in groups))} in {listed}: {reason}")
    if not complete and len(lines) > REASONS_SHOWN:
        lines[REASONS_SHOWN:] = ["and more, which `lora-graph inspect` and --json list"]
    return lines


def _verified(summary: Summary) -> list[str]:
    if summary.verdict:
        return figures(summary.verdict)
    return [] if summary.bundle is None else ["no; `lora-graph verify` can do it now"]
