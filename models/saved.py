"""A saved model or adapter, checked as far as it can be without torch or a weight."""

import os
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from lora_graph.errors import InputError
from lora_graph.manifest.bundle import Pin
from lora_graph.models.folders import Folder, find_folder
from lora_graph.models.sentence import Pipeline, read_pipeline
from lora_graph.models.text import TEXT_FILES
from lora_graph.phrases import some
from lora_graph.weights.scheme import Scheme, read_scheme, unreadable

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_QUANTISER_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

Name = str | os.PathLike[str]


@dataclass
class Saved:
    folder: Folder
    settings: dict[str, Any]  # of its config file; a folder of JSON adapters has none
    weight_files: list[str]
    pin: Future[Pin]
    pipeline: Pipeline | None = None
    scheme: Scheme | None = None

    @property
    def base(self) -> str | None:
        """The model that an adapter names."""
        name, revision = map(self.settings.get, ("base_model_name_or_path", "revision"))
        if not name or not isinstance(name, str):
            return None
        return f"{name}@{revision}" if revision and not os.path.isdir(name) else name  # noqa: PTH112


def find_model(name: Name) -> Saved:
    folder = top = find_folder(name, "model", MODEL_CONFIG)
    pipeline = read_pipeline(top)
    if pipeline and pipeline.model.folder and MODEL_CONFIG not in top.files:
        folder = pipeline.model.folder  # where sentence-transformers' first versions put it
    settings = folder.json(MODEL_CONFIG)
    weights = _weight_names(folder, settings)
    if ADAPTER_CONFIG in folder.files and not folder.has_any(*weights):
        raise InputError(f"{folder} is an adapter, not a model. Name it with --adapter.")
    if MODEL_CONFIG not in folder.files:
        raise InputError(
            f"{folder} is not a model: it has no {MODEL_CONFIG}. Name a folder that "
            "save_pretrained wrote, or a hub id."
        )
    scheme = read_scheme(settings, folder.name)
    if not scheme and (apart := folder.files.intersection(_QUANTISER_FILES)):
        raise unreadable(folder.name, f"settings in {min(apart)}, and none in {MODEL_CONFIG}")
    files = folder.weight_files(*weights)
    inside = folder.path.relative_to(top.path)
    pinned = [str(inside / file) for file in (MODEL_CONFIG, *TEXT_FILES, *files)]
    pinned += pipeline.files if pipeline else []
    return Saved(folder, settings, files, top.pin(pinned), pipeline, scheme)


def _weight_names(folder: Folder, settings: dict[str, Any]) -> tuple[str, ...]:
    named = settings.get("transformers_weights")
    if named is None:
        return _MODEL_WEIGHTS
    if not isinstance(named, str) or not named.endswith(
        (".safetensors", ".safetensors.index.json")
    ):
        raise InputError(
            f"The {MODEL_CONFIG} of {folder} sets transformers_weights to {named!r}. Name a "
            "safetensors file or index there."
        )
    return (named,)


def find_adapter(name: Name) -> Saved:
    folder = find_folder(name, "adapter", ADAPTER_CONFIG)
    nested = [] if ADAPTER_CONFIG in folder.files else _nested_adapters(folder)
    if folder.commit and len(nested) == 1:
        folder = nested[0]
    if ADAPTER_CONFIG in folder.files:
        settings = {"peft_type": None} | folder.json(ADAPTER_CONFIG)
        files = folder.weight_files(*_ADAPTER_WEIGHTS)
        pinned = [ADAPTER_CONFIG, MODEL_CONFIG, *TEXT_FILES, *files]
        pipeline = read_pipeline(folder)
        pinned += pipeline.files if pipeline else []
        return Saved(folder, settings, files, folder.pin(pinned), pipeline)
    files = [file for file in folder.files if file.lower().endswith(".json")]
    if nested:
        raise InputError(
            f"{folder} holds its adapters in folders. Name one: {some(map(str, nested))}."
        )
    if MODEL_CONFIG in folder.files and folder.has_any(*_MODEL_WEIGHTS):
        raise InputError(f"{folder} is a whole model, not an adapter. Name it with --model.")
    if folder.commit or not files or folder.has_any(*_ADAPTER_WEIGHTS):
        raise InputError(
            f"{folder} is not an adapter: it has no {ADAPTER_CONFIG}. Name a folder that PEFT's "
            "save_pretrained or lora_graph.adapters.save_adapter wrote."
        )
    return Saved(folder, {}, [], folder.pin(files))


def _nested_adapters(folder: Folder) -> list[Folder]:
    configs = {file for file in folder.files if file.endswith(f"/{ADAPTER_CONFIG}")}
    configs |= {str(f.relative_to(folder.path)) for f in folder.path.glob(f"*/{ADAPTER_CONFIG}")}
    return [folder.sub(config.removesuffix(ADAPTER_CONFIG)) for config in sorted(configs)]
