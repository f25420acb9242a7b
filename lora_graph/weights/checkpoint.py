"""The tensors of a checkpoint file as recipes, without reading their values."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lora_graph.errors import InputError
from lora_graph.private.torch import checkpoint_offset
from lora_graph.weights.recipes import Recipe, Stored, Values

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip


def stored_tensors(files: Iterable[Path]) -> dict[str, Recipe]:
    tensors: dict[str, Recipe] = {}
    for file in files:
        tensors |= _safetensors(file) if file.suffix == ".safetensors" else _pickled(file)
    return tensors


def _safetensors(file: Path) -> dict[str, Recipe]:
    try:
        # The library checks the header against the file's length, but does not tell offsets.
        with safe_open(file, "numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
        return {
            key: Stored(
                file, start + at["data_offsets"][0], tuple(at["shape"]), _DTYPES[at["dtype"]]
            )
            for key, at in header.items()
            if key != "__metadata__"
        }
    except (SafetensorError, OSError, KeyError) as error:
        raise InputError(
            f"{file} is cut short or damaged ({error}). Download or copy it again."
        ) from error


def _pickled(file: Path) -> dict[str, Recipe]:
    try:
        # On the meta device torch tells where each storage lies. Its oldest format cannot.
        device = "meta" if zipfile.is_zipfile(file) else "cpu"
        tensors = torch.load(file, device, weights_only=True)
        if not all(tensor.is_contiguous() for tensor in tensors.values()):
            tensors = torch.load(file, "cpu", weights_only=True, mmap=device == "meta")
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{file} is cut short, or holds more than tensors, which lora-graph does not unpickle. "
            "Download or copy it again, or save it as safetensors."
        ) from error
    return {key: _located(file, tensor) for key, tensor in tensors.items()}


def _located(file: Path, tensor: Any) -> Recipe:
    if not tensor.is_meta:
        return Values(tensor)
    start = checkpoint_offset(tensor)
    offset = start + tensor.storage_offset() * tensor.itemsize
    return Stored(file, offset, tuple(tensor.shape), tensor.dtype)
