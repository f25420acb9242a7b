"""A saved PEFT adapter, loaded by PEFT's own code into a model whose parameters are lazy."""

from typing import Any

from peft import LoraConfig, set_peft_model_state_dict
from peft.peft_model import CLASSIFIER_MODULE_NAMES
from peft.tuners.lora import layer as lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from lora_graph.adapters import peft_options
from lora_graph.adapters.expert_layouts import follow_layout
from lora_graph.adapters.renaming import follow_renames
from lora_graph.adapters.resizing import cover_added_tokens, fit_tables
from lora_graph.errors import InputError
from lora_graph.phrases import some, summary
from lora_graph.private.peft import (
    PlainInjector,
    cancel_kasa_truncation,
    note_missing_version,
    trained_biases,
)
from lora_graph.weights.decomposed import Method, removal
from lora_graph.weights.dequantise import is_dequantised
from lora_graph.weights.lazy import Lazy, Missing, fill_meta_parameters, replace_parameters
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
    if getattr(model, "pooler", ...) is None:
        # The base has no pooler, so it was random in training, and the bundle has none.
        state = {key: tensor for key, tensor in state.items() if not key.startswith("pooler.")}
    try:
        config = _config(options)
        state = follow_renames(model, config, state)
        fit_tables(model, state, options.get("trainable_token_indices"))
        _inject(model, config)
        follow_layout(model, options, state, NAME, adapter)
        fill_meta_parameters(model)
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
    # Before the tensors are assigned, as in PEFT: a saved table is a residual already.
    start = peft_options.start_of(options)
    if start in peft_options.RESIDUAL_STARTS:
        _leave_residuals(model, start, adapter)  # type: ignore[arg-type]
    if options.get("kasa_config"):
        _leave_residuals(model, "kasa", adapter)
    _assign(model, config, state, adapter)
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            _stand_in_for_originals(module)


def _config(options: dict[str, Any]) -> LoraConfig:
    heads = _TASK_HEADS.get(str(options.get("task_type")), ())
    used = {name: options[name] for name in options.keys() & peft_options.FOLDED}
    used["modules_to_save"] = [*dict.fromkeys([*(used.get("modules_to_save") or ()), *heads])]
    # The saved factors replace any initial ones, so none are computed.
    used["init_lora_weights"] = False
    version = options.get("peft_version")
    config = LoraConfig(**used, peft_version=version, inference_mode=True)
    note_missing_version(config, version is None)
    return config


def _inject(model: nn.Module, config: LoraConfig) -> None:
    if hasattr(model, "peft_config"):
        raise InputError("The model has a PEFT adapter already. Pass its base, or no adapter.")
    PlainInjector(model, config, NAME, low_cpu_mem_usage=True)


def _assign(model: nn.Module, config: LoraConfig, state: dict[str, Lazy], adapter: str) -> None:
    try:
        unexpected = set_peft_model_state_dict(model, state, NAME).unexpected_keys
    except KeyError as error:
        raise _unmatched(adapter, [], [str(error.args[0])]) from error
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{adapter} does not fit this model ({summary(error)}). {_OTHER_MODEL}."
        ) from error
    unexpected = [key for key in unexpected if not _is_spare(key, model, state)]
    parameters: dict[str, Any] = dict(model.named_parameters())
    missing = [p for p in parameters if ".lora_" in p and isinstance(parameters[p].recipe, Missing)]
    saved = {tensor.recipe for tensor in state.values()}
    for path, bias in trained_biases(model, parameters, config).items():
        if bias.recipe not in saved and ".original_module." not in path:
            missing.append(path)
    if unexpected or missing:
        raise _unmatched(adapter, unexpected, [path.replace(f".{NAME}", "") for path in missing])


def _is_spare(key: str, model: nn.Module, state: dict[str, Lazy]) -> bool:
    """Whether PEFT saves this tensor, though no forward in eval mode needs it."""
    if ".lora_velora_" in key or ".lora_monteclora_" in key:
        return True
    # Saving resized tables repeats a saved module, and the tokens of a tied head.
    if ".modules_to_save." in key:
        return key.replace(".modules_to_save.", ".") in state
    owner = dict(model.named_modules()).get(key.removesuffix(".trainable_tokens_delta"))
    return getattr(owner, "tied_adapter", None) is not None


def _stand_in_for_originals(wrapper: Any) -> None:
    """A new head has no original, but the model must also run with its adapter disabled."""
    trained = wrapper.modules_to_save[NAME]
    replace_parameters(
        wrapper.original_module,
        lambda path, old: trained.get_parameter(path) if isinstance(old.recipe, Missing) else old,
    )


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
        if not isinstance(layer, lora.Linear) or is_dequantised(layer.weight.recipe):
            raise InputError(
                f"{adapter} takes a {method} residual of {path}, which can be repeated only for "
                f"an unquantised linear layer. {peft_options.MERGE}"
            )
        weight = layer.weight
        update = removal(
            weight.recipe, method, layer.r[NAME], layer.scaling[NAME], layer.fan_in_fan_out
        )
        weight.recipe = Folded(weight.recipe, update)
        cancel_kasa_truncation(layer)
