"""LoRA on stacked experts, whose factors PEFT has laid out in three ways.

A stack is [experts, a, b]. Up to 0.18, lora_A read the axis a of every stack. Since 0.19.1 it reads
the experts' true inputs, which are b unless the stack is transposed; 0.19.0 had that backwards.
"""

import re
from collections.abc import Mapping
from typing import Any

from packaging.version import Version
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.private.peft import turn_factors

_BACKWARDS, _PRESENT = Version("0.19.0"), Version("0.19.1")
_LAST_OF_THE_FIRST = Version("0.18.1")
_ONE_EXPERT = re.compile(r"experts\.\d+\.")


def follow_layout(
    model: nn.Module,
    options: Mapping[str, Any],
    state: Mapping[str, Tensor],
    name: str,
    adapter: str,
) -> None:
    """Turn each layer's factors the way round that the saved ones lie."""
    if not options.get("target_parameters") or any(map(_ONE_EXPERT.search, state)):
        return  # PEFT stacks the factors of separate experts itself
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, ParamWrapper) and layer.num_experts > 1
    }
    # The shapes of any stack that is not square tell for all of its kind.
    shown = {
        _is_transposed(layer): saved.shape[-1] == layer.out_features
        for path, layer in layers.items()
        if (saved := state.get(f"{path}.lora_A.weight")) is not None
        if layer.in_features != layer.out_features
    }
    for layer in layers.values():
        turned = shown.get(_is_transposed(layer))
        if _by_version(layer, options, adapter) if turned is None else turned:
            turn_factors(layer, name)


def _is_transposed(layer: Any) -> bool:
    return bool(getattr(layer.get_base_layer(), "is_transposed", False))


def _by_version(layer: Any, options: Mapping[str, Any], adapter: str) -> bool:
    # PEFT has saved its version since 0.18.
    version = Version((options.get("peft_version") or "0.17").partition("@")[0])
    if version.is_devrelease and Version("0.18.0") < version < _PRESENT:
        raise InputError(
            f"{adapter} has the peft_version {options['peft_version']}, between releases that lay "
            "the factors of stacked experts out differently, and its shapes do not tell which. Set "
            f"peft_version in adapter_config.json to {_LAST_OF_THE_FIRST}, {_BACKWARDS} or "
            f"{_PRESENT}, whichever gives the trained model's answers."
        )
    return not _is_transposed(layer) if version < _BACKWARDS else version < _PRESENT
