"""Penalties, biases and bans: a request's own, and those of the model's generation settings."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from lora_graph.manifest.text import GenerationSettings
from lora_graph.runtime.engine.options import Options

# Finite, so that a grammar can still go on where all that it allows is banned.
_BANNED = -1e30

_NEUTRAL = {"do_sample", "temperature", "top_k", "top_p", "min_p", "max_new_tokens", "stop_strings"}


class Shaping:
    """A processor. Its steps come in the order that transformers' `generate` gives them."""

    def __init__(
        self,
        settings: GenerationSettings,
        options: Options,
        prompt: Sequence[int],
        max_length: int,
        stop_tokens: Collection[int],
        *,
        banned: Sequence[int] = (),
        source: Sequence[int] | None = None,
    ) -> None:
        """`source` is what an encoder read; for a decoder alone, that is the prompt."""
        given = options.model_dump(include={"repetition_penalty", "min_new_tokens"})
        update = {name: value for name, value in given.items() if value is not None}
        update["suppress_tokens"] = [*settings.suppress_tokens, *banned]
        update["sequence_bias"] = settings.sequence_bias + [
            ([token], bias) for token, bias in options.logit_bias.items()
        ]
        self._settings = settings = settings.model_copy(update=update)
        self._options, self._max_length, self._stops = options, max_length, list(stop_tokens)
        self.active = bool(
            settings.model_dump(exclude=_NEUTRAL, exclude_defaults=True)
            or options.presence_penalty
            or options.frequency_penalty
        )
        self._prompt = np.array(prompt if self.active else (), np.int64)
        self._source = self._prompt if source is None else np.array(source, np.int64)
        words = [x for x in settings.bad_words_ids if len(x) > 1 or not set(x) <= set(stop_tokens)]
        # By the tokens that must come before.
        self._biases: dict[tuple[int, ...], dict[int, float]] = {}
        for (*before, last), bias in [*settings.sequence_bias, *((x, _BANNED) for x in words)]:
            biases = self._biases.setdefault(tuple(before), {})
            biases[last] = biases.get(last, 0.0) + bias
        self._lengths = sorted({len(before) for before in self._biases})

    def __call__(self, tokens: list[int], scores: np.ndarray, ids: range) -> None:
        settings, columns, start = self._settings, _Columns(scores, ids), len(self._prompt)
        answer = np.array(tokens[start:], np.int64)
        whole, length = np.concatenate([self._prompt, answer]), len(tokens)
        for count in self._lengths:
            if count <= length and (biases := self._biases.get(tuple(tokens[length - count :]))):
                columns.add(list(biases), list(biases.values()))
        columns.penalise(self._source, 1 / settings.encoder_repetition_penalty)
        columns.penalise(whole, settings.repetition_penalty)
        if self._options.presence_penalty or self._options.frequency_penalty:
            seen, counts = np.unique(answer, return_counts=True)
            penalties = self._options.presence_penalty + self._options.frequency_penalty * counts
            columns.add(seen, -penalties)
        columns.ban(_repeats(whole, whole, settings.no_repeat_ngram_size))
        columns.ban(_repeats(self._source, whole, settings.encoder_no_repeat_ngram_size))
        least = settings.min_new_tokens
        if length < (settings.min_length if least is None else start + least):
            columns.ban(self._stops)
        forces_first = settings.forced_bos_token_id is not None and start == 1
        if forces_first and length == 1:
            columns.force([settings.forced_bos_token_id or 0])
        if settings.forced_eos_token_id and length == self._max_length - 1:
            columns.force(settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if decay := settings.exponential_decay_length_penalty:
            columns.encourage(self._stops, decay[1], len(answer) - decay[0])
        columns.ban(settings.suppress_tokens)
        if len(answer) == forces_first:
            columns.ban(settings.begin_suppress_tokens)


class _Columns:
    """The scores of those tokens that this process holds, by token."""

    def __init__(self, scores: np.ndarray, ids: range) -> None:
        self._scores, self._first = scores, ids.start

    def add(self, tokens: ArrayLike, amounts: ArrayLike) -> None:
        places, held = self._places(tokens)
        self._scores[places] += np.asarray(amounts, np.float32)[held]

    def ban(self, tokens: ArrayLike) -> None:
        self._scores[self._places(tokens)[0]] = _BANNED

    def force(self, tokens: ArrayLike) -> None:
        self._scores[:] = _BANNED
        self._scores[self._places(tokens)[0]] = 0

    def penalise(self, tokens: ArrayLike, penalty: float) -> None:
        if penalty != 1:
            own = self._scores[places := self._places(tokens)[0]]
            self._scores[places] = np.where(own < 0, own * penalty, own / penalty)

    def encourage(self, tokens: ArrayLike, factor: float, steps: int) -> None:
        own = self._scores[places := self._places(tokens)[0]]
        with np.errstate(over="ignore"):
            growth = min(np.float64(factor) ** max(steps, 0) - 1, 1e20)
        self._scores[places] = own + np.abs(own) * (own > _BANNED / 2) * growth

    def _places(self, tokens: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        places = np.asarray(tokens, np.int64) - self._first
        held = (places >= 0) & (places < len(self._scores))
        return places[held], held


def _repeats(earlier: np.ndarray, tokens: np.ndarray, size: int) -> np.ndarray:
    """The tokens that would end `tokens` with a run of `size` that `earlier` holds."""
    if not 0 < size <= min(len(earlier), len(tokens) + 1):
        return earlier[:0]
    runs = sliding_window_view(earlier, size)
    return runs[(runs[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1), -1]
