"""How much of an adapter's effect a bundle has: 1 is all of it, and 0 is a lost adapter."""

from collections.abc import Sequence

import numpy as np

from lora_graph.errors import VerificationError
from lora_graph.manifest import Verdict
from lora_graph.verify.limits import SLOPE_TOLERANCE, SMALLEST_EFFECT
from lora_graph.verify.measure import root_mean_square, shift, slope
from lora_graph.verify.probe import Outputs


def output_slope(
    ours: tuple[Sequence[Outputs], Sequence[Outputs]],
    theirs: tuple[Sequence[Outputs], Sequence[Outputs]],
    smallest: float = SMALLEST_EFFECT,
) -> float | None:
    """The slope of our change on the reference's. Each pair is (adapted, base) outputs.

    None if the reference's changes by less than `smallest` of its size.
    """
    adapted, base = map(_arrays, theirs)
    effect = shift(adapted, base)
    size = root_mean_square(shift(adapted, [np.zeros((1, 1), np.float32)] * len(adapted)))
    if not root_mean_square(effect) > smallest * size:
        return None
    return slope(shift(*map(_arrays, ours)), effect)


def judge_slope(
    verdict: Verdict, slope: float | None, adapter: str, tolerance: float = SLOPE_TOLERANCE
) -> None:
    if slope is None:
        verdict.notes.append(f"{adapter} has no measurable effect.")
    elif not abs(slope - 1) <= tolerance:
        raise VerificationError(
            f"{adapter} did not survive: the bundle has {slope:.0%} of its effect, where "
            f"{1 - tolerance:.0%} to {1 + tolerance:.0%} is required."
        )


def _arrays(results: Sequence[Outputs]) -> list[np.ndarray]:
    return [value for outputs in results for value in outputs.values()]
