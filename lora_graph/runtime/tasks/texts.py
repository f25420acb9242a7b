"""Texts and pairs of texts as an encoder's ids, cut to its length."""

import threading
from collections.abc import Sequence
from functools import cached_property

import tokenizers
from tokenizers import normalizers

from lora_graph.errors import InputError
from lora_graph.manifest.task import Task

Texts = tuple[str] | tuple[str, str]

_CHARACTERS_A_TOKEN = 64  # only a first guess at how much of a long text is needed


class TextReader:
    def __init__(self, task: Task, definition: bytes) -> None:
        """`definition` is tokenizer.json."""
        self._task, self._definition = task, definition
        self._lock = threading.Lock()  # The length to cut at is a setting of the tokenizer.

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_buffer(self._definition)
        if self._task.lower_case:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return tokenizer

    def read(self, items: Sequence[Texts], limit: int | None) -> list[tokenizers.Encoding]:
        """With their special tokens, in at most `limit` tokens. A pair loses from its longer."""
        with self._lock:
            tokenizer = self._tokenizer
            tokenizer.no_truncation()
            cut = [tuple(self._enough(text, limit) for text in item) for item in items]
            if limit:
                special = tokenizer.num_special_tokens_to_add(any(len(x) > 1 for x in items))
                if limit <= special:
                    raise InputError(f"A length of {limit} leaves no room beside special tokens.")
                tokenizer.enable_truncation(limit, direction=self._task.truncation_side)
            return tokenizer.encode_batch_fast([x if len(x) > 1 else x[0] for x in cut])

    def prompt_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before a text."""
        ids = self.read([(prompt,)], None)[0].ids if prompt else []
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def _enough(self, text: str, limit: int | None) -> str:
        """The end of a long text that is kept, with so much to spare that no kept token changes."""
        size = _CHARACTERS_A_TOKEN * (limit or len(text))
        while limit and size < len(text):
            part = text[:size] if self._task.truncation_side == "right" else text[-size:]
            if len(self._tokenizer.encode_batch_fast([_valid(part)])[0]) > 2 * limit:
                return part
            size *= 4
        return _valid(text)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"A text is not valid Unicode, at character {error.start}.") from error
    return text
