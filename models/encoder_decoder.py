"""A transformers encoder-decoder, as a decoder that also reads one unpadded source."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from lora_graph.errors import InputError
from lora_graph.graph import ops
from lora_graph.manifest.encoder_decoder import FRAME, HOP, SAMPLE_RATE, EncoderDecoder, Speech
from lora_graph.manifest.schema import first_problem
from lora_graph.models.folders import Folder
from lora_graph.models.generation import stated_settings
from lora_graph.models.saved import Saved
from lora_graph.models.source import Source
from lora_graph.private.torch import check

IDS = "decoder_input_ids"
_SPECTROGRAM = {"sampling_rate": SAMPLE_RATE, "n_fft": FRAME, "hop_length": HOP}
_BATCH, _LENGTH, _SOURCE_LENGTH = 2, 7, 11


def describe_encoder_decoder(source: Source, base: Saved | None, adapter: Saved | None) -> None:
    """`base` is None for a live model."""
    model: Any = source.module
    folders = [saved.folder for saved in (base, adapter) if saved]
    settings = stated_settings(None if base else model, folders)
    config, main, random = model.config, model.main_input_name, torch.Generator().manual_seed(0)
    rows = len(model.get_decoder().get_input_embeddings().weight)
    source.examples = {IDS: torch.randint(rows, (_BATCH, _LENGTH), generator=random)}
    source.defaults = {}
    source.context = getattr(config, "max_target_positions", None) or source.context
    hears = main == "input_features" and "no_timestamps_token_id" in settings
    if hears and all(map(_has_usual_spectrogram, folders)):
        shape = _BATCH, config.num_mel_bins, 2 * config.max_source_positions
        source.examples[main] = torch.rand(shape, generator=random) * 2 - 1
    elif main == "input_ids":
        rows = len(model.get_encoder().get_input_embeddings().weight)
        source.examples[main] = torch.randint(rows, (_BATCH, _SOURCE_LENGTH), generator=random)
    else:
        raise InputError(
            f"{source.model.name} is an encoder-decoder that reads {main}, and a bundle can make "
            "only token ids, or Whisper's spectrogram. For a Whisper model, put its "
            "generation_config.json beside it."
        )
    start = settings.get("decoder_start_token_id", getattr(config, "decoder_start_token_id", None))
    first: Any = settings.get("bos_token_id") if start is None else start
    try:
        source.encoder_decoder = EncoderDecoder(
            start=first,
            speech=_speech(settings) if hears else None,
        )
    except (ValidationError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The generation settings of {source.model.name} are not valid "
            f"({first_problem(error)}). Mend its generation_config.json."
        ) from error


def decoder_call(source: Source) -> Callable[..., dict[str, Tensor]]:
    """What is traced."""
    takes = inspect.signature(source.module.forward).parameters

    def call(**tensors: Tensor) -> dict[str, Tensor]:
        ids, read = tensors.values()
        check(read.shape[0] == ids.shape[0])
        # Without a mask, transformers would search the positions for packed sequences.
        tensors["decoder_attention_mask"] = torch.ones_like(ids)
        if "decoder_position_ids" in takes:
            tensors["decoder_position_ids"] = ops.positions(ids)
        return {"logits": source.module(**tensors, **source.constants).logits}

    return call


def _has_usual_spectrogram(folder: Folder) -> bool:
    settings = folder.json("preprocessor_config.json")
    return all(settings.get(name, usual) == usual for name, usual in _SPECTROGRAM.items())


def _speech(settings: dict) -> Speech:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    languages = {k.strip("<|>"): v for k, v in (settings.get("lang_to_id") or {}).items()}
    tasks = settings.get("task_to_id") or {}
    language, task = (settings.get("language") or "").strip("<|>").lower(), settings.get("task")
    if not (language or task):  # Older fine-tunes say the same by the tokens that they force.
        forced = {token for _, token in settings.get("forced_decoder_ids") or ()}
        language = next((code for code, token in languages.items() if token in forced), "")
        task = next((name for name, token in tasks.items() if token in forced), None)
    return Speech(
        no_timestamps=settings["no_timestamps_token_id"],
        previous=settings.get("prev_sot_token_id"),
        languages=languages,
        tasks=tasks,
        language=TO_LANGUAGE_CODE.get(language, language) or None,
        task=task or "transcribe",
        latest_first_time=settings.get("max_initial_timestamp_index"),
    )
