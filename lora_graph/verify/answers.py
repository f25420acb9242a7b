"""Greedy answers to the user's prompts from the base, the adapted model and the bundle."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch

from lora_graph.errors import InputError
from lora_graph.manifest.graphs import Decoder
from lora_graph.models.opening import reopen
from lora_graph.progress import progress
from lora_graph.prompt_file import Prompt
from lora_graph.runtime import load
from lora_graph.verify.judging.limits import EXACT
from lora_graph.verify.reference.eager import Eager
from lora_graph.verify.text import first_mismatch

BATCH_TOKENS = 4096  # of prompts that share each pass over the reference's weights


@dataclass
class Choice:
    id: int
    text: str
    probability: float  # in the adapted model


@dataclass
class Difference:
    index: int  # among the new tokens
    adapted: Choice
    bundle: Choice
    is_fault: bool  # an fp32 bundle's choice that no near tie explains


@dataclass
class Answers:
    prompt: Prompt
    base: str | None  # None if there is no adapter
    adapted: str
    bundle: str
    difference: Difference | None


def answer(
    folder: str | PathLike[str], prompts: list[Prompt], max_new_tokens: int, adapter: str | None
) -> list[Answers]:
    """`adapter` names a kept adapter."""
    with load(folder) as model:
        manifest, tokenizer, decoder = model.manifest, model.tokenizer, model.runner.decoder
        rows = [_encode(model, prompt, number) for number, prompt in enumerate(prompts, 1)]
        kept = manifest.kept_adapters.get(adapter or "")
        eager = Eager(reopen(manifest.model, kept.source if kept else manifest.adapter), manifest)
        ours = model.generate(rows, max_new_tokens, adapter=adapter, use_generation_config=False)
        context = model.engine.context
    budgets = [
        min(max_new_tokens, context - (1 if manifest.encoder_decoder else len(x))) for x in rows
    ]
    adapted = _generate(eager, decoder, rows, budgets, "The adapted model")
    bases: list[Any] = [None] * len(rows)
    if without_adapter := eager.reference.without_adapter:
        with without_adapter():
            bases = _generate(eager, decoder, rows, budgets, "The base")

    def text(row: list[int], new: list[int]) -> str:
        before, whole = (tokenizer.decode(ids, False) for ids in (row, row + new))
        return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new, False)

    def difference(row: list[int], theirs: list[int], mine: list[int]) -> Difference | None:
        index = first_mismatch(theirs, mine)
        if index == min(len(theirs), len(mine)):
            return None
        logits = _next_logits(eager, decoder, row, theirs[:index])
        chances = torch.from_numpy(logits).softmax(0).tolist()
        tokens = theirs[index], mine[index]
        choices = [Choice(t, text(row + theirs[:index], [t]), chances[t]) for t in tokens]
        tie = EXACT.ceiling * np.abs(logits[np.isfinite(logits)]).max()
        is_fault = manifest.precision == "fp32" and logits[tokens[0]] - logits[tokens[1]] > tie
        return Difference(index, choices[0], choices[1], bool(is_fault))

    return [
        Answers(
            prompt,
            None if base is None else text(row, base),
            text(row, theirs),
            text(row, mine),
            difference(row, theirs, mine),
        )
        for prompt, row, base, theirs, mine in zip(prompts, rows, bases, adapted, ours, strict=True)
    ]


def _encode(model: Any, prompt: Prompt, number: int) -> list[int]:
    try:
        return model.encode(prompt)
    except InputError as error:
        raise InputError(f"Prompt {number}: {error}") from error


def _next_logits(eager: Eager, decoder: Decoder, row: list[int], new: list[int]) -> np.ndarray:
    inputs = {decoder.ids: np.array([row + new])}
    if settings := eager.manifest.encoder_decoder:
        inputs = {decoder.ids: np.array([[settings.start, *new]]), "input_ids": np.array([row])}
    outputs, _ = eager.call(inputs, inputs[decoder.ids].shape[1] - 1)
    return outputs[decoder.logits][0, -1, : decoder.token_count]


def _generate(
    eager: Eager, decoder: Decoder, rows: list[list[int]], budgets: list[int], label: str
) -> list[list[int]]:
    """Each row's new ids, up to its first stop token."""
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        # Padding disturbs a model that mixes positions other than by attention.
        if batches and decoder.ragged and decoder.cached and eager.source.causal_lm:
            longest = batches[-1][0]
            fits = (len(batches[-1]) + 1) * (len(rows[longest]) + budgets[longest]) <= BATCH_TOKENS
            if fits and budgets[longest] == budgets[index]:
                batches[-1].append(index)
                continue
        batches.append([index])
    new: dict[int, list[int]] = {}
    generates = eager.source.causal_lm or eager.source.encoder_decoder
    run = _with_transformers if generates else _token_by_token
    for batch in progress(label, batches, unit="batch"):
        answers = run(eager, decoder, [rows[index] for index in batch], budgets[batch[0]])
        for index, ids in zip(batch, answers, strict=True):
            stops = (at + 1 for at, token in enumerate(ids) if token in decoder.stop_tokens)
            new[index] = ids[: next(stops, None)]
    return [new[index] for index in range(len(rows))]


def _with_transformers(
    eager: Eager, decoder: Decoder, rows: list[list[int]], budget: int
) -> list[list[int]]:
    from transformers import GenerationConfig

    module: Any = eager.reference.module
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    # The model's own settings may sample, or penalise repeats.
    module.generation_config = GenerationConfig(
        max_new_tokens=budget, eos_token_id=decoder.stop_tokens or None, pad_token_id=0
    )
    if settings := eager.manifest.encoder_decoder:
        module.generation_config.decoder_start_token_id, width = settings.start, 1

    def only_tokens(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores[:, : decoder.token_count]

    with torch.no_grad():
        whole = module.generate(ids, attention_mask=mask, logits_processor=[only_tokens])
    return whole[:, width:].tolist()


def _token_by_token(
    eager: Eager, decoder: Decoder, rows: list[list[int]], budget: int
) -> list[list[int]]:
    (row,) = rows
    new: list[int] = []
    while len(new) < budget and not set(new[-1:]) & set(decoder.stop_tokens):
        new.append(int(_next_logits(eager, decoder, row, new).argmax()))
    return [new]
