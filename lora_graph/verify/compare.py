"""Holds a bundle's outputs to the reference's, value for value."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest, Verdict
from lora_graph.verify.blame import first_difference, wrong_ranks
from lora_graph.verify.limits import LIMITS, margin
from lora_graph.verify.measure import divergence, errors
from lora_graph.verify.modules import differing_sums
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import is_logits
from lora_graph.verify.reference import Eager
from lora_graph.verify.stagewise import Result

TOP1_SLACK = 0.1  # for the chance of a few near ties among a hundred tokens


class Comparison:
    def __init__(
        self, eager: Eager, probes: list[Probe], results: list[Result], expected: list[Outputs]
    ) -> None:
        self.eager, self.manifest = eager, eager.manifest
        self.probes, self.results, self.expected = probes, results, expected
        self.actual = [result.outputs for result in results]
        self.limits, self.margin = LIMITS[self.manifest.precision], margin(self.manifest)

    def verdict(self) -> Verdict:
        """Raises VerificationError past a limit."""
        self._check_reference()
        largest, rms = _errors(self.manifest, self.actual, self.expected)
        verdict = Verdict(probes=len(self.probes), max_error=largest.max())
        if self.manifest.precision == "fp32":
            verdict.limit = self.limits.floor
            if self.limits.floor < verdict.max_error <= self.limits.ceiling:
                rounded, _ = _errors(self.manifest, self._rounded(), self.expected)
                verdict.limit = self.limits.allowed(self.margin * rounded.max())
                verdict.notes.append(
                    f"This model amplifies fp32's rounding to {rounded.max():.1e} in torch too, so "
                    f"its limit is above the usual {self.limits.floor:.0e}."
                )
            self._check(largest, verdict.limit, "the largest error")
            return verdict

        self._check(rms, self.limits.ceiling, "the root mean square error")
        rounded_outputs = self._rounded()
        _, rounded = _errors(self.manifest, rounded_outputs, self.expected)
        verdict.rms_error = rms.max()
        verdict.rms_limit = self.limits.allowed(self.margin * rounded.max())
        self._check(rms, verdict.rms_limit, "the root mean square error")
        if self.manifest.decoder:
            self._judge_distributions(verdict, rounded_outputs, self.manifest.decoder.logits)
        return verdict

    def _rounded(self) -> list[Outputs]:
        return self.eager.run_rounded(self.probes, self.limits.rounding)

    def _judge_distributions(self, verdict: Verdict, rounded: list[Outputs], name: str) -> None:
        expected = column(self.expected, name)
        kl, top1 = verdict.kl, verdict.top1 = divergence(column(self.actual, name), expected)
        rounded_kl, rounded_top1 = divergence(column(rounded, name), expected)
        # KL grows with an error's square, and a few uncertain tokens make up most of it.
        verdict.kl_limit = max(2 * self.margin**2 * rounded_kl, self.limits.floor**2)
        verdict.top1_limit = max(1 - self.margin * (1 - rounded_top1) - TOP1_SLACK, 0)
        if not kl <= verdict.kl_limit:
            self._fail(0, f"the KL divergence is {kl:.2g} (limit {verdict.kl_limit:.2g})")
        if top1 < verdict.top1_limit:
            self._fail(0, f"top-1 agreement is {top1:.0%} (at least {verdict.top1_limit:.0%})")

    def _check_reference(self) -> None:
        values = [value for outputs in self.expected for value in outputs.values()]
        if not any(np.isfinite(value[:1]).any() or np.isfinite(value).any() for value in values):
            raise VerificationError(
                "The model itself gives no finite output in eager torch, so nothing can be "
                "compared. Check its weights, and its adapter's, for NaN."
            )

    def _check(self, errors: np.ndarray, limit: float, measure: str) -> None:
        for index in np.flatnonzero(~(errors <= limit)):
            actual, expected = self.actual[index], self.expected[index]
            problem = f"{measure} is {errors[index]:.2g} of the outputs' size (limit {limit:.2g})"
            if not np.isfinite(errors[index]):
                problem = "it gives NaN or inf where the model does not, or the reverse"
            if any(actual[name].shape != expected[name].shape for name in expected):
                problem = "an output has another shape"
            self._fail(index, f"on {self.probes[index].name}, {problem}")

    def _fail(self, index: int, problem: str) -> None:
        differing = differing_sums(self.eager, self.probes[index], self.results[index].trail)
        remedy = "" if self.manifest.precision == "fp32" else " Try a higher --precision."
        raise VerificationError(
            f"The bundle does not compute what the model computes: {problem}. "
            + first_difference(self.manifest, differing)
            + wrong_ranks(self.manifest, self.actual[index], self.expected[index])
            + remedy
        )


def column(results: Sequence[Outputs], name: str) -> list[np.ndarray]:
    return [outputs[name] for outputs in results]


def _errors(
    manifest: Manifest, actual: list[Outputs], expected: list[Outputs]
) -> tuple[np.ndarray, np.ndarray]:
    """Each probe's largest and root mean square errors, on its worst output."""
    by_output = [
        errors(column(actual, name), column(expected, name), is_logits(manifest, name))
        for name in expected[0]
    ]
    return np.max([e.largest for e in by_output], 0), np.max([e.rms for e in by_output], 0)
