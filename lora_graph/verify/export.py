"""Verifies a bundle against its sources: the model in eager torch, with the adapter unmerged."""

from collections.abc import Mapping
from pathlib import Path

from lora_graph.errors import LoraGraphError, VerificationError
from lora_graph.manifest import Manifest, Verdict
from lora_graph.models.source import Source
from lora_graph.phrases import summary
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.compare import Comparison
from lora_graph.verify.draw import draw_probes, example_probe
from lora_graph.verify.effect import judge_slope, output_slope
from lora_graph.verify.files import check_collectives
from lora_graph.verify.limits import KEPT_SLOPE_TOLERANCE, SMALLEST_EFFECT
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import Record, record_file
from lora_graph.verify.reference import Eager
from lora_graph.verify.stagewise import run_stagewise
from lora_graph.verify.text import check_text

KEPT_PROBES = 2  # one row and a batch; a kept adapter has no part in what the others test


def verify_export(source: Source, folder: Path, kept: Mapping[str, Source]) -> Verdict:
    """Check the bundle in `folder`, and store its record there. Raises VerificationError."""
    bundle = Bundle(folder)
    verdict, records = _verify(source, bundle, kept)
    for adapter, record in records.items():
        record.write(folder / record_file(bundle.manifest, adapter))
    return verdict


def verify_from_pins(bundle: Bundle) -> Verdict:
    """Check a bundle against the sources that it names, and leave it as it is."""
    from lora_graph.models.opening import reopen

    manifest = bundle.manifest
    kept = {name: reopen(manifest.model, k.source) for name, k in manifest.kept_adapters.items()}
    return _verify(reopen(manifest.model, manifest.adapter), bundle, kept)[0]


def _verify(
    source: Source, bundle: Bundle, kept: Mapping[str, Source]
) -> tuple[Verdict, dict[str | None, Record]]:
    manifest = bundle.manifest
    check_collectives(bundle, range(manifest.ranks))
    text_notes = check_text(source, bundle)
    eager = Eager(source, manifest)
    probes, expected, probe_notes = _expected(eager)

    few = probes[:KEPT_PROBES]
    runs = [(probe, None) for probe in probes] + [(probe, name) for name in kept for probe in few]
    results = iter(run_stagewise(bundle, runs))
    main = Comparison(eager, probes, [next(results) for _ in probes], expected)
    verdict = main.verdict()
    verdict.notes += probe_notes + text_notes
    _judge_folded(verdict, main, bundle)

    records: dict[str | None, Record] = {None: _record(main)}
    for name, kept_source in kept.items():
        eager = Eager(kept_source, manifest)
        comparison = Comparison(eager, few, [next(results) for _ in few], eager.run(few))
        _judge_kept(verdict, comparison, main, name)
        records[name] = _record(comparison)
    return verdict, records


def _expected(eager: Eager) -> tuple[list[Probe], list[Outputs], list[str]]:
    probes, notes = draw_probes(eager.source, eager.manifest)
    try:
        return probes, eager.run(probes), notes
    except (LoraGraphError, MemoryError):
        raise
    except Exception as error:  # The user's forward may raise anything.
        if eager.manifest.decoder:
            raise VerificationError(
                f"The model itself fails in eager torch: {summary(error)}"
            ) from error
        note = f"Only the example inputs were checked: the model refused others ({summary(error)})."
    probes = [example_probe(eager.source)]
    return probes, eager.run(probes), [note]


def _judge_folded(verdict: Verdict, main: Comparison, bundle: Bundle) -> None:
    without_adapter = main.eager.reference.without_adapter
    if without_adapter is None:
        return
    if main.manifest.precision == "fp32":
        with without_adapter():
            base = main.eager.run(main.probes[:1])
        slope = output_slope((main.actual[:1], base), (main.expected[:1], base))
    else:
        return
    judge_slope(verdict, slope, "The adapter")
    verdict.adapter_slope = slope


def _judge_kept(verdict: Verdict, kept: Comparison, main: Comparison, name: str) -> None:
    """The bundle runs with and without a kept adapter, so its weights' rounding cancels."""
    try:
        error = kept.verdict().rms_error or 0.0
    except VerificationError as failure:
        raise VerificationError(f"With the kept adapter {name!r}: {failure}") from failure
    count = len(kept.probes)
    slope = output_slope(
        (kept.actual, main.actual[:count]),
        (kept.expected, main.expected[:count]),
        max(error / 2, SMALLEST_EFFECT),
    )
    judge_slope(verdict, slope, f"The kept adapter {name!r}", KEPT_SLOPE_TOLERANCE)
    verdict.probes += count


def _record(comparison: Comparison) -> Record:
    manifest: Manifest = comparison.manifest
    trail = comparison.results[0].trail
    return Record.of(manifest, comparison.probes, comparison.actual, comparison.expected, trail)
