"""Sketches: a few numbers per row that differ wherever the rows do."""

import numpy as np

HUGE = 1e30  # from here on a value is a mask, not a magnitude


def sketch(rows: np.ndarray, buckets: int) -> np.ndarray:
    """Signed sums over runs of columns: [n, width] -> [n, at most `buckets`].

    Every column counts, and the root mean square of a row, or of an error in it, is kept.
    """
    width = rows.shape[1]
    run = run_length(width, buckets)
    # numpy promises never to change RandomState's stream, so stored sketches stay valid.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), width) / np.float32(
        run**0.5
    )
    signed = rows * signs
    signed[np.abs(rows) >= HUGE] = 0
    if signed.size == 0:
        return signed
    return np.add.reduceat(signed, np.arange(0, width, run), axis=1)


def run_length(width: int, buckets: int) -> int:
    return max(-(-width // buckets), 1)
