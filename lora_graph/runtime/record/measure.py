"""How far one set of outputs is from another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lora_graph.runtime.record.sketch import HUGE


@dataclass(frozen=True)
class Errors:
    """One for each probe. Each is infinite where the shapes differ, or a NaN or a mask does."""

    largest: list[float]  # against the largest expected value of all probes
    rms: list[float]  # against the root mean square of all probes' expected values


@np.errstate(all="ignore")
def errors(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], logits: bool = False
) -> Errors:
    """A shift of a whole row of `logits` changes no probability, so it does not count in `rms`."""
    largest, rms, peak, power, count = [], [], 0.0, 0.0, 0
    for ours, theirs in zip(actual, expected, strict=True):
        finite = plain(theirs)
        error = _difference(ours, theirs)
        largest.append(_peak(error))
        peak = max(peak, _peak(finite))
        rms.append(root_mean_square(centred(error) if logits else error))
        power += root_mean_square(centred(finite) if logits else finite) ** 2 * finite.size
        count += finite.size
    scale = (power / max(count, 1)) ** 0.5
    return Errors([_ratio(e, peak) for e in largest], [_ratio(e, scale) for e in rms])


@np.errstate(all="ignore")
def divergence(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> tuple[float, float]:
    """Of rows of logits: the mean KL(expected ‖ actual), and the share with the same top token."""
    kl, agree = [], []
    for ours, theirs in zip(actual, expected, strict=True):
        for our_row, their_row in zip(ours, theirs, strict=True):
            p, q = _log_softmax(their_row), _log_softmax(our_row)
            kl.append(np.nansum(np.exp(p) * (p - q)))
            agree.append(our_row.argmax() == their_row.argmax())
    return max(float(np.mean(kl)), 0.0), float(np.mean(agree))


def centred(rows: np.ndarray) -> np.ndarray:
    return rows - plain(rows).mean(axis=1, keepdims=True) if rows.size else rows


def root_mean_square(values: np.ndarray) -> float:
    peak = _peak(values)
    if peak == 0 or not np.isfinite(peak):
        return peak
    return peak * float(np.square(values / np.float32(peak)).mean()) ** 0.5


def _peak(values: np.ndarray) -> float:
    peak = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return np.inf if np.isnan(peak) else peak


def plain(values: np.ndarray) -> np.ndarray:
    """With zeros for masks, such as the -inf of a banned token, and for NaN."""
    return values if _peak(values) < HUGE else np.where(np.abs(values) < HUGE, values, 0)


def _difference(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if actual.shape != expected.shape:
        return np.full((1, 1), np.inf)
    if _peak(expected) < HUGE:
        return actual - expected
    actual, expected = actual.clip(-HUGE, HUGE), expected.clip(-HUGE, HUGE)
    return np.where(np.isnan(actual) & np.isnan(expected), 0, actual - expected)


def _ratio(error: float, scale: float) -> float:
    return 0.0 if error == 0 else error / scale if scale else np.inf


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())


@np.errstate(all="ignore")
def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The rms of each row's relative error, since one token's values may dwarf all the others'."""
    if actual.shape != expected.shape:
        return np.inf
    sizes = np.linalg.norm(expected, axis=1, keepdims=True)
    sizes += 0.1 * np.median(sizes) + 1e-30
    return errors([actual / sizes], [expected / sizes]).rms[0]


def alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Equal, but for the order in which a kernel adds."""
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    scale = _peak(plain(first))
    return np.allclose(first, second, rtol=0, atol=1e-5 * scale, equal_nan=True)
