"""Verifies a bundle against its sources: the model in eager torch, with the adapter unmerged."""

import math
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from lora_graph.errors import VerificationError
from lora_graph.manifest.bundle import MODEL_FILE, rank_folder
from lora_graph.manifest.verdict import Verdict
from lora_graph.models.opening import reopen
from lora_graph.models.source import Source
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.probe import Probe
from lora_graph.runtime.record.replay import wrong_ranks
from lora_graph.runtime.record.stored import Record, Records, record_file, sketches
from lora_graph.verify.graphs import check_collectives, computes_in_halves, read_model, windows
from lora_graph.verify.judging import limits
from lora_graph.verify.judging.blame import first_difference
from lora_graph.verify.judging.compare import Comparison, Mismatch, require_finite
from lora_graph.verify.judging.effect import judge_folded, judge_kept
from lora_graph.verify.judging.runs import KEPT_PROBES, Runs
from lora_graph.verify.judging.trial import Findings, Trial
from lora_graph.verify.probes.accepted import accepted
from lora_graph.verify.probes.draw import draw_probes
from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.reference.placing import as_fed, placeable
from lora_graph.verify.reference.rounded import RoundedWeight, rounded_weights, saved_plans
from lora_graph.verify.text import check_text
from lora_graph.verify.twin.floats import written_floats
from lora_graph.weights.quantised import Half
from lora_graph.weights.serial import Parameters
from lora_graph.weights.storage import Plan


def verify_export(
    source: Source, folder: Path, kept: Mapping[str, Source], plans: Sequence[Plan] | None = None
) -> Verdict:
    """Check the bundle in `folder`, and store its record there. Raises VerificationError.

    `plans` are what its weights were written from; by default, those that it has saved.
    """
    bundle = Bundle(folder)
    verdict, records = _verify(source, bundle, kept, plans)
    for adapter, record in records.items():
        record.write(folder / record_file(bundle.manifest, adapter))
    return verdict


def verify_from_pins(bundle: Bundle) -> Verdict:
    """Check a bundle against the sources that it names, and leave it as it is."""
    manifest = bundle.manifest
    kept = {name: reopen(manifest.model, k.source) for name, k in manifest.kept_adapters.items()}
    source = reopen(manifest.model, manifest.adapter)
    with tempfile.TemporaryDirectory() as scratch:  # Twins are written beside the weights.
        copy = shutil.copytree(bundle.path, Path(scratch, "bundle"), copy_function=shutil.copyfile)
        for folder in (copy, *copy.glob("*/")):
            folder.chmod(0o700)
        return _verify(source, Bundle(copy), kept, None)[0]


def _verify(
    source: Source, bundle: Bundle, kept: Mapping[str, Source], plans: Sequence[Plan] | None
) -> tuple[Verdict, Records]:
    manifest = bundle.manifest
    check_collectives(bundle)
    notes = check_text(source, bundle)
    graph = read_model(bundle.path / rank_folder(0) / MODEL_FILE).graph
    in_halves = manifest.precision != "fp32" and computes_in_halves(graph)
    tolerance = limits.HALVES if in_halves else limits.EXACT
    eager = Eager(source, manifest)
    shared, left_exact = _share_rounding(bundle, eager, plans, in_halves)
    comparisons = [Comparison(None, eager, shared, tolerance)]
    for name, adapter in kept.items():
        own, file = Eager(adapter, manifest), manifest.kept_adapters[name].file
        comparisons.append(Comparison(name, own, as_fed(shared, own, file), tolerance))

    drawn, unreached = draw_probes(source, manifest, windows(graph))
    with written_floats(left_exact) as floats, closing(Runs(bundle, comparisons, floats)) as runs:
        for draw in range(1, limits.DRAWS + 1):
            refusals = _expect(runs, drawn)
            try:
                found = Trial(runs).run()
                break
            except Mismatch as mismatch:
                runs.close()  # Its twin's files would be in the way of the next.
                name, tie = mismatch.probe.name, mismatch.comparison.eager.closest_ties
                if in_halves or draw == limits.DRAWS or tie[name] > limits.NEAR_TIE:
                    raise _failure(runs, mismatch) from None
                fresh = draw_probes(source, manifest, windows(graph), seed=draw)[0]
                drawn = [b if a.name == name else a for a, b in zip(drawn, fresh, strict=True)]
                notes.append(
                    f"Verification passed on a retry: on {name}, {mismatch.problem}, but two of "
                    "the model's experts nearly tied there, so that probe was drawn again."
                )
        verdict = _verdict(runs, found)
    verdict.notes += [*unreached, *refusals, *notes]
    return verdict, {x.adapter: _record(x, found) for x in comparisons}


def _share_rounding(
    bundle: Bundle, eager: Eager, plans: Sequence[Plan] | None, in_halves: bool
) -> tuple[list[RoundedWeight], list[RoundedWeight]]:
    """The rounded weights that the reference is given, and those that the twin takes exact."""
    if bundle.manifest.precision == "fp32":
        return [], []
    plans = plans or saved_plans(bundle, Parameters(eager.source.weights, eager.source.updates))
    weights = rounded_weights(bundle, plans)
    if in_halves:  # An fp16 weight's error is no more than that of any other value.
        weights = [weight for weight in weights if not isinstance(weight.recipe, Half)]
    shared = placeable(eager, weights, plans)
    return shared, [weight for weight in weights if weight not in shared]


def _expect(runs: Runs, drawn: Sequence[Probe]) -> list[str]:
    """Run the references, while the bundle runs. Returns notes."""
    main, *kept = runs.comparisons
    with runs.beside(drawn):
        with main.stored_weights():
            main.probes, main.expected, notes = accepted(main.eager, drawn)
        require_finite(main.expected)
        for each in kept:
            each.probes = main.probes[:KEPT_PROBES]
            with each.stored_weights():
                each.expected = each.eager.run(each.probes)
            require_finite(each.expected)
    runs.start(main.probes)  # again, if the model has refused some
    return notes


def _failure(runs: Runs, mismatch: Mismatch) -> VerificationError:
    comparison, probe = mismatch.comparison, mismatch.probe
    with comparison.stored_weights():
        place = first_difference(
            runs.bundle, runs.floats, comparison.eager, probe, comparison.adapter,
            comparison.limit / 3 if comparison.tolerance is limits.EXACT else comparison.limit,
        )  # fmt: skip
    decoder = comparison.manifest.decoder
    if mismatch.actual and not (decoder and decoder.preference):
        place += wrong_ranks(comparison.manifest, mismatch.actual, mismatch.expected)
    if comparison.tolerance is limits.HALVES:
        place += " If its values outgrow fp16, export with --precision fp32."
    kept = f"With the kept adapter {comparison.adapter!r}: " if comparison.adapter else ""
    return VerificationError(
        f"{kept}The bundle does not compute what the model computes: on {probe.name}, "
        f"{mismatch.problem}. {place}".rstrip()
    )


def _verdict(runs: Runs, found: Findings) -> Verdict:
    bundle, (main, *kept), sharp = runs.bundle, runs.comparisons, found.sharp.by_adapter
    if bundle.manifest.precision == "fp32":
        verdict = Verdict(probes=len(main.probes), max_error=main.error, limit=main.limit)
    else:
        verdict = runs.loss()
        verdict.graph_error, verdict.graph_limit = main.error, main.limit
    if main.limit > main.tolerance.floor:
        verdict.notes.append(
            f"This model amplifies {main.tolerance.arithmetic}'s rounding in torch too, so its "
            f"limit is above the usual {main.tolerance.floor:.0e}."
        )
    judge_folded(verdict, main, sharp[None][0], runs)
    for each in kept:
        judge_kept(verdict, each, main, (sharp[each.adapter], sharp[None]))
    return verdict


def _record(comparison: Comparison, found: Findings) -> Record:
    manifest, adapter = comparison.manifest, comparison.adapter

    expected, actual, steady = (
        [sketches(manifest, outputs) for outputs in results]
        for results in (
            comparison.expected,
            found.actual.by_adapter[adapter],
            found.steady.by_adapter[adapter],
        )
    )
    record = Record(comparison.probes, expected, 0.0, found.actual.trails[adapter])
    # Another processor keeps the weights' errors, but rounds other values in its own way.
    noise = max(replace(record, expected=steady).errors(actual))
    rounding = max(comparison.limit, limits.allowance(manifest).margin * noise)
    if (
        comparison.tolerance is limits.HALVES
    ):  # The CPU widens fp16 inside a kernel; a GPU does not.
        rounding = max(rounding, comparison.noisy_limit())
    if comparison.closest_tie < (math.inf if rounding > limits.EXACT.ceiling else limits.NEAR_TIE):
        rounding = max(rounding, limits.REROUTED_REPLAY)
    record.limit = math.hypot(1.1 * max(record.errors(actual)), rounding)
    return record
