"""Where a tensor's values lie, once there are several ranks."""

from dataclasses import dataclass

import numpy as np

from lora_graph.weights.recipes import ZEROS

Runs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Replicate:
    """Every rank holds the whole tensor."""


@dataclass(frozen=True)
class Partial:
    """Every rank holds one term of a sum."""


@dataclass(frozen=True)
class Split:
    """Rank r holds the runs (start, count) `units[r]` along `dim`.

    A run that starts at ZEROS is padding. Several ranks may hold a copy of one unit.
    """

    dim: int
    units: tuple[Runs, ...]

    def indices(self, rank: int) -> np.ndarray:
        return np.concatenate(
            [
                np.full(count, ZEROS) if start == ZEROS else np.arange(start, start + count)
                for start, count in self.units[rank]
            ]
        )

    def width(self, rank: int) -> int:
        return sum(count for _, count in self.units[rank])


Placement = Replicate | Partial | Split
