"""Runs a step that is too much for a GPU's attention kernel as several smaller ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lora_graph.runtime.engine.step import Row
from lora_graph.runtime.execute.buffers import Arrays

RunRow = Callable[[int, Row, Arrays], Arrays]  # takes the row's place in the step, and its extras


def run_in_pieces(run: RunRow, rows: Sequence[Row], extra: Arrays, widest: int | None) -> Arrays:
    results = [
        _run_row(run, index, row, {name: x[index, None] for name, x in extra.items()}, widest)
        for index, row in enumerate(rows)
    ]
    return {name: _stacked([result[name] for result in results]) for name in results[0]}


def _run_row(run: RunRow, index: int, row: Row, extra: Arrays, widest: int | None) -> Arrays:
    wanted, width = np.array(row.wanted or [0]), widest or len(row.tokens)
    results, order = [], []
    for start in range(0, len(row.tokens), width):
        own = np.flatnonzero((start <= wanted) & (wanted < start + width))
        tokens, places = row.tokens[start:][:width], (wanted[own] - start).tolist()
        piece = replace(row, past=row.past + start, tokens=tokens, wanted=places)
        result = run(index, piece, {name: x[:, own] for name, x in extra.items() if places})
        if places:
            results.append({name: x.copy() for name, x in result.items()})  # Runs reuse theirs.
            order += own.tolist()
    if len(results) == 1:
        return results[0]
    back = np.argsort(order)
    return {name: np.concatenate([x[name] for x in results], 1)[:, back] for name in results[0]}


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    shape = np.max([row.shape for row in rows], axis=0)
    return np.concatenate([np.pad(row, [(0, n) for n in shape - row.shape]) for row in rows])
