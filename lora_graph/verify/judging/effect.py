"""How much of an adapter's effect a bundle has: 1 is all of it, and 0 is a lost adapter."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime.record.measure import plain, root_mean_square
from lora_graph.runtime.record.probe import Outputs
from lora_graph.verify.judging.compare import Comparison, finely_scored
from lora_graph.verify.judging.limits import SLOPE_TOLERANCE, SMALLEST_EFFECT
from lora_graph.verify.judging.runs import Runs

Change = tuple[Sequence[Outputs], Sequence[Outputs]]  # with the adapter, and without


def judge_folded(verdict: Verdict, main: Comparison, actual: Outputs, runs: Runs) -> None:
    """`actual` is what the first probe gave."""
    without_adapter, source = main.eager.reference.without_adapter, main.eager.source
    if main.manifest.precision != "fp32":
        # Rounding may drown the effect in the outputs, but averages out over the weights.
        stored = runs.stored_slope()
        if stored is None and not source.updates:
            return
        is_clear = stored is not None and 4 * stored.standard_error < SLOPE_TOLERANCE
        slope = stored.value if stored and is_clear else None
    elif without_adapter:
        with without_adapter():
            base = main.eager.run(main.probes[:1])
        slope = _output_slope(([actual], base), (main.expected[:1], base), SMALLEST_EFFECT)
    else:
        return
    _judge(verdict, slope, "The adapter", main)
    verdict.adapter_slope = slope


def judge_kept(verdict: Verdict, kept: Comparison, main: Comparison, ours: Change) -> None:
    """`ours` is what the kept adapter's probes gave, and what they gave with none."""
    sides = (*ours, kept.expected, main.expected)
    fine = [[finely_scored(main.manifest, x) for x in side[: len(kept.probes)]] for side in sides]
    smallest = max(10 * kept.error, SMALLEST_EFFECT)
    slope = _output_slope((fine[0], fine[1]), (fine[2], fine[3]), smallest)
    _judge(verdict, slope, f"The kept adapter {kept.adapter!r}", main)


def _judge(verdict: Verdict, slope: float | None, adapter: str, main: Comparison) -> None:
    if slope is None:
        verdict.notes.append(f"{adapter} has no measurable effect in {main.manifest.precision}.")
    elif not abs(slope - 1) <= SLOPE_TOLERANCE:
        raise VerificationError(
            f"{adapter} did not survive: the bundle has {abs(slope):.0%} of its effect, where "
            f"{1 - SLOPE_TOLERANCE:.0%} to {1 + SLOPE_TOLERANCE:.0%} is required."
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
