"""A saved PEFT adapter, loaded by PEFT's own code into a model whose parameters are lazy."""

from typing import Any

from peft import LoraConfig, LoraModel, set_peft_model_state_dict
from peft.peft_model import CLASSIFIER_MODULE_NAMES
from peft.tuners.lora import layer as lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn

from lora_graph.adapters import peft_options
from lora_graph.adapters.resizing import cover_added_tokens, fit_tables
from lora_graph.errors import InputError
from lora_graph.phrases import some, summary
from lora_graph.weights.decomposed import Method, removal
from lora_graph.weights.four_bit import FourBit
from lora_graph.weights.lazy import Lazy, Missing, fill_meta_parameters
from lora_graph.weights.recipes import Folded, Recipe

NAME = "default"
PREFIX = "base_model.model."
# PEFT saves these whole for a task, whether or not its config lists them.
_TASK_HEADS = {
    "SEQ_CLS": CLASSIFIER_MODULE_NAMES,
    "TOKEN_CLS": CLASSIFIER_MODULE_NAMES,
    "QUESTION_ANS": ("qa_outputs",),
}
_OTHER_MODEL = "Name the model that it was trained on with --model"


def load_peft(
    model: nn.Module, options: dict[str, Any], tensors: dict[str, Recipe], adapter: str
) -> None:
    """Give `model` PEFT's layers. Every tensor must find a place, and every place a tensor."""
    if bare := [key for key in tensors if not key.startswith(PREFIX)]:
        raise InputError(
            f"{adapter} holds {some(bare)}, but PEFT's keys start with {PREFIX!r}. Save it "
            "again with PeftModel.save_pretrained."
        )
    state = {key.removeprefix(PREFIX): Lazy(recipe) for key, recipe in tensors.items()}
    heads = _TASK_HEADS.get(str(options.get("task_type")), ())
    fit_tables(model, state, heads, options.get("trainable_token_indices"))
    try:
        _inject(model, _config(options, heads))
    except InputError:
        raise
    except Exception as error:  # PEFT checks few of its options before it uses them
        raise InputError(
            f"PEFT cannot apply {adapter} to this model ({summary(error)}). {_OTHER_MODEL}, or "
            "mend adapter_config.json."
        ) from error
    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            cover_added_tokens(module.base_layer.weight, module.token_indices[NAME])
    _assign(model, state, adapter)
    start = peft_options.start_of(options)
    if start in peft_options.RESIDUAL_STARTS:
        _leave_residuals(model, start, adapter)  # type: ignore[arg-type]
    if options.get("kasa_config"):
        _leave_residuals(model, "kasa", adapter)


def _config(options: dict[str, Any], heads: tuple[str, ...]) -> LoraConfig:
    used = {name: options[name] for name in options.keys() & peft_options.FOLDED}
    used["modules_to_save"] = [*dict.fromkeys([*(used.get("modules_to_save") or ()), *heads])]
    # The saved factors replace any initial ones, so none are computed.
    used["init_lora_weights"] = False
    version = options.get("peft_version")
    config = LoraConfig(**used, peft_version=version, inference_mode=True)
    config._peft_version_missing = version is None
    return config


def _inject(model: nn.Module, config: LoraConfig) -> None:
    if hasattr(model, "peft_config"):
        raise InputError("The model has a PEFT adapter already. Pass its base, or no adapter.")
    LoraModel(model, config, NAME, low_cpu_mem_usage=True)
    fill_meta_parameters(model)


def _assign(model: nn.Module, state: dict[str, Lazy], adapter: str) -> None:
    # State that these variants keep for training alone.
    state = {
        key: tensor
        for key, tensor in state.items()
        if ".lora_velora_" not in key and ".lora_monteclora_" not in key
    }
    try:
        unexpected = set_peft_model_state_dict(model, state, NAME).unexpected_keys
    except KeyError as error:
        raise _unmatched(adapter, [], [str(error.args[0])]) from error
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{adapter} does not fit this model ({summary(error)}). {_OTHER_MODEL}."
        ) from error
    missing = [
        path.replace(f".{NAME}", "")
        for path, parameter in model.named_parameters()
        if ".lora_" in path and isinstance(getattr(parameter, "recipe", None), Missing)
    ]
    if unexpected or missing:
        raise _unmatched(adapter, unexpected, missing)


def _unmatched(adapter: str, unexpected: list[str], missing: list[str]) -> InputError:
    problems = [f"holds {some(unexpected)}, for which the model has no place"] * bool(unexpected)
    problems += [f"lacks {some(missing)}"] * bool(missing)
    return InputError(
        f"{adapter} {', and '.join(problems)}. {_OTHER_MODEL}, or save the adapter again."
    )


def _leave_residuals(model: nn.Module, method: Method, adapter: str) -> None:
    """Change the base weights as PEFT's loader does: in place, so a tied table changes too."""
    for path, layer in model.named_modules():
        if not isinstance(layer, lora.LoraLayer) or isinstance(layer, lora.Embedding):
            continue
        if not isinstance(layer, lora.Linear) or isinstance(layer.weight.recipe, FourBit):
            raise InputError(
                f"{adapter} takes a {method} residual of {path}, which can be repeated only for "
                f"an unquantised linear layer. {peft_options.MERGE}"
            )
        weight = layer.weight
        update = removal(
            weight.recipe, method, layer.r[NAME], layer.scaling[NAME], layer.fan_in_fan_out
        )
        weight.recipe = Folded(weight.recipe, update)
        getattr(layer, "_lora_kasa_truncation_deferred", set()).clear()
