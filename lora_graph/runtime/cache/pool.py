"""The states of a batch of sequences, one sequence to a row."""

from collections.abc import Sequence

import numpy as np

from lora_graph.manifest.graphs import State
from lora_graph.runtime.cache.kinds import KINDS
from lora_graph.runtime.execute.buffers import Arrays, zeros


class Pool:
    """A row's states travel as `Arrays`, by the names of their pasts."""

    def __init__(self, states: Sequence[State], rows: int, capacity: int) -> None:
        self.states, self.rows, self.capacity = states, rows, capacity
        self._kinds = {state.past: KINDS[state.kind] for state in states}
        self._arrays = {state.past: self._new(state) for state in states}
        self._next = {s.past: self._new(s) for s in states if s.present and not s.in_place}

    def bind(self, first_row: int, count: int) -> tuple[Arrays, Arrays]:
        """The pasts and presents of adjacent rows. Call `commit` once the presents are written."""
        rows, nexts = slice(first_row, first_row + count), self._arrays | self._next
        pasts = {name: array[rows] for name, array in self._arrays.items()}
        return pasts, {s.present: nexts[s.past][rows] for s in self.states if s.present}

    def commit(self, first_row: int, count: int) -> None:
        for name, array in self._next.items():
            self._arrays[name][first_row:][:count] = array[first_row:][:count]

    def row(self, index: int, length: int) -> Arrays:
        """Views of what one row holds after `length` tokens."""
        return {name: k.part(self._arrays[name][index], length) for name, k in self._kinds.items()}

    def fill(self, index: int, length: int, row: Arrays) -> None:
        """Give one row the first `length` tokens of another."""
        for name, source in row.items():
            kind = self._kinds[name]
            np.copyto(kind.part(self._arrays[name][index], length), kind.part(source, length))

    def checkpoint(self, index: int) -> Arrays:
        """Copies of the states that a lower length does not rewind. To roll back, `fill`."""
        return {n: self._arrays[n][index].copy() for n, k in self._kinds.items() if not k.rewinds}

    def clear(self, index: int) -> None:
        for name, kind in self._kinds.items():
            if not kind.rewinds:
                self._arrays[name][index] = 0

    def resized(self, rows: int, capacity: int, lengths: Sequence[int]) -> "Pool":
        """Hand the first rows to a new pool, freeing each state as soon as it is copied."""
        new = Pool(self.states, rows, capacity)
        for name in self._kinds:
            old = self._arrays.pop(name)
            for index, length in enumerate(lengths):
                new.fill(index, length, {name: old[index]})
        return new

    def _new(self, state: State) -> np.ndarray:
        return zeros(KINDS[state.kind].shape(state, self.rows, self.capacity), state.dtype)
