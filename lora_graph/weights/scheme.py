"""How a checkpoint is quantised, by its config.json alone. Imports no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from lora_graph.errors import InputError

_FP8 = ("fp8", "mxfp8", "fbgemm_fp8")
_COMPRESSED = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip


@dataclass(frozen=True)
class Scheme:
    """What the tensors' own names and shapes do not tell."""

    method: Literal["bitsandbytes", "fp8", "mxfp4", "compressed-tensors", "gptq", "awq"]
    bits: tuple[int, ...] = ()  # the widths that packed integers may have
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that may share a scale
    zeros_less_one: bool = False
    rounds_activations: bool = False


def read_scheme(settings: dict[str, Any], model: str) -> Scheme | None:
    """None for a plain checkpoint. Refuses one that we cannot read exactly."""
    parts = [part for part in (settings, settings.get("text_config")) if isinstance(part, dict)]
    keys = ("quantization_config", "compression_config", "quantization")
    how = next((part[key] for part in parts for key in keys if part.get(key)), None)
    if how is None:
        return None
    try:
        scheme = _scheme(how)
    except (AttributeError, KeyError, TypeError, ValueError):
        scheme = "settings that are not valid"
    if isinstance(scheme, str):
        raise unreadable(model, scheme)
    return scheme


def unreadable(model: str, what: str) -> InputError:
    return InputError(
        f"{model} is quantised with {what}, which lora-graph does not read. It reads FP8, MXFP4, "
        "compressed-tensors, GPTQ, AWQ and bitsandbytes' 4 bits. Name the unquantised model with "
        "--model, and choose a smaller bundle with --precision."
    )


def _scheme(how: dict[str, Any]) -> Scheme | str:
    """Or else what we do not read."""
    method = str(how.get("quant_method", "an unnamed method")).lower()
    if how.get("load_in_4bit"):
        return Scheme("bitsandbytes")
    if how.get("load_in_8bit"):
        return "BITSANDBYTES in 8 bits"
    if method in _FP8:
        blocks = _blocks(how.get("weight_block_size"), (1, 32))
        return Scheme("fp8", blocks=blocks, rounds_activations=True)
    if method == "mxfp4":
        return Scheme("mxfp4")
    if method == "compressed-tensors":
        return _compressed(how)
    if method not in ("gptq", "awq"):
        return method.upper()
    blocks = _blocks((1, how.get("group_size", 128)))
    if method == "gptq":
        layout = str(how.get("checkpoint_format") or how.get("format") or "gptq").lower()
        layout = "marlin" if how.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2") or how.get("pack_dtype", "int32") != "int32":
            return f"GPTQ in the layout {layout}, packed in {how.get('pack_dtype', 'int32')}"
        if how.get("rotation") or how.get("adapter"):
            return "GPTQ with a rotation or an adapter of its own"
        return Scheme("gptq", (2, 3, 4, 8), blocks, zeros_less_one=layout == "gptq")
    layout = str(how.get("version") or how.get("format") or "gemm").lower()
    layout = "llm-awq" if how.get("backend") == "llm-awq" else layout
    if layout != "gemm" or how.get("bits", 4) != 4 or not how.get("zero_point", True):
        return f"AWQ in the layout {layout}, and not 4-bit GEMM with zero points"
    return Scheme("awq", (4,), blocks)


def _compressed(how: dict[str, Any]) -> Scheme | str:
    groups = how["config_groups"].values()
    weights = [group["weights"] for group in groups if group.get("weights")]
    formats = [how.get("format", "dense"), *filter(None, (group.get("format") for group in groups))]
    sparse = (how.get("sparsity_config") or {}).get("format", "dense")
    unknown = [name for name in formats if name not in _COMPRESSED and weights]
    unknown += [sparse] * (sparse != "dense")
    unknown += [one["type"] for one in weights if one.get("type", "int") not in ("int", "float")]
    if unknown:
        return f"compressed-tensors in the format {unknown[0]}"
    if how.get("transform_config"):
        return "compressed-tensors' transforms"
    shared = [one.get("block_structure") or (1, one.get("group_size") or -1) for one in weights]
    activations = (g.get(f"{side}_activations") for g in groups for side in ("input", "output"))
    return Scheme(
        "compressed-tensors",
        tuple({int(one.get("num_bits", 8)) for one in weights}),
        _blocks(*shared),
        rounds_activations=any(activations) or bool(how.get("kv_cache_scheme")),
    )


def _blocks(*sizes: Any) -> tuple[tuple[int, int], ...]:
    """A size of -1 means a whole row, which the shapes tell."""
    pairs = [(int(rows), int(columns)) for rows, columns in filter(None, sizes)]
    return tuple(sorted(pair for pair in pairs if min(pair) > 0))
