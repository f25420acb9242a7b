"""Joins the tensors that a quantised checkpoint has for each weight into one recipe."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from lora_graph.errors import InputError
from lora_graph.phrases import some
from lora_graph.weights.bitsandbytes import FourBit, Rounded, join_four_bit
from lora_graph.weights.packed import LookedUp, Scaled, Unpacked
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Recipe, Reshape, Shape, Stored, Values, permute, walk
from lora_graph.weights.scheme import Scheme, unreadable

Tensors = dict[str, Recipe]

# For rounding activations and the cache, which a bundle does not do.
_ACTIVATION_PART = re.compile(
    r"(\b(input|output|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|activation_scale|"
    r"qscale_act)$"
)
_WEIGHT_PART = re.compile(r"(scales?|scale_inv|zero_point|qzeros|qweight|_packed|_blocks|SCB)$")
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def dequantised(
    tensors: Tensors, scheme: Scheme | None, model: str, inputs_first: Collection[str]
) -> Tensors:
    """`inputs_first` are the paths of the layers whose weights are [inputs, outputs]."""
    if scheme is None or scheme.method == "bitsandbytes":
        return join_four_bit(tensors)
    join, joined = _JOINS[scheme.method], dict(tensors)
    for key in tensors:
        try:
            if key in joined:
                joined |= join(key, joined, scheme)
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            cause = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else error
            raise InputError(
                f"Cannot read {key} of {model} as {scheme.method}, which its config.json names: "
                f"{cause}. Download or copy it again, or name the unquantised model."
            ) from error
        layer = key.removesuffix(".qweight")
        if layer != key and any(f".{path}".endswith(f".{layer}") for path in inputs_first):
            joined[f"{layer}.weight"] = permute(joined[f"{layer}.weight"], (1, 0))
    if bare := [key for key, recipe in joined.items() if _is_fp8(recipe)]:
        raise unreadable(model, f"no scale for {some(bare)}")
    return joined


def unused_tensors(keys: Collection[str], stored: Tensors, model: str) -> list[str]:
    """Those of a model's spare `keys` that are worth a note. Refuses a scale that we would lose."""
    keys = [key for key in keys if not _ACTIVATION_PART.search(key)]
    is_quantised = any(
        _is_byte(recipe) or key.endswith("qweight") for key, recipe in stored.items()
    )
    if is_quantised and (parts := [key for key in keys if _WEIGHT_PART.search(key)]):
        raise unreadable(model, some(parts))
    return keys


def is_dequantised(recipe: Recipe) -> bool:
    return any(isinstance(part, Scaled | FourBit | Rounded) for part in walk(recipe))


def _fp8(key: str, tensors: Tensors, scheme: Scheme) -> Tensors:
    codes, layer = tensors[key], key.removesuffix(".weight")
    names = f"{key}_scale_inv", f"{key}_scale", f"{layer}.scale", f"{layer}.qscale_weight"
    name = next((name for name in names if name in tensors), None)
    if name is None or not _is_byte(codes):
        return {}
    if not _is_fp8(codes):
        codes = _fp4(codes)  # the experts of some FP8 models
    return {key: _scaled(codes, tensors.pop(name), scheme)}


def _mxfp4(key: str, tensors: Tensors, scheme: Scheme) -> Tensors:
    """[experts, outputs, groups, 16 bytes], for a stack of [experts, inputs, outputs]."""
    name = key.removesuffix("_blocks")
    if name == key:
        return {}
    blocks, scales = tensors.pop(key), tensors.pop(f"{name}_scales")
    if blocks.shape != (*scales.shape, 16) or len(scales.shape) != 3:
        raise ValueError(f"it is {[*blocks.shape]}, and its scales are {[*scales.shape]}")
    codes = _fp4(_reshaped(blocks, (*scales.shape[:-1], 16 * scales.shape[-1])))
    return {name: permute(Scaled(codes, LookedUp(scales, "exponent"), (1, 1, 32)), (0, 2, 1))}


def _compressed(key: str, tensors: Tensors, scheme: Scheme) -> Tensors:
    name = key.removesuffix("_packed")
    if name == key and not (f"{name}_scale" in tensors and _is_byte(tensors[key])):
        return {}
    codes, scales = tensors.pop(key), tensors.pop(f"{name}_scale")
    zeros, groups, shape, divisor = (
        tensors.pop(f"{name}_{part}", None)
        for part in ("zero_point", "g_idx", "shape", "global_scale")
    )
    if name != key and codes.dtype == torch.uint8:
        codes = _fp4(codes)
    elif name != key:
        if shape is None:
            raise KeyError(f"{name}_shape")
        *_, rows, columns = read(shape).tolist()
        last, bits = len(codes.shape) - 1, _bits(codes.shape[-1], columns, scheme)
        codes = _unpacked(codes, last, bits, columns, less=1 << bits - 1)
        if zeros and zeros.dtype == torch.int32:
            zeros = _unpacked(zeros, last - 1, bits, rows, less=1 << bits - 1)
    if groups and (read(groups) == -1).all():
        groups = None  # never filled in
    weight = _scaled(codes, scales, scheme, zeros, groups)
    # The library gives NVFP4 weights in bf16, whatever the model's type.
    return {name: replace(weight, divisor=divisor, rounding=torch.bfloat16) if divisor else weight}


def _gptq_or_awq(key: str, tensors: Tensors, scheme: Scheme) -> Tensors:
    """Both hold [inputs, outputs]. GPTQ packs the inputs, and AWQ the outputs."""
    layer = key.removesuffix(".qweight")
    if layer == key:
        return {}
    words, zeros, scales = (tensors.pop(f"{layer}.{n}") for n in ("qweight", "qzeros", "scales"))
    groups, outputs = tensors.pop(f"{layer}.g_idx", None), scales.shape[1]
    bits = _bits(zeros.shape[1], outputs, scheme)
    if scheme.method == "awq":
        codes, zeros = (
            replace(_unpacked(x, 1, bits, outputs), places=_AWQ_PLACES) for x in (words, zeros)
        )
    else:
        codes = _unpacked(
            words, 0, bits, groups.shape[0] if groups else words.shape[0] * 32 // bits
        )
        zeros = replace(_unpacked(zeros, 1, bits, outputs), add=int(scheme.zeros_less_one))
    turned, scales, zeros = (permute(part, (1, 0)) for part in (codes, scales, zeros))
    return {f"{layer}.weight": _scaled(turned, scales, scheme, zeros, groups)}


_JOINS: dict[str, Callable[[str, Tensors, Scheme], Tensors]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed,
    "gptq": _gptq_or_awq,
    "awq": _gptq_or_awq,
}


def _scaled(
    codes: Recipe,
    scales: Recipe,
    scheme: Scheme,
    zeros: Recipe | None = None,
    groups: Recipe | None = None,
) -> Scaled:
    shape = codes.shape
    counts = (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
    if zeros and math.prod(zeros.shape) != math.prod(counts):
        raise ValueError(f"its zeros are {[*zeros.shape]}, and its scales {[*scales.shape]}")
    scales, zeros = _reshaped(scales, counts), zeros and _reshaped(zeros, counts)
    if scales.dtype == torch.uint8:
        scales = LookedUp(scales, "exponent")
    if groups is None:
        return Scaled(codes, scales, _sharing(shape, counts, scheme), zeros)
    chosen = read(groups)
    if chosen.shape != shape[-1:] or not 0 <= chosen.min() <= chosen.max() < counts[-1]:
        raise ValueError("its g_idx does not name a group for each input")
    return Scaled(codes, scales, (*_sharing(shape[:-1], counts[:-1], None), 1), zeros, groups)


def _sharing(shape: Shape, counts: Shape, scheme: Scheme | None) -> Shape:
    """How many codes share a scale along each axis. The last block of an axis may be short."""
    plain = tuple(size if count == 1 else 1 for size, count in zip(shape, counts, strict=True))
    blocks = [(*plain[:-2], *block) for block in scheme.blocks] if scheme else []
    if scheme and scheme.method in ("gptq", "awq"):  # a layer may have a group size of its own
        blocks += [(1, shape[-1] // counts[-1])] * (shape[-1] % counts[-1] == 0)
    for sizes in (*blocks, plain):
        if tuple(-(-n // size) for n, size in zip(shape, sizes, strict=True)) == counts:
            return sizes
    raise ValueError(f"scales of {[*counts]} do not fit a weight of {[*shape]}")


def _bits(words: int, count: int, scheme: Scheme) -> int:
    fitting = [bits for bits in scheme.bits if -(-count * bits // 32) == words]
    if len(fitting) != 1:
        raise ValueError(f"{words} words do not hold {count} codes of one of its widths")
    return fitting[0]


def _unpacked(words: Recipe, dim: int, bits: int, count: int, less: int = 0) -> Unpacked:
    if words.dtype != torch.int32 or words.shape[dim] != -(-count * bits // 32):
        raise ValueError(f"{[*words.shape]} of {words.dtype} is no packing of {count} codes")
    return Unpacked(words, dim, bits, count, less=less)


def _fp4(pairs: Recipe) -> Recipe:
    return LookedUp(Unpacked(pairs, len(pairs.shape) - 1, 4, 2 * pairs.shape[-1]), "fp4")


def _reshaped(recipe: Recipe, shape: Shape) -> Recipe:
    if isinstance(recipe, Stored):
        return replace(recipe, shape=shape)
    return recipe if recipe.shape == shape else Reshape(recipe, shape)


def _is_byte(recipe: Recipe) -> bool:
    if isinstance(recipe, Stored | Values):
        dtype = recipe.stored_dtype if isinstance(recipe, Stored) else recipe.tensor.dtype
        return dtype.itemsize == 1 and len(recipe.shape) > 1 and dtype != torch.bool
    return False


def _is_fp8(recipe: Recipe) -> bool:
    return _is_byte(recipe) and recipe.dtype.is_floating_point
