"""Check a caller's arrays against what the bundle takes."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.graphs import TensorSpec


def check_inputs(manifest: Manifest, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The inputs in the graph's dtypes, with those left out filled by their defaults."""
    specs = {spec.name: spec for spec in manifest.inputs}
    required = [name for name, spec in specs.items() if spec.default is None]
    if not isinstance(inputs, Mapping):
        raise InputError(f"Give the inputs as a dict of arrays, with the keys {required}.")
    if unknown := [name for name in inputs if name not in specs]:
        raise InputError(f"The model has no input {unknown[0]!r}. It takes {', '.join(specs)}.")
    if missing := [name for name in required if name not in inputs]:
        raise InputError(
            f"The input {missing[0]!r} is missing. The model takes {', '.join(specs)}."
        )

    sizes: dict[str, int] = {}
    feeds = {name: check_input(specs[name], value, sizes) for name, value in inputs.items()}
    if refusal := manifest.refusal(sizes):
        raise InputError(refusal)
    for spec in specs.values():
        if spec.name not in feeds:
            shape = [sizes.get(size, 1) if isinstance(size, str) else size for size in spec.shape]
            feeds[spec.name] = np.full(shape, spec.default, spec.dtype)
    return feeds


def as_array(name: str, value: object) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not a numpy array, or like one: {error}") from error


def check_input(spec: TensorSpec, value: ArrayLike, sizes: dict[str, int]) -> np.ndarray:
    """`sizes` collects the dynamic axes, on which all inputs must agree."""
    array = as_array(spec.name, value)
    expected = [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape]
    if array.ndim != len(spec.shape) or any(
        size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis)
        for axis, size in zip(spec.shape, array.shape, strict=True)
    ):
        raise InputError(
            f"{spec.name} has the shape {list(array.shape)}, but the model takes "
            f"[{', '.join(map(str, expected))}]."
        )

    if array.dtype.kind not in "biuf":
        raise InputError(f"{spec.name} holds {array.dtype}, but the model takes {spec.dtype}.")
    with np.errstate(invalid="ignore"):
        cast = np.asarray(array, spec.dtype, order="C")
    if cast.dtype.kind != "f" and cast is not array and not np.array_equal(cast, array):
        raise InputError(f"{spec.name} holds values that the model's {spec.dtype} cannot hold.")
    if spec.bound is not None and (outside := cast[(cast < 0) | (cast >= spec.bound)]).size:
        raise InputError(
            f"{spec.name} holds {outside[0]}, but the model's ids run from 0 to {spec.bound - 1}."
        )
    return cast
