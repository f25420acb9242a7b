"""Adapters from before transformers renamed a model's modules, as it did ViT's `query`.

Checkpoints keep the old names, so the mapping that saves them tells each module's old name.
"""

import re
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

_MODULE = re.compile(r".*?(?=\.(lora_|base_layer\.|weight$|bias$)|$)")


def follow_renames(model: Any, config: LoraConfig, state: dict[str, Any]) -> dict[str, Any]:
    """If the adapter uses old names, put the new ones in `config` and in the keys returned."""
    adapted = {key.partition(".lora_")[0] for key in state if ".lora_" in key}
    if not isinstance(model, PreTrainedModel) or adapted <= dict(model.named_modules()).keys():
        return state
    current = _paths_by_old_name(model)
    targets = [old for old in current if check_target_module_exists(config, old)]
    if not adapted.issubset(targets):
        return state
    config.target_modules = {current[old] for old in targets}
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    for option in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, option) or {}
        keys = {f"^{re.escape(current[old])}": get_pattern_key(pattern, old) for old in targets}
        setattr(config, option, {new: pattern[key] for new, key in keys.items() if key in pattern})
    return {
        _MODULE.sub(lambda old: current.get(old[0], old[0]), key, count=1): tensor
        for key, tensor in state.items()
    }


def _paths_by_old_name(model: Any) -> dict[str, str]:
    mapping = get_model_conversion_mapping(model, add_legacy=False)
    back = [one.reverse_transform() for one in reversed(mapping) if isinstance(one, WeightRenaming)]
    return {
        apply_renamings(path, back).removesuffix(".weight"): path.removesuffix(".weight")
        for path, _ in model.named_parameters(remove_duplicate=False)
        if path.endswith(".weight")
    }
