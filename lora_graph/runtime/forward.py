"""A decoder's plain forward pass, on a batch that is padded in any way."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.runtime.inputs import as_array, check_inputs
from lora_graph.runtime.stage import Arrays
from lora_graph.runtime.steps import Stepper, step_feeds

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
    return check_inputs(manifest, others)[ids_name], real


def forward(stepper: Stepper, ids: np.ndarray, real: np.ndarray, adapter: str | None) -> Arrays:
    """Pack each row's real tokens, run them, and put the results back. Padding gets zeros."""
    manifest = stepper.schedule.manifest
    names = tuple(output.name for output in manifest.outputs)

    def run(rows: list[list[int]]) -> Arrays:
        wanted = [range(len(row)) for row in rows]
        feeds = step_feeds(stepper.ids, rows, [0] * len(rows), wanted)
        cache = stepper.new_cache(len(rows), max(map(len, rows)))
        return stepper.step(cache, 0, feeds, names, adapter)

    if real.all():
        return run(ids.tolist())

    # A row of nothing but padding runs as one token, of which nothing is kept.
    packed = [row[keep].tolist() or [0] for row, keep in zip(ids, real, strict=True)]
    groups: dict[int, list[int]] = {}
    for index, row in enumerate(packed):
        groups.setdefault(0 if stepper.decoder.ragged else len(row), []).append(index)
    results: Arrays = {}
    for group in groups.values():
        for name, values in run([packed[index] for index in group]).items():
            if name not in results:
                results[name] = np.zeros(ids.shape + values.shape[2:], values.dtype)
            for index, row in zip(group, values, strict=True):
                results[name][index, real[index]] = row[: real[index].sum()]
    return results
