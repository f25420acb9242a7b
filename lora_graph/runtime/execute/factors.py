"""Kept adapters, and the factors that they feed to a graph's slots."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
from safetensors import safe_open

from lora_graph.manifest.bundle import rank_folder, rank_name
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.execute.buffers import Arrays, zeros

RESIDENT = 16  # adapters whose factors stay in memory; the others are read when next used


class Adapter:
    """Its files are mapped and not read, so it outlives their replacement, and costs no memory."""

    def __init__(self, bundle: Bundle, name: str, ranks: Sequence[int]) -> None:
        self.name, self.version = name, bundle.manifest.adapter_version(name)
        self.task = bundle.manifest.kept_adapters[name].task
        file = bundle.manifest.kept_adapters[name].file
        self._files = {r: safe_open(bundle.path / rank_folder(r) / file, "numpy") for r in ranks}

    def read(self) -> Arrays:
        return {
            rank_name(rank, slot): file.get_tensor(slot)
            for rank, file in self._files.items()
            for slot in file.offset_keys()
        }


class Factors:
    """Rows that share an adapter share its factors. Mixed rows each have their own, in a bank."""

    def __init__(self, by_row: bool) -> None:
        self._by_row = by_row
        self._read = lru_cache(RESIDENT)(Adapter.read)
        self._bank: Arrays = {}  # [rows, ...] for each slot, with zeros past an adapter's rank
        self._banked: list[Adapter | None] = []
        self._edition = 0

    def identify(self, first_row: int, adapters: Sequence[Adapter | None], rows: int) -> Hashable:
        """Ready these rows' factors, of a pool of `rows`. Equal results mean the same arrays."""
        if len(set(adapters)) == 1:
            return adapters[0]
        if len(self._banked) != rows:
            self._bank, self._banked = {}, [None] * rows
            self._edition += 1
        for row, adapter in enumerate(adapters, first_row):
            if self._banked[row] is not adapter:
                self._fill(row, self._read(adapter) if adapter else {})
                self._banked[row] = adapter
        return self._edition

    def feeds(self, first_row: int, adapters: Sequence[Adapter | None]) -> Arrays:
        """For rows that `identify` has readied."""
        if len(set(adapters)) > 1:
            return {slot: x[first_row:][: len(adapters)] for slot, x in self._bank.items()}
        factors = self._read(adapters[0]) if adapters[0] else {}
        return {slot: x[None] if self._by_row else x for slot, x in factors.items()}

    def _fill(self, row: int, factors: Arrays) -> None:
        for slot, bank in self._bank.items() if self._banked[row] else ():
            if slot not in factors or factors[slot].shape != bank.shape[1:]:
                bank[row] = 0
        for slot, factor in factors.items():
            old = self._bank.get(slot, np.empty((len(self._banked), 0, 0)))
            if (shape := tuple(np.maximum(old.shape[1:], factor.shape))) != old.shape[1:]:
                self._bank[slot] = zeros((len(old), *shape), factor.dtype.name)
                self._bank[slot][:, : old.shape[1], : old.shape[2]] = old
                self._edition += 1
            self._bank[slot][row, : factor.shape[0], : factor.shape[1]] = factor
