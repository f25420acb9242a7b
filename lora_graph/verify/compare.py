"""Holds a bundle's outputs to the reference's, value for value."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest, Verdict
from lora_graph.verify.blame import first_difference, wrong_ranks
from lora_graph.verify.four_bits import FourBits
from lora_graph.verify.limits import INT4_ROUNDING, LIMITS, margin
from lora_graph.verify.measure import divergence, errors, plain
from lora_graph.verify.modules import differing_sums
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import is_logits
from lora_graph.verify.reference import Eager
from lora_graph.verify.stagewise import Result

TOP1_SLACK = 0.2  # for the chance of a few near ties among a hundred tokens


@dataclass
class Comparison:
    eager: Eager
    probes: list[Probe]
    results: list[Result]  # the bundle's
    expected: list[Outputs]  # the reference's
    routed: bool
    four_bits: FourBits | None

    def __post_init__(self) -> None:
        self.manifest = self.eager.manifest
        self.actual = [result.outputs for result in self.results]
        self.limits, self.margin = LIMITS[self.manifest.precision], margin(self.manifest)

    def verdict(self) -> Verdict:
        """Raises VerificationError past a limit."""
        self._check_reference()
        largest, rms = _errors(self.manifest, self.actual, self.expected)
        verdict = Verdict(probes=len(self.probes), max_error=largest.max())
        if self.manifest.precision == "fp32":
            self._judge_fp32(verdict, largest)
        else:
            self._judge_rounded(verdict, rms)
        return verdict

    def _judge_fp32(self, verdict: Verdict, largest: np.ndarray) -> None:
        verdict.limit = self.limits.floor
        if self.limits.floor < verdict.max_error <= self.limits.ceiling:
            noisy = self.eager.run_noisy(self.probes, self.limits.rounding, reroute=False)
            noise = _errors(self.manifest, noisy, self.expected)[0].max()
            verdict.limit = self.limits.allowed(self.margin * noise)
            verdict.notes.append(
                f"This model amplifies fp32's rounding to {noise:.1e} in torch too, so its limit "
                f"is above the usual {self.limits.floor:.0e}."
            )
        self._check(largest, verdict.limit, "the largest error")

    def _judge_rounded(self, verdict: Verdict, rms: np.ndarray) -> None:
        with self._stored_errors() as unplaced:
            anchors = self.eager.run(self.probes) if self.four_bits else self.expected
        rounding = math.hypot(self.limits.rounding, INT4_ROUNDING * unplaced**0.5)
        noisy = self.eager.run_noisy(self.probes, rounding, self.routed)
        noise = _errors(self.manifest, noisy, self.expected)[1].max()
        unexplained = _errors(self.manifest, self.actual, anchors)[1] if self.four_bits else rms
        verdict.rms_error = unexplained.max()
        verdict.rms_limit = self.limits.allowed(self.margin * noise)
        self._check(unexplained, verdict.rms_limit, "the rms error")
        if rms.max() > self.limits.ceiling:
            raise VerificationError(
                f"{self.manifest.precision} is too coarse for this model: the rms error is "
                f"{rms.max():.2g} of the outputs' size (limit {self.limits.ceiling}). Export it "
                "with a higher --precision."
            )
        if self.four_bits:
            verdict.rms_with_int4 = rms.max()
        if decoder := self.manifest.decoder:
            simulated = column(noisy, decoder.logits)
            if self.four_bits:
                for rows, anchor, exact in zip(simulated, anchors, self.expected, strict=True):
                    rows += plain(anchor[decoder.logits]) - plain(exact[decoder.logits])
            self._judge_distributions(verdict, simulated, decoder.logits)

    def _stored_errors(self) -> AbstractContextManager[float]:
        if self.four_bits is None:
            return nullcontext(0.0)
        return self.four_bits.applied(self.eager.source, self.eager.reference.module)

    def _judge_distributions(
        self, verdict: Verdict, simulated: list[np.ndarray], name: str
    ) -> None:
        expected = column(self.expected, name)
        kl, top1 = verdict.kl, verdict.top1 = divergence(column(self.actual, name), expected)
        simulated_kl, simulated_top1 = divergence(simulated, expected)
        # KL grows with an error's square, and a few uncertain tokens make up most of it.
        verdict.kl_limit = max(2 * self.margin**2 * simulated_kl, self.limits.floor**2)
        verdict.top1_limit = max(1 - self.margin * (1 - simulated_top1) - TOP1_SLACK, 0)
        if not kl <= verdict.kl_limit:
            self._fail(0, f"the KL divergence is {kl:.2g} (limit {verdict.kl_limit:.2g})")
        if top1 < verdict.top1_limit:
            self._fail(0, f"top-1 agreement is {top1:.0%} (at least {verdict.top1_limit:.0%})")

    def _check_reference(self) -> None:
        values = [value for outputs in self.expected for value in outputs.values()]
        if not any(np.isfinite(value).any() for value in values):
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
        with self._stored_errors():
            differing = differing_sums(self.eager, self.probes[index], self.results[index].trail)
        raise VerificationError(
            f"The bundle does not compute what the model computes: {problem}. "
            + first_difference(self.manifest, differing)
            + wrong_ranks(self.manifest, self.actual[index], self.expected[index])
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
