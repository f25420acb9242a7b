"""Repeats the rounding of a base that bitsandbytes quantised as it loaded for training."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from lora_graph.errors import InputError
from lora_graph.models.saved import MODEL_CONFIG, Saved
from lora_graph.private.transformers import modules_kept_in_fp32
from lora_graph.weights.bitsandbytes import Rounded, require_bitsandbytes
from lora_graph.weights.lazy import Missing
from lora_graph.weights.recipes import permute


def round_as_in_training(model: Any, base: Saved, adapter: Saved) -> list[str]:
    """Go by the config.json that some trainers save beside the adapter. Returns any note."""
    trained = adapter.folder.json(MODEL_CONFIG)
    how = trained.get("quantization_config")
    if base.scheme or not isinstance(how, dict):
        return []
    if not (how.get("load_in_4bit") or how.get("load_in_8bit")):
        return []  # it was trained on another checkpoint, which the adapter names
    require_bitsandbytes(adapter.folder.name)
    kind = how.get("bnb_4bit_quant_type", "fp4") if how.get("load_in_4bit") else "int8"
    stated = (one.get(key) for one in (trained, base.settings) for key in ("dtype", "torch_dtype"))
    loaded = getattr(torch, str(next(filter(None, stated), "float32")), None)
    if kind not in ("nf4", "fp4", "int8") or not isinstance(loaded, torch.dtype):
        raise InputError(
            f"The {MODEL_CONFIG} of {adapter.folder} has a dtype or bnb_4bit_quant_type that is "
            "not valid. Mend it."
        )
    nested = bool(how.get("bnb_4bit_use_double_quant"))
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, how.get("llm_int8_skip_modules"), modules_kept_in_fp32(model)
    )
    for path, layer in model.named_modules():
        if type(layer) in (nn.Linear, Conv1D) and should_convert_module(path, skipped):
            weight, dims = layer.weight, (1, 0) if isinstance(layer, Conv1D) else (0, 1)
            if not isinstance(weight.recipe, Missing):
                rounded = Rounded(permute(weight.recipe, dims), kind, nested, loaded)
                weight.recipe = permute(rounded, dims)
    return [
        f"The adapter was trained on {base.folder} loaded in {kind}, so the bundle is made from "
        f"weights rounded likewise. For the unquantised ones, remove its {MODEL_CONFIG}."
    ]
