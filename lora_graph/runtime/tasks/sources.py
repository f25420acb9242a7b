"""What an encoder-decoder's encoder reads: its limit, and its checks."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.engine.forward import MASK
from lora_graph.runtime.inputs import as_array, check_input


def source_limit(manifest: Manifest) -> int:
    """The most tokens that its encoder reads."""
    if manifest.speech:
        raise InputError(
            "This model hears speech, and reads no prompt. Call `transcribe`, "
            "or over HTTP /v1/audio/transcriptions."
        )
    entry = manifest.entries["encode"]
    length = entry.inputs[0].shape[1]
    return entry.max_sizes[length] if isinstance(length, str) else length


def memory_of(manifest: Manifest, source: ArrayLike) -> Memory:
    """For one row's checked source."""
    entry, sizes = manifest.entries["encode"], dict[str, int]()
    spec = entry.inputs[0]
    checked = check_input(spec, as_array(spec.name, source)[None], sizes)
    if refusal := entry.refusal(sizes):
        raise InputError(refusal)
    return Memory(checked[0])


def take_sources(
    manifest: Manifest, inputs: Mapping[str, ArrayLike]
) -> tuple[list[Memory], Mapping[str, ArrayLike]]:
    """Part `forward`'s inputs into each row's source, less its padding, and the decoder's."""
    if manifest.encoder_decoder is None:
        return [], inputs
    name, ids = manifest.entries["encode"].inputs[0].name, manifest.inputs[0].name
    if not isinstance(inputs, Mapping) or not {name, ids} <= inputs.keys():
        raise InputError(f"Give the inputs as a dict of arrays, with the keys {name} and {ids}.")
    rest = dict(inputs)
    rows, mask = as_array(name, rest.pop(name)), rest.pop(MASK, None)
    if rows.ndim < 2 or rows.shape[:1] != as_array(ids, rest[ids]).shape[:1]:
        raise InputError(f"{name} and {ids} must each have a row for each sequence.")
    if f"decoder_{MASK}" in rest:
        rest[MASK] = rest.pop(f"decoder_{MASK}")
    if mask is None or manifest.speech:  # Whisper reads its padding too.
        return [memory_of(manifest, row) for row in rows], rest
    if (mask := as_array(MASK, mask)).shape != rows.shape or not np.isin(mask, (0, 1)).all():
        raise InputError(f"{MASK} must hold only 0 and 1, in the shape of {name}.")
    return [memory_of(manifest, x[real > 0]) for x, real in zip(rows, mask, strict=True)], rest
