"""A decoder's plain forward pass, on a batch that is padded in any way."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.step import Row, Step
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.inputs import as_array, check_inputs

MASK = "attention_mask"


def check_batch(
    manifest: Manifest, ids_name: str, inputs: Mapping[str, ArrayLike]
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which of them are real. Padding may hold any number."""
    if not isinstance(inputs, Mapping) or MASK not in inputs or ids_name not in inputs:
        ids = check_inputs(manifest, inputs)[ids_name]
        return ids, np.ones(ids.shape, bool)
    ids, mask = as_array(ids_name, inputs[ids_name]), as_array(MASK, inputs[MASK])
    if mask.shape != ids.shape or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"{MASK} must hold only 0 and 1, in the shape of {ids_name}, {list(ids.shape)}; "
            f"its shape is {list(mask.shape)}."
        )
    real = mask.astype(bool)
    others = {name: value for name, value in inputs.items() if name != MASK}
    others[ids_name] = np.where(real, ids, np.zeros_like(ids))
    ids = check_inputs(manifest, others)[ids_name]
    for length in set(real.sum(1).tolist()) - {0, ids.shape[1]}:  # Each row is as if run alone.
        check_inputs(manifest, {ids_name: ids[:1, :length]})
    return ids, real


def forward(
    runner: Runner,
    ids: np.ndarray,
    real: np.ndarray,
    adapter: Adapter | None,
    memories: Sequence[Memory] = (),
) -> Arrays:
    """Pack each row's real tokens, run them, and put the results back. Padding gets zeros."""
    names = tuple(output.name for output in runner.manifest.outputs)

    # A row of nothing but padding runs as one token, of which nothing is kept.
    packed = [row[keep].tolist() or [0] for row, keep in zip(ids, real, strict=True)]
    rows = [
        Row(0, x, range(len(x)), adapter, memory) for x, memory in zip_longest(packed, memories)
    ]

    def run(rows: list[Row]) -> Arrays:
        step, longest = Step(rows), max(len(row.tokens) for row in rows)
        outputs = runner.run(runner.new_pool(len(rows), longest + 1), step, names)
        return {name: value[:, :longest] for name, value in outputs.items()}

    if real.all():
        return run(rows)

    groups: dict[int, list[int]] = {}
    for index, row in enumerate(packed):
        groups.setdefault(0 if runner.decoder.ragged else len(row), []).append(index)
    results: Arrays = {}
    for group in groups.values():
        for name, values in run([rows[index] for index in group]).items():
            if name not in results:
                results[name] = np.zeros(ids.shape + values.shape[2:], values.dtype)
            for index, row in zip(group, values, strict=True):
                results[name][index, real[index]] = row[: real[index].sum()]
    return results
