"""The kinds of state: how each is sized, copied and rolled back."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import State, StateKind


@dataclass(frozen=True)
class Kind:
    grows: bool  # by a place on axis 2 for each token, and only the places in use are copied
    rewinds: bool  # by lowering the row's length; any other is rolled back from a copy

    def shape(self, state: State, rows: int, capacity: int) -> list[int]:
        return [rows, *(capacity if isinstance(size, str) else size for size in state.shape[1:])]

    def part(self, row: np.ndarray, length: int) -> np.ndarray:
        """What matters of one row's state after `length` tokens."""
        return row[:, :length] if self.grows else row


KINDS: dict[StateKind, Kind] = {
    "appended": Kind(grows=True, rewinds=True),
    "recurrent": Kind(grows=False, rewinds=False),
    "write_once": Kind(grows=False, rewinds=True),  # in a request's `Memory`, not in the pool
}


def rewinds(states: Iterable[State]) -> bool:
    """Whether these states hold every earlier point of their sequence too."""
    return all(KINDS[state.kind].rewinds for state in states)


@dataclass(frozen=True)
class Footprint:
    """Bytes over all ranks, so that every rank decides alike."""

    row: int = 0
    token: int = 0
    pair: int = 0  # of tokens, where each step reruns the sequence
    source: int = 0  # for each token that an encoder read

    @classmethod
    def of(cls, manifest: Manifest) -> "Footprint":
        row = token = source = 0
        for state in (x for shard in manifest.shards for x in shard.every_state):
            kind = KINDS[state.kind]
            size = math.prod(kind.shape(state, 1, 1)) * np.dtype(state.dtype).itemsize
            if kind.grows:
                token += size
            elif any(isinstance(axis, str) for axis in state.shape[1:]):
                source += 2 * size
            else:
                row += 2 * size  # with the copy that it is rolled back from, or stacked into
        return cls(row, token, manifest.decoder.pair_bytes if manifest.decoder else 0, source)

    def size(self, rows: int, length: int, source: int = 0) -> int:
        return rows * (self.row + source * self.source + length * (self.token + length * self.pair))
