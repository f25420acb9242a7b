"""How much of an adapter's effect a bundle has: 1 is all of it, and 0 is a lost adapter."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime.bundle import Bundle
from lora_graph.verify.compare import Comparison
from lora_graph.verify.limits import KEPT_SLOPE_TOLERANCE, SLOPE_TOLERANCE, SMALLEST_EFFECT
from lora_graph.verify.measure import plain, root_mean_square
from lora_graph.verify.probe import Outputs
from lora_graph.weights.serial import Parameters
from lora_graph.weights.survival import stored_slope

Change = tuple[Sequence[Outputs], Sequence[Outputs]]  # with the adapter, and without


def judge_folded(verdict: Verdict, main: Comparison, bundle: Bundle) -> None:
    without_adapter, source = main.eager.reference.without_adapter, main.eager.source
    if main.manifest.precision != "fp32":
        # Rounding may drown the effect in the outputs, but averages out over the weights.
        stored = stored_slope(bundle.path, Parameters(source.weights, source.updates))
        if stored is None and not source.updates:
            return
        is_clear = stored is not None and 4 * stored.standard_error < SLOPE_TOLERANCE
        slope = stored.value if stored and is_clear else None
    elif without_adapter:
        with without_adapter():
            base = main.eager.run(main.probes[:1])
        slope = _output_slope((main.actual[:1], base), (main.expected[:1], base), SMALLEST_EFFECT)
    else:
        return
    _judge(verdict, slope, "The adapter", SLOPE_TOLERANCE, main)
    verdict.adapter_slope = slope


def judge_kept(verdict: Verdict, kept: Comparison, main: Comparison, name: str) -> Verdict:
    """The bundle runs with and without a kept adapter, so its weights' rounding cancels."""
    try:
        own = kept.verdict()
    except VerificationError as failure:
        raise VerificationError(f"With the kept adapter {name!r}: {failure}") from failure
    count = len(kept.probes)
    ours, theirs = (kept.actual, main.actual[:count]), (kept.expected, main.expected[:count])
    slope = _output_slope(ours, theirs, max(own.rms_error or 0, SMALLEST_EFFECT))
    _judge(verdict, slope, f"The kept adapter {name!r}", KEPT_SLOPE_TOLERANCE, main)
    return own


def _judge(
    verdict: Verdict, slope: float | None, adapter: str, tolerance: float, main: Comparison
) -> None:
    if slope is None:
        verdict.notes.append(f"{adapter} has no measurable effect in {main.manifest.precision}.")
    elif not abs(slope - 1) <= tolerance:
        raise VerificationError(
            f"{adapter} did not survive: the bundle has {abs(slope):.0%} of its effect, where "
            f"{1 - tolerance:.0%} to {1 + tolerance:.0%} is required."
        )


def _output_slope(ours: Change, theirs: Change, smallest: float) -> float | None:
    """The slope of our change on theirs, if theirs is more than `smallest` of the outputs' size."""
    effect = _difference(*theirs)
    if not root_mean_square(effect) > smallest * root_mean_square(_vector(theirs[0])):
        return None
    return float(_difference(*ours) @ effect / (effect @ effect))


def _difference(adapted: Sequence[Outputs], base: Sequence[Outputs]) -> np.ndarray:
    """A kept adapter's head may have fewer labels."""
    pairs = zip(adapted, base, strict=True)
    cut = [{name: old[name][:, : new[name].shape[1]] for name in new} for new, old in pairs]
    return _vector(adapted) - _vector(cut)


def _vector(results: Sequence[Outputs]) -> np.ndarray:
    values = [plain(value).ravel() for outputs in results for value in outputs.values()]
    return np.concatenate(values, dtype=np.float64)
