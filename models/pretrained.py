"""A transformers checkpoint as a model whose parameters are lazy, loaded by transformers' code."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import ContextManagers, logging

from lora_graph.errors import InputError
from lora_graph.models import tasks
from lora_graph.models.folders import Folder
from lora_graph.models.saved import Saved
from lora_graph.phrases import some, summary
from lora_graph.private.torch import own_buffers
from lora_graph.private.transformers import (
    decode_special_floats,
    drop_expected_keys,
    materialise,
    use_eager_kernels,
)
from lora_graph.weights.bitsandbytes import require_bitsandbytes
from lora_graph.weights.checkpoint import stored_tensors
from lora_graph.weights.dequantise import dequantised, unused_tensors
from lora_graph.weights.lazy import Lazy, fill_meta_parameters
from lora_graph.weights.read import read


def load_pretrained(
    saved: Saved, options: dict[str, Any], keys: Collection[str]
) -> tuple[Any, list[str]]:
    """As the class that an adapter with these options and keys was trained on, with any notes."""
    if saved.scheme and saved.scheme.method == "bitsandbytes":
        require_bitsandbytes(saved.folder.name)
    with quietly():
        config = _read_config(saved.folder, saved.settings)
        cls = tasks.choose_class(config, options, keys)
        tasks.check_stacks(cls, config, saved.folder.name)
        text = config.get_text_config()
        if text is config or cls.config_class is not type(text):
            return _load(cls, config, saved, keys)
        model, notes = _load(cls, text, saved, keys)
        return model, [*notes, tasks.text_only_note(saved.folder.name)]


def _read_config(folder: Folder, settings: dict[str, Any]) -> Any:
    model_type = str(settings.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        cause = "runs code of its own, which lora-graph never downloads or runs"
        if "auto_map" not in settings:
            cause = f"has the model_type {model_type}, which this transformers does not know"
        raise InputError(
            f"{folder} {cause}. Load the model yourself, and pass it to lora_graph.compile."
        )
    if model_type == "mistral" and "layer_types" in settings:  # as AutoConfig reads it
        model_type = "ministral"
    cls = transformers.CONFIG_MAPPING[model_type]
    used = decode_special_floats(cls, settings) | {"model_type": model_type}
    used.pop("quantization_config", None)
    with _refusing(f"{folder.path / 'config.json'} is not valid"):
        return cls.from_dict(used, name_or_path=folder.name)


def _load(cls: Any, config: Any, saved: Saved, keys: Collection[str]) -> tuple[Any, list[str]]:
    """The steps of from_pretrained, but a weight that the files lack stays missing."""
    folder = saved.folder
    tensors = stored_tensors(map(folder.fetch, saved.weight_files))
    config.dtype = torch.float32
    use_eager_kernels(config)
    with (
        _refusing(f"transformers cannot build a model from {folder.path / 'config.json'}"),
        ContextManagers(cls.get_init_context(torch.float32, False, False, None, config)),
    ):
        model = cls(config)
    turned = [path for path, layer in model.named_modules() if isinstance(layer, Conv1D)]
    plain = dequantised(tensors, saved.scheme, folder.name, turned)
    state = {key: Lazy(recipe) for key, recipe in plain.items()}
    loading = LoadStateDictConfig(
        dtype=torch.float32, weight_mapping=get_model_conversion_mapping(model)
    )
    report, _ = convert_and_load_state_dict_in_model(model, state, loading)
    misfits = [f"{key} is {[*has]}, not {[*wanted]}" for key, has, wanted in report.mismatched_keys]
    misfits += [f"{key} lacks a part" for key in report.conversion_errors]
    if misfits:
        raise InputError(
            f"The weights of {folder} do not fit its config.json: {some(sorted(misfits))}. Save "
            "the model again with save_pretrained."
        )
    _complete(model, report, any(key.endswith(".pooler.dense.weight") for key in keys))
    # Another task's head is left over as a rule, but a part of the model itself is not.
    parts = tuple(
        f"{path}." for path, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)
    )
    spare = sorted(key for key in report.unexpected_keys if key.startswith(parts))
    notes = []
    if unused := unused_tensors(spare, tensors, folder.name):
        notes.append(f"{folder} holds {some(unused)}, which its config.json leaves unused.")
    if saved.scheme and saved.scheme.rounds_activations:
        notes.append(
            f"{folder} is made for kernels that also round activations. The bundle has its "
            "weights, and rounds activations only as --precision says."
        )
    return model.eval(), notes


def _complete(model: Any, report: Any, adapter_has_pooler: bool) -> None:
    """Tie weights, and compute the buffers and fixed tables that checkpoints leave out."""
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    absent = set(report.missing_keys)
    drop_expected_keys(model, report)
    computed = absent - (report.missing_keys & dict(model.named_parameters()).keys())
    materialise(model, computed)
    optional_pooler = "add_pooling_layer" in inspect.signature(type(model.base_model)).parameters
    lacks_pooler = "pooler.dense.weight" in absent and not adapter_has_pooler
    if optional_pooler and model.base_model is model and lacks_pooler:
        model.pooler = None
    torch.default_generator.manual_seed(0)
    model.initialize_weights()
    fill_meta_parameters(model)
    for module in model.modules():
        for name, buffer in own_buffers(module).items():
            if isinstance(buffer, Lazy):
                own_buffers(module)[name] = read(buffer.recipe)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and advice, which is about training and loading."""
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


@contextmanager
def _refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each model's constructor fails in its own way
        raise InputError(f"{problem} ({summary(error)}). Mend it, or copy it again.") from error
