"""Holds a bundle's outputs to the reference's, value for value."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Manifest
from lora_graph.runtime.record.measure import errors
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.runtime.record.stored import is_logits
from lora_graph.verify.judging.limits import Tolerance, allowance
from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.reference.noise import Noise
from lora_graph.verify.reference.placing import placed
from lora_graph.verify.reference.rounded import RoundedWeight

_FINE_TOKENS = 128  # A head in two steps scores at least so many finely.


@dataclass
class Mismatch(Exception):
    comparison: "Comparison"
    probe: Probe
    problem: str
    actual: Outputs = field(default_factory=dict)
    expected: Outputs = field(default_factory=dict)


@dataclass
class Comparison:
    """The probes of the bundle as it is, or with one kept adapter."""

    adapter: str | None
    eager: Eager
    weights: Sequence[RoundedWeight]  # whose errors the reference has
    tolerance: Tolerance
    probes: list[Probe] = field(default_factory=list)
    expected: list[Outputs] = field(default_factory=list)
    error: float = 0.0  # the worst so far

    def __post_init__(self) -> None:
        self.manifest, self.limit = self.eager.manifest, self.tolerance.floor
        self._draws = 0

    def stored_weights(self) -> AbstractContextManager[None]:
        return placed(self.eager, self.weights)

    @property
    def closest_tie(self) -> float:
        return min(self.eager.closest_ties.values(), default=math.inf)

    def judge(self, actual: Sequence[Outputs]) -> None:
        """Raises Mismatch if what the probes gave, with unrounded inputs, is past the limit."""
        found = self.errors(actual, self.expected)
        draws = allowance(self.manifest).draws  # A draw may by chance do little harm.
        while self.limit < found.max() <= self.tolerance.ceiling and self._draws < draws:
            self.limit = self.noisy_limit()
        for index in np.flatnonzero(~(found <= self.limit)).tolist():
            ours, theirs = actual[index], self.expected[index]
            problem = self.describe(found[index], ours, theirs)
            raise Mismatch(self, self.probes[index], problem, ours, theirs)
        self.error = max(self.error, float(found.max()))

    def errors(self, actual: Sequence[Outputs], expected: Sequence[Outputs]) -> np.ndarray:
        ours, theirs = [
            [finely_scored(self.manifest, x) for x in side] for side in (actual, expected)
        ]
        return worst_errors(self.manifest, ours, theirs, self.tolerance.measure)

    def describe(self, error: float, actual: Outputs, expected: Outputs) -> str:
        if any(actual[name].shape != expected[name].shape for name in expected):
            return "an output has another shape"
        if not np.isfinite(error):
            return "it gives NaN or inf where the model does not, or the reverse"
        size = f"{error:.2g} of the outputs' size (limit {self.limit:.2g})"
        return f"the {self.tolerance.measure} error is {size}"

    def noisy_limit(self) -> float:
        """The limit after one more draw of noise."""
        reroute = self.tolerance.measure == "rms"
        noise = Noise(
            self.tolerance.rounding, self._draws, reroute=reroute, pooled=not self.manifest.decoder
        )
        ties = dict(self.eager.closest_ties)
        with self.stored_weights(), noise:
            noisy = self.eager.run(self.probes)
        self.eager.closest_ties, self._draws = ties, self._draws + 1
        error = allowance(self.manifest).margin * float(self.errors(noisy, self.expected).max())
        return max(self.limit, self.tolerance.allowed(error))


def preference(manifest: Manifest) -> Outputs:
    """The input that makes a head in two steps score the same tokens finely at every place."""
    if not (manifest.decoder and manifest.decoder.preference and manifest.vocab_layout):
        return {}
    shifts = np.zeros(size := manifest.vocab_layout.vocab_size, np.float32)
    shifts[np.linspace(0, size - 1, _FINE_TOKENS).astype(int)] = 1e9
    return {manifest.decoder.preference: shifts}


def finely_scored(manifest: Manifest, outputs: Outputs) -> Outputs:
    for shifts in preference(manifest).values():
        outputs = {
            name: rows[:, shifts > 0] if is_logits(manifest, name) else rows
            for name, rows in outputs.items()
        }
    return outputs


def worst_errors(
    manifest: Manifest, actual: Sequence[Outputs], expected: Sequence[Outputs], measure: str
) -> np.ndarray:
    """Each probe's "largest" or "rms" error, on its worst output."""
    by_output = [
        errors(column(actual, name), column(expected, name), is_logits(manifest, name))
        for name in expected[0]
    ]
    return np.max([getattr(found, measure) for found in by_output], axis=0)


def require_finite(expected: Sequence[Outputs]) -> None:
    if not any(np.isfinite(value).any() for outputs in expected for value in outputs.values()):
        raise VerificationError(
            "The model itself gives no finite output in eager torch, so nothing can be "
            "compared. Check its weights, and its adapter's, for NaN."
        )


def column(results: Sequence[Outputs], name: str) -> list[np.ndarray]:
    return [outputs[name] for outputs in results]
