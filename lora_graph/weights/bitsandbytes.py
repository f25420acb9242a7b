"""bitsandbytes' 4-bit weights, read through its own dequantisation."""

import json
import math
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from lora_graph.errors import InputError
from lora_graph.weights.read import Block, read, read_block, shared
from lora_graph.weights.recipes import Recipe, Shape, Stored

_STATE_KEY = ".quant_state.bitsandbytes__"


@dataclass(frozen=True)
class FourBit(Recipe):
    packed: Recipe
    state: tuple[tuple[str, Recipe], ...]  # the items of QuantState.as_dict(packed=True)
    shape: Shape
    dtype: torch.dtype = torch.float32


def require_bitsandbytes(model: str) -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(
            f"{model} is a bitsandbytes 4-bit checkpoint, and bitsandbytes is not installed. "
            "Run: pip install bitsandbytes"
        )


def join_four_bit(tensors: dict[str, Recipe]) -> dict[str, Recipe]:
    """A checkpoint's tensors, with each packed weight and its scales as one."""
    joined = dict(tensors)
    for key in tensors:
        weight, found, _ = key.partition(_STATE_KEY)
        if found:
            shape = json.loads(read(tensors[key]).numpy().tobytes())["shape"]
            parts = [part for part in joined if part.startswith(f"{weight}.")]
            state = tuple((part[len(weight) + 1 :], joined.pop(part)) for part in parts)
            joined[weight] = FourBit(_as_bytes(tensors[weight]), state, tuple(shape))
    return joined


def _as_bytes(packed: Recipe) -> Recipe:
    """For FSDP, bitsandbytes stores its bytes under a floating-point type."""
    if not isinstance(packed, Stored):
        return packed
    size = math.prod(packed.shape) * packed.stored_dtype.itemsize
    return Stored(packed.file, packed.offset, (size, 1), torch.uint8)


@read_block.register
def _four_bit(recipe: FourBit, block: Block) -> torch.Tensor:
    return shared(_dequantise, recipe)[block].float()


def _dequantise(recipe: FourBit) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = {name: read(part) for name, part in recipe.state}
    return dequantize_4bit(read(recipe.packed), QuantState.from_dict(state, torch.device("cpu")))
