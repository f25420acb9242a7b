"""Tries every form of a bundle on its probes: as it runs, and as its twin does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.record.measure import alike
from lora_graph.runtime.record.probe import Outputs
from lora_graph.verify.judging.compare import Comparison, Mismatch, preference
from lora_graph.verify.judging.rounding import judge_kernels, judge_rounded_inputs
from lora_graph.verify.probes.forms import Form, Names, RanksDisagree, forms
from lora_graph.verify.twin.build import twin_of
from lora_graph.verify.twin.floats import Floats

BATCH = 1  # the probe that has several rows


@dataclass
class Results:
    """What one form gave on the probes."""

    by_adapter: dict[str | None, list[Outputs]] = field(default_factory=dict)
    mixed: list[Outputs] = field(default_factory=list)  # the batch, with each of the mixtures
    trails: dict[str | None, Outputs] = field(default_factory=dict)

    def __iter__(self) -> Iterator[np.ndarray]:
        for results in (*self.by_adapter.values(), self.mixed):
            for outputs in results:
                yield from outputs.values()


@dataclass
class Findings:
    actual: Results  # of the stages as they are
    sharp: Results  # of their twin, which is held to the reference
    steady: Results  # of a twin with all the stored weights: what any processor has in common


@dataclass
class Trial:
    bundle: Bundle
    comparisons: Sequence[Comparison]  # the first is of the bundle with no kept adapter
    floats: Sequence[Floats]

    def run(self) -> Findings:
        """Raises Mismatch."""
        found = self._judge(self._results(Form(self.bundle, staged=True), trails=True), True)
        for staged in forms(self.bundle.manifest)[1:]:
            joined = self._results(Form(self.bundle, staged))
            if not all(map(alike, found.actual, joined)):  # If they are, it has been judged.
                try:
                    self._judge(joined, staged)
                except Mismatch as mismatch:
                    mismatch.problem = f"in the joined graph alone, {mismatch.problem}"
                    raise
        return found

    def _judge(self, actual: Results, staged: bool) -> Findings:
        if self.bundle.manifest.precision == "fp32":
            self._compare(actual)
            return Findings(actual, actual, actual)
        sharp = self._twin_results(staged, self.floats) or actual
        self._compare(sharp)
        steady = (self._twin_results(staged, ()) or actual) if self.floats else sharp
        for each in self.comparisons:
            judge_rounded_inputs(each, *(x.by_adapter[each.adapter] for x in (actual, steady)))
        return Findings(actual, sharp, steady)

    def _twin_results(self, staged: bool, floats: Sequence[Floats]) -> Results | None:
        """None if the twin would be the bundle itself."""
        shifts = preference(self.bundle.manifest)
        with twin_of(self.bundle, staged, floats) as twin:
            if not twin.differs and shifts is None:
                return None
            form = Form(twin.bundle, staged)
            judge_kernels(twin, form, self.comparisons[0].probes[0])
            return self._results(form, shifts)

    def _results(
        self, form: Form, shifts: np.ndarray | None = None, trails: bool = False
    ) -> Results:
        results = Results()
        for each in self.comparisons:
            outputs = results.by_adapter[each.adapter] = []
            for probe in each.probes:
                try:
                    outputs.append(form.outputs(probe, [each.adapter], shifts))
                except RanksDisagree as error:
                    raise Mismatch(each, probe, error.problem) from None
            if trails:
                results.trails[each.adapter] = form.trail(each.probes[0], [each.adapter])
        for names in self._mixtures():
            results.mixed.append(form.outputs(self.comparisons[0].probes[BATCH], names, shifts))
        return results

    def _mixtures(self) -> list[Names]:
        """Adapters for the rows of one batch, so that each kept one runs beside the plain model."""
        main, *kept = self.comparisons
        if not (kept and self.bundle.manifest.slots_by_row):
            return []
        room = len(main.probes[BATCH].new_lengths[0]) - 1
        starts = range(0, len(kept), room) if room else ()
        return [[None, *(each.adapter for each in kept[at : at + room])] for at in starts]

    def _compare(self, results: Results) -> None:
        for comparison in self.comparisons:
            comparison.judge(results.by_adapter[comparison.adapter])
        main, by_name = self.comparisons[0], {each.adapter: each for each in self.comparisons}
        for names, actual in zip(self._mixtures(), results.mixed, strict=True):
            rows = main.probes[BATCH].places()[0] % len(names)
            alone = [by_name[name].expected[BATCH] for name in names]
            expected = {
                key: np.stack([alone[row][key][place] for place, row in enumerate(rows)])
                for key in actual
            }
            error = main.errors([actual], [expected]).max()
            if not error <= max(by_name[name].limit for name in names):
                raise VerificationError(
                    "The bundle does not compute what the model computes: when the rows of a batch "
                    f"have different kept adapters, {main.describe(error, actual, expected)}."
                )
