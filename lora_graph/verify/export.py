"""Verifies a bundle against its sources: the model in eager torch, with the adapter unmerged."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lora_graph.errors import LoraGraphError, VerificationError
from lora_graph.manifest.verdict import Verdict
from lora_graph.models.source import Source
from lora_graph.phrases import summary
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.compare import Comparison
from lora_graph.verify.draw import draw_probes, example_probe
from lora_graph.verify.effect import judge_folded, judge_kept
from lora_graph.verify.files import check_collectives, has_router
from lora_graph.verify.four_bits import FourBits
from lora_graph.verify.limits import ROUTED_DRAWS, ROUTED_REPLAY_FLOOR
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import Record, Records, record_file, sketches
from lora_graph.verify.reference import Eager
from lora_graph.verify.replay import check_joined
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


def _verify(source: Source, bundle: Bundle, kept: Mapping[str, Source]) -> tuple[Verdict, Records]:
    manifest = bundle.manifest
    check_collectives(bundle, range(manifest.ranks))
    notes = check_text(source, bundle)
    routed = has_router(bundle)
    *spare_seeds, last_seed = range(ROUTED_DRAWS if routed and manifest.precision == "fp32" else 1)
    for seed in spare_seeds:
        with suppress(VerificationError):
            verdict, records = _compare(source, bundle, kept, routed, seed)
            break
    else:
        verdict, records = _compare(source, bundle, kept, routed, last_seed)
    verdict.notes += notes
    check_joined(bundle, records)
    return verdict, records


def _compare(
    source: Source,
    bundle: Bundle,
    kept: Mapping[str, Source],
    routed: bool,
    seed: int,
) -> tuple[Verdict, Records]:
    manifest = bundle.manifest
    eager = Eager(source, manifest)
    probes, expected, notes = _expected(eager, seed)
    few = probes[:KEPT_PROBES]
    runs = [(probe, None) for probe in probes] + [(probe, name) for name in kept for probe in few]
    results = iter(run_stagewise(bundle, runs))
    four_bits = FourBits(bundle, source) if manifest.precision == "int4" else None

    def comparison(eager: Eager, probes: list[Probe], expected: list[Outputs]) -> Comparison:
        ours = [next(results) for _ in probes]
        return Comparison(eager, probes, ours, expected, routed, four_bits)

    main = comparison(eager, probes, expected)
    verdict = main.verdict()
    verdict.notes += notes
    judge_folded(verdict, main, bundle)
    records: Records = {None: _record(main, verdict)}
    for name, kept_source in kept.items():
        eager = Eager(kept_source, manifest)
        with_kept = comparison(eager, few, eager.run(few))
        records[name] = _record(with_kept, judge_kept(verdict, with_kept, main, name))
    return verdict, records


def _expected(eager: Eager, seed: int) -> tuple[list[Probe], list[Outputs], list[str]]:
    """The probes that the model itself can run, its outputs on them, and notes."""
    drawn, notes = draw_probes(eager.source, eager.manifest, seed)
    # A decoder's probes share their passes over the weights.
    groups = [drawn] if eager.manifest.decoder else [[probe] for probe in drawn]
    probes, expected, refusal = [], [], ""
    for group in groups:
        try:
            expected += eager.run(group)
            probes += group
        except (LoraGraphError, MemoryError):
            raise
        except Exception as error:  # The user's forward may raise anything.
            refusal = summary(error)
            notes.append(f"The model itself refuses {group[0].name} ({refusal}).")
    if probes:
        return probes, expected, notes
    if eager.manifest.decoder:
        raise VerificationError(f"The model itself fails in eager torch: {refusal}.")
    probes = [example_probe(eager.source)]
    return probes, eager.run(probes), [f"Only the example inputs ran in the model ({refusal})."]


def _record(comparison: Comparison, verdict: Verdict) -> Record:
    manifest, probes = comparison.manifest, comparison.probes
    expected = [sketches(manifest, outputs) for outputs in comparison.expected]
    record = Record(probes, expected, limit=0.0, trail=comparison.results[0].trail)
    error = max(record.errors([sketches(manifest, outputs) for outputs in comparison.actual]))
    # Another processor keeps the weights' errors, but rounds other values in its own way.
    rounding = max(verdict.limit or verdict.rms_limit or 0, ROUTED_REPLAY_FLOOR * comparison.routed)
    record.limit = math.hypot(1.1 * error, rounding)
    return record
