"""Judges every form of a bundle on its probes: as it runs, and as its twin does."""

from dataclasses import dataclass

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.runtime.record.measure import alike
from lora_graph.verify.judging.compare import Mismatch
from lora_graph.verify.judging.rounding import judge_rounded_inputs
from lora_graph.verify.judging.runs import BATCH, Results, Runs


@dataclass
class Findings:
    actual: Results  # of the stages as they are
    sharp: Results  # of their twin, which is held to the reference
    steady: Results  # of a twin with all the stored weights: what any processor has in common


@dataclass
class Trial:
    runs: Runs

    def run(self) -> Findings:
        """Raises Mismatch."""
        found = self._judge(self.runs.stages(), staged=True)
        if not self.runs.bundle.manifest.joined:
            return found
        joined = self.runs.joined()
        if not all(map(alike, found.actual, joined)):  # If they are, it has been judged.
            try:
                self._judge(joined, staged=False)
            except Mismatch as mismatch:
                mismatch.problem = f"in the joined graph alone, {mismatch.problem}"
                raise
        return found

    def _judge(self, actual: Results, staged: bool) -> Findings:
        runs = self.runs
        if runs.bundle.manifest.precision == "fp32":
            self._compare(actual)
            return Findings(actual, actual, actual)
        sharp = runs.twin(staged, with_floats=True) or actual
        self._compare(sharp)
        steady = (runs.twin(staged, with_floats=False) or actual) if runs.floats else sharp
        for each in runs.comparisons:
            judge_rounded_inputs(each, *(x.by_adapter[each.adapter] for x in (actual, steady)))
        return Findings(actual, sharp, steady)

    def _compare(self, results: Results) -> None:
        comparisons = self.runs.comparisons
        for comparison in comparisons:
            comparison.judge(results.by_adapter[comparison.adapter])
        main, by_name = comparisons[0], {each.adapter: each for each in comparisons}
        for names, actual in zip(self.runs.mixtures(), results.mixed, strict=True):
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
