"""Which transformers class a checkpoint is, and what its forward takes."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from lora_graph.errors import InputError

_BY_TASK = {
    "CAUSAL_LM": (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, auto.MODEL_FOR_CAUSAL_LM_MAPPING),
    "SEQ_2_SEQ_LM": (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,),
    "SEQ_CLS": (auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,),
    "TOKEN_CLS": (auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,),
    "QUESTION_ANS": (auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING,),
    "FEATURE_EXTRACTION": (auto.MODEL_MAPPING, auto.MODEL_FOR_TEXT_ENCODING_MAPPING),
}
FILLS = {"attention_mask": 1, "token_type_ids": 0}
_BATCH, _LENGTH, _SAMPLES = 2, 7, 4000


def choose_class(config: Any, options: dict[str, Any], keys: Iterable[str]) -> Any:
    """The class that the adapter was trained on, if it tells; else the checkpoint's own."""
    mapping = options.get("auto_mapping")
    trained = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    listed = config.architectures if isinstance(config.architectures, list) else []
    named: list[Any] = [getattr(transformers, str(name), None) for name in (trained, *listed)]
    named = [cls for cls in named if getattr(cls, "config_class", None) is type(config)]
    task = str(options.get("task_type"))
    bare = _classes(config, "FEATURE_EXTRACTION")
    own = named or _classes(config, "CAUSAL_LM")[:1] * _is_decoder(config) or bare
    if not own:
        raise InputError(
            f"transformers has no model for the type {config.model_type}. Build the model "
            "yourself, and pass it to lora_graph.compile with example inputs."
        )
    paths = [key.split(".")[2:] for key in keys if ".lora_" in key]
    # AutoModelForCausalLM builds only the text model of some multimodal checkpoints.
    text = [cls for cls in _classes(config, "CAUSAL_LM") if cls.config_class is not type(config)]
    if text and any(path[:2] == ["model", "layers"] for path in paths):
        return text[0]
    # A key's first part tells a bare model from one with a head, whatever the task says.
    firsts = {part for path in paths for part in path[:1]}
    has_prefix = own[0].base_model_prefix in firsts
    if task == "FEATURE_EXTRACTION" and has_prefix:
        return own[0]
    # transformers' own add_adapter saves neither a task nor a class.
    is_untold = task not in _BY_TASK and not trained and firsts and not has_prefix
    if is_untold and bare and own[0] not in bare and firsts <= _parts(bare[0], config):
        return bare[0]
    for_task = _classes(config, task)
    return next((cls for cls in own if cls in for_task), (for_task or own)[0])


def _parts(cls: Any, config: Any) -> set[str]:
    with torch.device("meta"):
        return {name for name, _ in cls(copy.deepcopy(config)).named_children()}


def _classes(config: Any, task: str) -> list[Any]:
    found = [mapping.get(type(config), ()) for mapping in _BY_TASK.get(task, ())]
    return [cls for one in found for cls in (one if isinstance(one, tuple) else (one,))]


def _is_decoder(config: Any) -> bool:
    return getattr(config, "is_decoder", type(config) not in auto.MODEL_FOR_MASKED_LM_MAPPING)


def has_two_stacks(cls: Any, config: Any) -> bool:
    takes = inspect.signature(cls.forward).parameters
    return config.is_encoder_decoder and "encoder_outputs" in takes


def check_stacks(cls: Any, config: Any, name: str) -> None:
    if has_two_stacks(cls, config) and not cls.can_generate():
        raise InputError(
            f"{name} is an encoder-decoder model that does not generate ({cls.__name__}), which "
            "lora-graph does not export. Pass its encoder alone to lora_graph.compile."
        )


def text_only_note(name: str) -> str:
    return (
        f"{name} is multimodal. The bundle holds its text model, and takes only text: images are "
        "not served, nor is audio."
    )


def is_causal_lm(model: Any) -> bool:
    return model.can_generate() and model.main_input_name == "input_ids"


def is_multimodal(model: Any) -> bool:
    return is_causal_lm(model) and model.config.get_text_config() is not model.config


def example_inputs(model: Any) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """Examples of forward's tensors, and the fill values of those that are optional."""
    config, main = model.config.get_text_config(), model.main_input_name
    random = torch.Generator().manual_seed(0)
    if main == "input_ids":
        ids = torch.randint(vocabulary_rows(model), (_BATCH, _LENGTH), generator=random)
        takes = inspect.signature(type(model).forward).parameters
        defaults = {} if is_causal_lm(model) else {n: FILLS[n] for n in FILLS if n in takes}
        if not getattr(config, "type_vocab_size", 0):
            defaults.pop("token_type_ids", None)
        filled = {name: torch.full_like(ids, value) for name, value in defaults.items()}
        return {main: ids, **filled}, defaults
    if main == "pixel_values" and hasattr(config, "num_channels"):
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return {main: torch.randn(_BATCH, config.num_channels, *sides, generator=random)}, {}
    if main == "input_values":
        return {main: torch.randn(_BATCH, _SAMPLES, generator=random)}, {}
    raise InputError(
        f"lora-graph cannot tell the shape of {type(model).__name__}'s input, {main}. Pass the "
        "model to lora_graph.compile with example inputs."
    )


def vocabulary_rows(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def context(model: Any) -> int | None:
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(length, int) or length < 1:
        return None
    # A position table with a padding row, as RoBERTa has, counts from the row after it.
    for table in model.modules():
        is_padded = isinstance(table, torch.nn.Embedding) and table.padding_idx is not None
        if is_padded and len(table.weight) == length and table is not model.get_input_embeddings():
            return length - table.padding_idx - 1
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [one for one in rope.values() if isinstance(one, dict)]
    return min(_stretched(length, one) for one in by_layer_type or [rope])


def _stretched(length: int, rope: dict[str, Any]) -> int:
    """Model cards say to add a scaling to the config, and leave max_position_embeddings alone."""
    trained = rope.get("original_max_position_embeddings") or length
    if rope.get("rope_type") not in ("yarn", "linear") or length < trained:
        return length
    return max(length, int(trained * (rope.get("factor") or 1)))
