"""Build a lazy model, load its adapter into it, and describe the result as a Source."""

import sys
import warnings
from typing import Any

import torch
from torch import nn

from lora_graph.adapters import peft_options
from lora_graph.errors import InputError
from lora_graph.manifest.bundle import Pin
from lora_graph.models import builtin
from lora_graph.models.live import bind_inputs, innermost, lazy_copy
from lora_graph.models.pooling import add_steps
from lora_graph.models.saved import Saved
from lora_graph.models.sentence import Pipeline, live_pipeline
from lora_graph.models.source import Source
from lora_graph.models.text import PlainTokenizer, given_tokenizer
from lora_graph.models.unmerged import Unmerged
from lora_graph.nn import refuse_slices
from lora_graph.phrases import some
from lora_graph.weights.checkpoint import stored_tensors
from lora_graph.weights.lazy import Missing, recipe_of
from lora_graph.weights.recipes import Recipe


def assemble(model: Any, inputs: Any, adapter: Saved | None, tokenizer: Any) -> Source:
    """`model` is a Saved, a live module, or None for the built-in one."""
    tensors: dict[str, Recipe] = {}
    if adapter and adapter.settings:
        peft_options.check_saved(adapter.settings, adapter.folder.name)
        tensors = stored_tensors(map(adapter.folder.fetch, adapter.weight_files))
    pipeline = model.pipeline if isinstance(model, Saved) else live_pipeline(model)
    live = model
    if pipeline and not isinstance(model, Saved):
        live, tokenizer = model[0].auto_model, tokenizer or model[0].tokenizer
    pipeline = (adapter and adapter.pipeline) or pipeline
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
    ):
        base, notes = _lazy_base(live, adapter, tensors, pipeline)
        before = {path: recipe_of(p) for path, p in base.named_parameters(remove_duplicate=False)}
        if adapter and adapter.settings and isinstance(model, Saved):
            from lora_graph.models.qlora import round_as_in_training

            notes += round_as_in_training(base, model, adapter)
        unmerged = Unmerged(base)
        if model is None:
            unmerged.own_adapter()
        if adapter and adapter.settings:
            from lora_graph.adapters.peft_folder import load_peft

            load_peft(base, adapter.settings, tensors, adapter.folder.name)
        elif adapter:
            unmerged.load_json(adapter.folder.path)
        if pipeline and _is_transformers(base):
            notes += add_steps(base, pipeline)
        module, weights, updates = unmerged.separate()
    source = Source(module, weights, updates, {}, {}, unmerged.reference, _pin(model), notes=notes)
    source.adapter = adapter.pin.result() if adapter else None
    if isinstance(model, Saved):
        source.untouched = {p for p in before if weights.get(p) == before[p]} - updates.keys()
    source.tokenizer = given_tokenizer(tokenizer)
    _require_weights(source)
    if inputs is not None:
        source.examples, source.constants = bind_inputs(module, inputs)
    if model is None:
        source.examples = source.examples or builtin.example_inputs()
        source.stop_tokens = [builtin.STOP_TOKEN]
        source.tokenizer = source.tokenizer or PlainTokenizer(
            builtin.build_tokenizer(), builtin.CHAT_TEMPLATE, builtin.SPECIAL_TOKENS
        )
    elif _is_transformers(module):
        from lora_graph.models.describe import describe

        describe(source, base, model if isinstance(model, Saved) else None, adapter, pipeline)
    elif inputs is None:
        raise InputError(
            f"lora-graph cannot tell what a {type(module).__name__} takes. Pass example inputs: "
            "lora_graph.compile(model, example_inputs)."
        )
    elif (stop := getattr(tokenizer, "eos_token_id", None)) is not None:
        source.stop_tokens = [stop]
    return source


def _lazy_base(
    model: Any, adapter: Saved | None, tensors: dict[str, Recipe], pipeline: Pipeline | None
) -> tuple[nn.Module, list[str]]:
    if isinstance(model, Saved):
        from lora_graph.models.pretrained import load_pretrained

        options = adapter.settings if adapter else {}
        if pipeline and not (options.get("task_type") or options.get("auto_mapping")):
            options = options | {"task_type": pipeline.task_type}
        return load_pretrained(model, options, tensors)
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(
            f"The model is a {type(model).__name__}. Pass an nn.Module, a folder or a hub id."
        )
    live = builtin.build_model() if model is None else innermost(model)
    refuse_slices(live)
    return lazy_copy(live), []


def _pin(model: Any) -> Pin:
    if isinstance(model, Saved):
        return model.pin.result()
    if model is None:
        return Pin(kind="built-in", name="built-in")
    return Pin(kind="object", name=type(model).__name__)


def _is_transformers(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _require_weights(source: Source) -> None:
    missing = {path: w for path, w in source.weights.items() if isinstance(w, Missing)}
    if grown := [path for path, recipe in missing.items() if recipe.fewer_rows]:
        raise InputError(
            f"The adapter was trained with more rows in {some(grown)} than {source.model.name} "
            "has, and does not hold them. Save it with save_embedding_layers=True, or name the "
            "resized model with --model."
        )
    if missing:
        raise InputError(
            f"{source.model.name} lacks {some(missing)}, which a {type(source.module).__name__} "
            "needs, and which would be random. Name the trained model, or an adapter that holds "
            "them in modules_to_save."
        )
