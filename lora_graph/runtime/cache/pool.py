"""The states of a batch of sequences, one sequence to a row."""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import State


def rewinds(manifest: Manifest) -> bool:
    """Whether a step's tokens can be taken back out of the states."""
    appended = all(state.kind == "appended" for state in manifest.shards[0].states)
    return appended and manifest.decoder is not None and manifest.decoder.cached


def zero_states(states: Sequence[State], batch: int, capacity: int) -> dict[str, np.ndarray]:
    """Each state's past before the first step, by name."""
    return {
        state.past: _zeros(state_shape(state, batch, capacity), state.dtype) for state in states
    }


def state_shape(state: State, batch: int, capacity: int) -> list[int]:
    return [batch, *(capacity if isinstance(size, str) else size for size in state.shape[1:])]


def _zeros(shape: list[int], dtype: str) -> np.ndarray:
    """Only the pages that get written take memory, and all go back to the system afterwards."""
    count = math.prod(shape)
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, count).reshape(shape)


class Cache:
    def __init__(self, states: Sequence[State], rows: int, capacity: int) -> None:
        self.states, self.rows, self.capacity = states, rows, capacity
        self.arrays = zero_states(states, rows, capacity)

    def row(self, index: int, length: int) -> list[np.ndarray]:
        """Views of what one row holds after `length` tokens."""
        return [
            self.arrays[state.past][index, :, :length]
            if state.kind == "appended"
            else self.arrays[state.past][index : index + 1]
            for state in self.states
        ]

    def fill(self, index: int, length: int, row: Sequence[np.ndarray]) -> None:
        """Give one row the first `length` tokens of another."""
        for state, target, source in zip(self.states, self.row(index, length), row, strict=True):
            target[...] = source[:, :length] if state.kind == "appended" else source

    def clear(self, index: int) -> None:
        for state in self.states:
            if state.kind == "replaced":
                self.arrays[state.past][index] = 0
