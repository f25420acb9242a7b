"""Holds a loaded bundle to its record, since this host may not compute as the exporting one did."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.runtime.api import Model
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.probe import Outputs
from lora_graph.runtime.record.running import run_probe
from lora_graph.runtime.record.sketch import run_length
from lora_graph.runtime.record.stored import BUCKETS, Record, record_file, sketches

_AT_LOAD = 2  # probes: one row in cached steps, and a padded batch
REMEDY = "Run `lora-graph verify` on this host, and on the one that exported."


def check_loaded(model: Model, advice: str = REMEDY) -> bool:
    """Raises VerificationError on a mismatch. Returns False if the bundle stores no probes."""
    if model.manifest.verdict is None:
        return False
    # Every kept adapter goes through the same kernels, so one stands for all.
    replay_loaded(model, [None, *model.adapters][:2], _AT_LOAD, advice)
    return True


def replay_loaded(
    model: Model, adapters: Sequence[str | None], probes: int | None = None, advice: str = REMEDY
) -> list[tuple[float, float]]:
    """The error and the limit of each adapter's first `probes`. Nothing else may be running."""
    figures = []
    for name in adapters:
        record, adapter = read_record(model.bundle, name), model.adapter(name)
        with model.transport.in_step():
            actual = [run_probe(model.runner, x, [adapter]) for x in record.probes[:probes]]
        figures += judge_replay(model.manifest, record, actual, name, advice)
    return figures


def read_record(bundle: Bundle, adapter: str | None) -> Record:
    return Record.read(bundle.path / record_file(bundle.manifest, adapter))


def judge_replay(
    manifest: Manifest,
    record: Record,
    actual: Sequence[Outputs],
    adapter: str | None,
    advice: str = REMEDY,
) -> list[tuple[float, float]]:
    """The error and the limit of each of the record's first probes."""
    actual = [sketches(manifest, outputs) for outputs in actual]
    errors, limit = record.errors(actual), record.limit
    for probe, error, ours, theirs in zip(
        record.probes, errors, actual, record.expected, strict=False
    ):
        if not error <= limit:
            kept = f" with the adapter {adapter!r}" if adapter else ""
            size = f"{error:.2g} (limit {limit:.2g})" if np.isfinite(error) else "NaN or inf"
            layout = manifest.vocab_layout
            run = run_length(layout.vocab_size, BUCKETS) if layout else 1
            raise VerificationError(
                f"The bundle no longer computes what its model did: on {probe.name}{kept}, the "
                f"error is {size}. {advice}{wrong_ranks(manifest, ours, theirs, run)}"
            )
    return [(error, limit) for error in errors]


def wrong_ranks(manifest: Manifest, actual: Outputs, expected: Outputs, run: int = 1) -> str:
    """A sentence, if the error lies in some ranks' logits. Each column stands for `run` ids."""
    layout, decoder = manifest.vocab_layout, manifest.decoder
    if not layout or not decoder or actual[decoder.logits].shape != expected[decoder.logits].shape:
        return ""
    with np.errstate(all="ignore"):
        by_column = np.square(actual[decoder.logits] - expected[decoder.logits]).mean(axis=0)
    by_column = np.nan_to_num(by_column, nan=np.inf, posinf=np.inf)
    worst = int(by_column.argmax())
    if not by_column[worst] > 100 * np.quantile(by_column, 0.1, method="lower"):
        return ""
    ranks = [rank for rank in range(layout.ranks) if worst * run in layout.tokens(rank)]
    token = f"{'near' if run > 1 else 'at'} id {worst * run}"
    return f" The logits are furthest off {token}, on rank {ranks[0]}." if ranks else ""
