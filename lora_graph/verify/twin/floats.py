"""Gives a twin the exact values of those rounded weights that the reference cannot be given.

They lie in a file beside each rank's own, in the form that the products take them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from onnx import helper

from lora_graph.verify.reference.rounded import RoundedWeight
from lora_graph.verify.twin.edit import Edit
from lora_graph.weights.quantised import Integers
from lora_graph.weights.read import Block, blocks, read_block, sharing, whole
from lora_graph.weights.recipes import Stored
from lora_graph.weights.rotation import rotate
from lora_graph.weights.storage import ALIGNMENT

_FILE = "twin-weights"


@dataclass(frozen=True)
class Floats:
    """What takes the place of a weight's codes."""

    codes: Stored
    offset: int
    shape: tuple[int, ...]


@contextmanager
def written_floats(weights: Sequence[RoundedWeight]) -> Iterator[list[Floats]]:
    floats = []
    with ExitStack() as cleanup:
        for weight in weights:
            for stored in weight.copies:
                path = stored[0].file.with_name(_FILE)
                cleanup.callback(path.unlink, missing_ok=True)
                with path.open("ab") as file, sharing():
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    offset, width = file.tell(), 0
                    for block in blocks(weight.shape):
                        values = _unrounded(weight, stored, block).contiguous()
                        file.write(values.numpy().data)
                        width = values.shape[-1]
                floats.append(Floats(stored[0], offset, (*weight.shape[:-1], width)))
            weight.check()
        yield floats


def _unrounded(weight: RoundedWeight, stored: Sequence[Stored], block: Block) -> torch.Tensor:
    recipe, (values, _) = weight.recipe, weight.compare(block)
    if not isinstance(recipe, Integers):
        return values
    balance = read_block(stored[-1], (*block[:-2], *whole(recipe.shape[-1:])))
    values = F.pad(values / balance.unsqueeze(-2), (0, recipe.rotated_width - recipe.shape[-1]))
    values = rotate(values, recipe.rotation)
    if stored[1].shape == recipe.shape[:-1]:  # The graph itself applies a row's one scale.
        values /= read_block(stored[1], block[:-1]).unsqueeze(-1)
    return values


def use_floats(edit: Edit, floats: Sequence[Floats]) -> None:
    """Point each initializer that lies within replaced codes, as an expert's do, at its floats."""
    for tensor in edit.graph.initializer if floats else ():
        if not (place := {entry.key: entry for entry in tensor.external_data}):
            continue
        file, start = edit.path.parent / place["location"].value, int(place["offset"].value)
        for each in floats:
            codes, (*rows, width) = each.codes, each.shape
            size = math.prod(codes.shape) * codes.stored_dtype.itemsize
            if file != codes.file or not codes.offset <= start < codes.offset + size:
                continue
            leading = tensor.dims[: len(tensor.dims) - len(codes.shape) + len(rows)]
            first_row = (start - codes.offset) * math.prod(rows) // size
            place["location"].value = Path(place["location"].value).with_name(_FILE).as_posix()
            place["offset"].value = str(each.offset + 4 * first_row * width)
            place["length"].value = str(4 * math.prod(leading) * width)
            tensor.data_type, tensor.dims[:] = onnx.TensorProto.FLOAT, [*leading, width]
            _declare(edit, tensor)
            break


def _declare(edit: Edit, tensor: onnx.TensorProto) -> None:
    """As an input, it is no constant to ONNX Runtime, which then leaves it mapped."""
    for values in (edit.graph.value_info, edit.graph.input):
        for stale in [value for value in values if value.name == tensor.name]:
            values.remove(stale)
    edit.graph.input.append(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    )
    edit.unrounded.add(tensor.name)
    edit.changed = True
