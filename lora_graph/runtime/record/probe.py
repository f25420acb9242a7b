"""A probe: inputs that the reference and the bundle both run, and which outputs to compare."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

# An output's compared values, as [places, width], by the output's name.
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Feed:
    """A decoder's row r holds `past[r]` tokens, and is fed `new[r]` more."""

    past: list[int]
    new: list[int]
    wanted: list[list[int]]  # the compared places among each row's new tokens

    def tokens(self, ids: np.ndarray) -> list[list[int]]:
        rows = zip(ids.tolist(), self.past, self.new, strict=True)
        return [row[past : past + new] for row, past, new in rows]


@dataclass(frozen=True)
class Probe:
    """The reference takes `inputs` whole. A decoder's bundle takes its ids in steps."""

    name: str
    inputs: dict[str, np.ndarray]
    new_lengths: list[list[int]] = field(default_factory=list)  # of each row, for each step
    first: int = 0  # a decoder's earlier positions are not compared, which keeps logits small
    real: np.ndarray | None = None  # [batch, seq], False at the padding of any other model's input

    def feeds(self) -> Iterator[Feed]:
        past = [0] * len(self.new_lengths[0])
        for new in self.new_lengths:
            wanted = [
                list(range(max(self.first - p, 0), n)) for p, n in zip(past, new, strict=True)
            ]
            yield Feed(past, new, wanted)
            past = [p + n for p, n in zip(past, new, strict=True)]

    def places(self) -> np.ndarray:
        """The row and the position of each place that a decoder is compared at: [2, places]."""
        return np.array(
            [
                (row, feed.past[row] + place)
                for feed in self.feeds()
                for row, places in enumerate(feed.wanted)
                for place in places
            ]
        ).T

    def compared(self, value: np.ndarray, start: int = 0) -> np.ndarray:
        """The compared places of a value of the whole input, which begins at position `start`."""
        if self.new_lengths:
            rows, positions = self.places()
            value = value[rows, positions - start]
        elif self.real is not None and value.shape[:2] == self.real.shape:
            value = value[self.real]  # What a model leaves at its padding is nobody's result.
        return as_matrix(value)


def as_matrix(value: np.ndarray) -> np.ndarray:
    width = value.shape[-1] if value.ndim > 1 else 1
    return value.reshape(value.size // max(width, 1), width).astype(np.float32, copy=False)
