"""Weights that bitsandbytes quantised, read through its own code."""

import json
import math
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from lora_graph.errors import InputError
from lora_graph.weights.read import Block, read, read_block, shared
from lora_graph.weights.recipes import Derived, Recipe, Shape, Stored

_STATE_KEY = ".quant_state.bitsandbytes__"


@dataclass(frozen=True)
class FourBit(Recipe):
    packed: Recipe
    state: tuple[tuple[str, Recipe], ...]  # the items of QuantState.as_dict(packed=True)
    shape: Shape
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Rounded(Derived):
    """A plain weight, as bitsandbytes rounds it while a model loads in the type `loaded`."""

    source: Recipe
    kind: str  # "nf4", "fp4" or "int8"
    nested: bool
    loaded: torch.dtype


def require_bitsandbytes(model: str) -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(
            f"{model} needs weights that bitsandbytes quantised, and it is not installed. "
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


@read_block.register
def _rounded(recipe: Rounded, block: Block) -> torch.Tensor:
    return shared(_round, recipe)[block].float()


def _round(recipe: Rounded) -> torch.Tensor:
    from bitsandbytes import functional

    weight = read(recipe.source).to(recipe.loaded).contiguous()
    if recipe.kind == "int8":
        codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
        return functional.int8_vectorwise_dequant(codes, largest)
    options = {"quant_type": recipe.kind, "compress_statistics": recipe.nested}
    return functional.dequantize_4bit(*functional.quantize_4bit(weight, **options))
