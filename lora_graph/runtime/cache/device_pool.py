"""A pool whose states stay on a GPU, where a step cannot be given a view of its rows.

So each state lies in blocks of adjacent rows, and a step's rows are made one block when it first
runs. Later steps on the same rows copy nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lora_graph.manifest.graphs import State
from lora_graph.runtime.cache.kinds import KINDS
from lora_graph.runtime.cache.pool import Pool
from lora_graph.runtime.execute.device import Device, DeviceArray

Values = dict[str, Any]  # of DeviceArray, where a `Pool` has numpy's


class _Blocks:
    """One state. A row that is in no block holds zeros."""

    def __init__(self, device: Device, state: State, capacity: int) -> None:
        self.kind, self._device, self._dtype = KINDS[state.kind], device, state.dtype
        self._row_shape = self.kind.shape(state, 1, capacity)[1:]
        self.blocks: dict[int, DeviceArray] = {}  # by their first rows

    def zeros(self, rows: int) -> DeviceArray:
        return self._device.zeros([rows, *self._row_shape], self._dtype)

    def gathered(self, first: int, count: int) -> DeviceArray:
        block = self.blocks.get(first)
        if block is None or block.shape[0] != count:
            taken, pieces, row = self.take(first, count), [], first
            while row < first + count:
                gap = min([*taken, first + count]) - row
                pieces.append(self.zeros(gap) if gap else taken.pop(row))
                row += pieces[-1].shape[0]
            block = self.blocks[first] = self._device.stack(pieces)
        return block

    def take(self, first: int, count: int) -> dict[int, DeviceArray]:
        """Remove these rows' blocks."""
        for edge in (first, first + count):
            start, block = self._holding(edge)
            if block and start < edge:
                self.blocks[start] = self._device.cut(block, [0], [edge - start])
                self.blocks[edge] = self._device.cut(block, [edge - start], block.shape[:1])
        return {x: self.blocks.pop(x) for x in list(self.blocks) if first <= x < first + count}

    def read(self, index: int, length: int) -> DeviceArray:
        start, block = self._holding(index)
        return self._part(block or self.zeros(1), index - start, 1, length)

    def write(self, first: int, source: DeviceArray, count: int, length: int) -> None:
        self.take(first, count)
        if length or not self.kind.grows:
            self.blocks[first] = self._part(source, 0, count, length, [count, *self._row_shape])

    def _part(
        self, block: DeviceArray, first: int, count: int, length: int, shape: Any = None
    ) -> DeviceArray:
        starts, stops = [first], [first + count]
        if self.kind.grows:
            starts, stops = [first, 0, 0], [first + count, block.shape[1], max(length, 1)]
        return self._device.cut(block, starts, stops, shape)

    def _holding(self, row: int) -> tuple[int, DeviceArray | None]:
        found = (x for x in self.blocks.items() if x[0] <= row < x[0] + x[1].shape[0])
        return next(found, (row, None))


class DevicePool(Pool):
    def __init__(self, device: Device, states: Sequence[State], rows: int, capacity: int) -> None:
        self.states, self.rows, self.capacity, self._device = states, rows, capacity, device
        self._states = {state.past: _Blocks(device, state, capacity) for state in states}
        self._presents: Values = {}  # A step's, or after `commit` the spare ones, by their pasts.

    def bind(self, first_row: int, count: int) -> tuple[Values, Values]:
        pasts = {name: state.gathered(first_row, count) for name, state in self._states.items()}
        for state in self.states:
            # WebGPU lets no buffer be both read and written, but for attention's own.
            if state.present and not (state.in_place and state.kind == "appended"):
                spare = self._presents.get(state.past)
                if spare is None or spare.shape != pasts[state.past].shape:
                    self._presents[state.past] = self._states[state.past].zeros(count)
        nexts = pasts | self._presents
        return pasts, {s.present: nexts[s.past] for s in self.states if s.present}

    def commit(self, first_row: int, count: int) -> None:
        for name, present in self._presents.items():
            blocks = self._states[name].blocks
            self._presents[name], blocks[first_row] = blocks[first_row], present

    def row(self, index: int, length: int) -> Values:
        return {name: state.read(index, length) for name, state in self._states.items()}

    def fill(self, index: int, length: int, row: Mapping[str, Any]) -> None:
        for name, source in row.items():
            self._states[name].write(index, source, 1, length)

    def checkpoint(self, index: int) -> Values:
        return {name: x.read(index, 0) for name, x in self._states.items() if not x.kind.rewinds}

    def clear(self, index: int) -> None:
        for state in self._states.values():
            if not state.kind.rewinds:
                state.take(index, 1)

    def resized(self, rows: int, capacity: int, lengths: Sequence[int]) -> "DevicePool":
        new = DevicePool(self._device, self.states, rows, capacity)
        for name in list(self._states):
            for first, block in self._states.pop(name).blocks.items():
                if kept := lengths[first : first + block.shape[0]]:
                    new._states[name].write(first, block, len(kept), max(kept))
        return new
