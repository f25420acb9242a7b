"""What a transformers model's config and folders say of its inputs, text and origin."""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from lora_graph.errors import InputError
from lora_graph.models import tasks, text_tasks
from lora_graph.models.encoder_decoder import describe_encoder_decoder
from lora_graph.models.folders import Folder, cached_folder
from lora_graph.models.generation import generation_settings
from lora_graph.models.pretrained import quietly
from lora_graph.models.saved import MODEL_CONFIG, Saved
from lora_graph.models.sentence import Pipeline
from lora_graph.models.source import Source
from lora_graph.models.text import has_vocabulary, load_tokenizer, run_folder, stop_tokens
from lora_graph.private.transformers import commit_of

_GENERATOR_INPUTS = {"input_ids", "attention_mask"}


def describe(
    source: Source,
    reference: Any,
    saved: Saved | None,
    adapter: Saved | None,
    pipeline: Pipeline | None,
) -> None:
    model: Any = source.module
    tasks.check_stacks(type(model), model.config, source.model.name)
    source.context = tasks.context(model)
    given = source.examples.keys()
    two_stacks = tasks.has_two_stacks(type(model), model.config)
    source.causal_lm = tasks.is_causal_lm(model) and given <= _GENERATOR_INPUTS and not two_stacks
    if two_stacks:
        describe_encoder_decoder(source, saved, adapter)
    elif source.causal_lm or not given:
        source.examples, source.defaults = tasks.example_inputs(model)
    else:
        source.defaults = {name: fill for name, fill in tasks.FILLS.items() if name in given}
    if hasattr(model.config.get_text_config(), "use_cache"):
        source.constants |= {"use_cache": False}
    source.constants.pop("return_dict", None)
    if source.causal_lm and tasks.is_multimodal(model):
        source.notes.append(tasks.text_only_note(source.model.name))
    for config in (model.config, reference.config):
        config.return_dict = True
    if model.main_input_name == "input_ids" or two_stacks:
        base = saved.folder if saved else _origin(source)
        _add_text(source, base, adapter, live=saved is None)
        if text_tasks.is_classifier(model):
            # An adapter does not record the padding token that its trainer took from the tokenizer.
            pad = getattr(source.tokenizer, "pad_token_id", None) if adapter else None
            for one in (model, reference):
                text_tasks.find_rows_ends(one, text_tasks.NO_TOKEN if pad is None else pad)
        folders = [folder for folder in (base, adapter and adapter.folder) if folder]
        text_tasks.add_task(source, pipeline, folders)
    if saved and adapter:
        _note_other_base(source, saved, adapter)


def _add_text(source: Source, base: Folder | None, adapter: Saved | None, live: bool) -> None:
    model: Any = source.module
    run = run_folder(adapter.folder) if adapter else None
    folders = [folder for folder in (base, run, adapter and adapter.folder) if folder]
    if run and source.tokenizer is None:
        source.notes.append(f"The adapter has no tokenizer, so that of {run} above it is used.")
    if model.can_generate():
        # A live model holds its own settings, which its user may have changed.
        later = folders[1:] if live and base else folders
        source.generation, notes = generation_settings(model if live else None, later)
        source.notes += notes
    if source.tokenizer is None:
        with quietly():
            source.tokenizer = load_tokenizer(model.config, folders)
        if source.tokenizer and base and adapter and not any(map(has_vocabulary, folders[1:])):
            _drop_outgrown_tokenizer(source, base, adapter.folder)
    if source.causal_lm or source.encoder_decoder:
        source.stop_tokens = stop_tokens(
            model, tasks.vocabulary_rows(model), source.tokenizer, folders
        )
    if source.causal_lm and source.tokenizer is not None and adapter:
        _check_added_tokens(source, run or adapter.folder)
    if source.tokenizer is not None and not hasattr(source.tokenizer, "backend_tokenizer"):
        source.notes.append(
            f"{type(source.tokenizer).__name__} has no tokenizer.json form, so the bundle works "
            "on ids."
        )
        source.tokenizer = None


def _drop_outgrown_tokenizer(source: Source, base: Folder, adapter: Folder) -> None:
    """The base's tokenizer would spell out the added tokens, and never stop on one."""
    if _resized(source, base) and len(source.tokenizer) < tasks.vocabulary_rows(source.module):
        source.tokenizer = None
        source.notes.append(
            f"The adapter added rows to the vocabulary, and {adapter} holds no tokenizer, so the "
            "bundle works on ids. For text, save the tokenizer that you trained with there."
        )


def _check_added_tokens(source: Source, adapter: Folder) -> None:
    rows = tasks.vocabulary_rows(source.module)
    stop = getattr(source.tokenizer, "eos_token_id", None) or 0
    if has_vocabulary(adapter) and stop >= rows:
        raise InputError(
            f"The tokenizer's stop token is {stop}, and the model has only {rows} rows, so the "
            "table that it was trained with is missing. Save the adapter with "
            "save_embedding_layers=True, or name the resized model with --model."
        )


def _resized(source: Source, base: Folder) -> bool:
    settings, config = base.json(MODEL_CONFIG), cast(Any, source.module.config)
    size = (settings.get("text_config") or settings).get("vocab_size")
    return size is not None and size != config.get_text_config().vocab_size


def _origin(source: Source) -> Folder | None:
    """The folder that a live model was loaded from, if its tokenizer can still be the model's."""
    config: Any = source.module.config
    with suppress(InputError):
        if folder := cached_folder(config.name_or_path, commit_of(config)):
            if not _resized(source, folder):
                return folder
            if source.tokenizer is None:
                source.notes.append(
                    f"The vocabulary was resized since it was loaded from {folder}, so the bundle "
                    "has no tokenizer. Pass yours as tokenizer=."
                )
    return None


def _note_other_base(source: Source, saved: Saved, adapter: Saved) -> None:
    name, _, revision = (adapter.base or "").partition("@")
    folder = saved.folder
    # The hub still answers to old names without an owner, such as gpt2.
    same = Path(name).resolve() == folder.path or name in (folder.name, folder.name.split("/")[-1])
    if name and not (same and revision in ("", folder.revision, folder.commit)):
        source.notes.append(
            f"The adapter names {adapter.base} as its base, but the bundle is made from {folder}."
        )
