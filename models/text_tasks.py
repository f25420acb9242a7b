"""The Task of a model that embeds, ranks or classifies text."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lora_graph.errors import InputError
from lora_graph.manifest.task import EMBEDDING, PROMPT_LENGTH, Task
from lora_graph.models.folders import Folder
from lora_graph.models.saved import MODEL_CONFIG
from lora_graph.models.sentence import Pipeline
from lora_graph.models.source import Source
from lora_graph.phrases import summary

NO_TOKEN = -1
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax", "Tanh": "tanh"}
_TEXT_OPTIONS = ("processing_kwargs", "processor_kwargs", "tokenizer_args", "query_expansion")
_UNLIMITED = 1 << 40  # tokenizers write 1e30 for no limit


def is_classifier(model: Any) -> bool:
    return any(cls.__name__.endswith("ForSequenceClassification") for cls in type(model).__mro__)


def find_rows_ends(model: Any, pad: int) -> None:
    """A decoder scores each row's last token but padding. If it has no pad token, use the mask."""
    config = model.config.get_text_config()
    goes_by_padding = "pad_token_id" in inspect.unwrap(type(model).forward).__code__.co_names
    if goes_by_padding and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = pad
        model.forward = partial(_with_padding_marked, model)


def _with_padding_marked(
    model: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **rest: Any
) -> Any:
    marked = input_ids
    if attention_mask is not None:
        pad = model.config.get_text_config().pad_token_id
        marked = input_ids.masked_fill(attention_mask == 0, pad)

    def unmark(_: Any, *arguments: Any) -> Any:
        """The mark is for the head alone: it may have no row in the table."""
        args, named = arguments
        args = tuple(input_ids if x is marked else x for x in args)
        return args, {name: input_ids if x is marked else x for name, x in named.items()}

    with model.base_model.register_forward_pre_hook(unmark, with_kwargs=True):
        return type(model).forward(model, marked, attention_mask=attention_mask, **rest)


def add_task(source: Source, pipeline: Pipeline | None, folders: list[Folder]) -> None:
    """`folders` are the base's and the adapter's."""
    model: Any = source.module
    if steps := getattr(model, "sentence_steps", None):
        kind = "embed" if steps.output == EMBEDDING else "rerank"
        fields = {"kind": kind, "output": steps.output, "steps": steps.descriptions}
        fields["include_prompt"] = steps.include_prompt
        if not steps.include_prompt:
            rows = len(source.examples["input_ids"])
            source.examples[PROMPT_LENGTH] = torch.zeros(rows, dtype=torch.int64)
            source.defaults[PROMPT_LENGTH] = 0
    elif is_classifier(model):
        fields = _classifier(model.config, folders)
        pipeline = pipeline if pipeline and pipeline.task_type == "SEQ_CLS" else None
    else:
        return
    settings, own = (pipeline.settings, pipeline.model.settings) if pipeline else ({}, {})
    activation = _score_activation(model.config, settings, fields["kind"])
    obstacles = [name for name in _TEXT_OPTIONS if own.get(name)]
    obstacles += ["its chat template"] * ("message" in (own.get("modality_config") or ()))
    obstacles += [activation] * (activation not in _ACTIVATIONS.values())
    if obstacles:
        source.notes.append(
            f"sentence-transformers uses this model with {' and '.join(obstacles)}, which a bundle "
            "does not repeat, so it takes only ids."
        )
        return
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    try:
        source.task = Task(
            **fields,
            prompts={k: v for k, v in dict(settings.get("prompts") or {}).items() if v is not None},
            default_prompt=settings.get("default_prompt_name"),
            lower_case=own.get("do_lower_case") or False,
            max_length=_max_length(source, own, folders),
            truncation_side=getattr(source.tokenizer, "truncation_side", "right"),
            token_types="token_type_ids" in getattr(source.tokenizer, "model_input_names", ()),
            pad_token=max(pad or 0, 0),
            score_activation=activation,
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The text settings of {source.model.name} are not valid ({summary(error)}). "
            "Save the model again."
        ) from error


def _classifier(config: Any, folders: list[Folder]) -> dict[str, Any]:
    count, problem = config.num_labels, getattr(config, "problem_type", None)
    labels = {str(index): label for index, label in config.id2label.items()}
    # Some trainers save the config beside the adapter, and only that names a new head's labels.
    for saved in (folder.json(MODEL_CONFIG) for folder in folders[1:]):
        if isinstance(named := saved.get("id2label"), dict) and len(named) == count:
            labels, problem = named, saved.get("problem_type")
    independent = count == 1 or problem == "multi_label_classification"
    return {
        "kind": "rerank" if count == 1 else "classify",
        "output": "logits",
        "labels": [str(labels.get(str(index), f"LABEL_{index}")) for index in range(count)],
        "activation": "none"
        if problem == "regression"
        else "sigmoid"
        if independent
        else "softmax",
    }


def _score_activation(config: Any, settings: dict[str, Any], kind: str) -> Any:
    """As the manifest names it, or else its class's path."""
    path = (
        settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not path:
        return "sigmoid" if kind == "rerank" else "none"
    return _ACTIVATIONS.get(str(path).rpartition(".")[2], str(path))


def _max_length(source: Source, own: dict[str, Any], folders: list[Folder]) -> int | None:
    stated = [own.get("max_seq_length"), getattr(source.tokenizer, "model_max_length", None)]
    stated += [f.json("tokenizer_config.json").get("model_max_length") for f in reversed(folders)]
    first = next((int(length) for length in stated if length and length < _UNLIMITED), None)
    return min(filter(None, [first, source.context]), default=None)
