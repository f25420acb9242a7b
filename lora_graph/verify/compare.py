"""Holds a bundle's outputs to the reference's, value for value."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest.verdict import Verdict
from lora_graph.verify.agreement import ends_in_split_logits
from lora_graph.verify.blame import distance, first_difference, wrong_ranks
from lora_graph.verify.four_bits import FourBits
from lora_graph.verify.limits import COARSE, INT4_ROUNDING, LIMITS, TOP1_SLACK, UNRELATED, allowance
from lora_graph.verify.measure import divergence, errors, plain
from lora_graph.verify.modules import differing_sums, module_outputs
from lora_graph.verify.noise import Noise
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.record import is_logits
from lora_graph.verify.reference import Eager
from lora_graph.verify.stagewise import Result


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
        self.exact = self.manifest.precision == "fp32"
        self.limits, self.allowance = LIMITS[self.manifest.precision], allowance(self.manifest)
        self.rounding = self.limits.rounding

    def verdict(self) -> Verdict:
        """Raises VerificationError past a limit."""
        if not any(np.isfinite(v).any() for outputs in self.expected for v in outputs.values()):
            raise VerificationError(
                "The model itself gives no finite output in eager torch, so nothing can be "
                "compared. Check its weights, and its adapter's, for NaN."
            )
        largest, rms = self._errors(self.actual, self.expected)
        verdict = Verdict(probes=len(self.probes), max_error=largest.max())
        if self.exact:
            self._judge_exact(verdict, largest)
        # Below fp32 this names the place better than the noisy numbers can, so it comes first.
        apart_from = self.results[0].apart_from
        if apart_from and ends_in_split_logits(self.manifest):
            raise VerificationError(
                "The ranks' hidden states differ, so a collective is missing, or a weight that all "
                f"hold differs. The first module that differs is {apart_from}."
            )
        if not self.exact:
            self._judge_rounded(verdict, rms)
        return verdict

    def _judge_exact(self, verdict: Verdict, largest: np.ndarray) -> None:
        verdict.limit = self.limits.floor
        if self.limits.floor < verdict.max_error <= self.limits.ceiling:
            verdict.limit, _ = self._limit(verdict.max_error)
            verdict.notes.append(
                "This model amplifies fp32's rounding in torch too, so its limit is above the "
                f"usual {self.limits.floor:.0e}."
            )
        self._check(largest, verdict.limit, "the largest error")

    def _judge_rounded(self, verdict: Verdict, rms: np.ndarray) -> None:
        anchors, unexplained = self.expected, rms
        if self.four_bits:
            with self._stored_errors() as unplaced:
                anchors = self.eager.run(self.probes)
            self.rounding = math.hypot(self.rounding, INT4_ROUNDING * unplaced**0.5)
            unexplained = self._errors(self.actual, anchors)[1]
            verdict.rms_with_int4 = float(rms.max())
        verdict.rms_error = float(unexplained.max())
        verdict.rms_limit, noisy = self._limit(verdict.rms_error)
        self._check(unexplained, verdict.rms_limit, "the rms error")
        if rms.max() > COARSE:
            coarse = (
                f"{self.manifest.precision} is coarse for this model: the rms error is "
                f"{rms.max():.2g} of the outputs' size. Prefer a higher --precision."
            )
            if rms.max() > UNRELATED:
                raise VerificationError(f"Nothing is left of the model's outputs. {coarse}")
            verdict.notes.append(coarse)
        if decoder := self.manifest.decoder:
            simulated, expected = (column(o, decoder.logits) for o in (noisy, self.expected))
            if self.four_bits:
                for rows, anchor, exact in zip(simulated, anchors, expected, strict=True):
                    rows += plain(anchor[decoder.logits]) - plain(exact)
            actual = divergence(column(self.actual, decoder.logits), expected)
            self._judge_distributions(verdict, actual, divergence(simulated, expected))

    def _judge_distributions(
        self, verdict: Verdict, actual: tuple[float, float], simulated: tuple[float, float]
    ) -> None:
        kl, top1 = verdict.kl, verdict.top1 = actual
        margin = self.allowance.margin
        # KL grows with an error's square, and a few uncertain tokens make up most of it.
        verdict.kl_limit = max(1.5 * margin**2 * simulated[0], self.limits.floor**2)
        verdict.top1_limit = max(1 - 1.5 * (1 - simulated[1]) - TOP1_SLACK, 0)
        if not kl <= verdict.kl_limit:
            self._fail(0, f"the KL divergence is {kl:.2g} (limit {verdict.kl_limit:.2g})")
        if top1 < verdict.top1_limit:
            self._fail(0, f"top-1 agreement is {top1:.0%} (at least {verdict.top1_limit:.0%})")

    def _limit(self, error: float) -> tuple[float, list[Outputs]]:
        """The limit that noise gives, and its outputs. A draw may by chance do little harm."""
        limit = 0.0
        for seed in range(self.allowance.draws):
            with self._noise(seed):
                noisy = self.eager.run(self.probes)
            noise = self._errors(noisy, self.expected)[0 if self.exact else 1].max()
            limit = max(limit, self.limits.allowed(self.allowance.margin * float(noise)))
            if not limit < error <= self.limits.ceiling:
                break
        return limit, noisy

    def _noise(self, seed: int) -> Noise:
        return Noise(
            self.rounding,
            seed,
            reroute=self.routed and not self.exact,
            pooled=not self.manifest.decoder,
        )

    def _stored_errors(self) -> AbstractContextManager[float]:
        if self.four_bits is None:
            return nullcontext(0.0)
        return self.four_bits.applied(self.eager.source, self.eager.reference.module)

    def _errors(self, actual: list[Outputs], expected: list[Outputs]) -> np.ndarray:
        """Each probe's largest error and its rms error, on its worst output: [2, probes]."""
        by_output = [
            errors(column(actual, name), column(expected, name), is_logits(self.manifest, name))
            for name in expected[0]
        ]
        return np.max([(found.largest, found.rms) for found in by_output], axis=0)

    def _check(self, errors: np.ndarray, limit: float, measure: str) -> None:
        for index in np.flatnonzero(~(errors <= limit)).tolist():
            actual, expected = self.actual[index], self.expected[index]
            problem = f"{measure} is {errors[index]:.2g} of the outputs' size (limit {limit:.2g})"
            if not np.isfinite(errors[index]):
                problem = "it gives NaN or inf where the model does not, or the reverse"
            if any(actual[name].shape != expected[name].shape for name in expected):
                problem = "an output has another shape"
            self._fail(index, f"on {self.probes[index].name}, {problem}")

    def _fail(self, index: int, problem: str) -> None:
        probe, trail = self.probes[index], self.results[index].trail
        seen = module_outputs(self.eager, probe)
        with self._noise(0):
            noisy = module_outputs(self.eager, probe)
        noise = {path: distance(noisy[path], seen[path]) for path in seen.keys() & noisy.keys()}
        if self.four_bits:
            with self._stored_errors():
                seen = module_outputs(self.eager, probe)
        raise VerificationError(
            f"The bundle does not compute what the model computes: {problem}. "
            + first_difference(self.manifest, differing_sums(self.eager, trail, seen, noise))
            + wrong_ranks(self.manifest, self.actual[index], self.expected[index])
        )


def column(results: Sequence[Outputs], name: str) -> list[np.ndarray]:
    return [outputs[name] for outputs in results]
