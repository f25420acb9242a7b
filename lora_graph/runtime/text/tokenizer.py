"""Text to ids and back, with the bundle's tokenizer."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers

from lora_graph.errors import InputError
from lora_graph.manifest.text import Text

if TYPE_CHECKING:
    from lora_graph.runtime.text.chat import ChatTemplate

Messages = Sequence[Mapping[str, Any]]

# A character has at most four bytes, so more tokens than this will not complete one.
_LONGEST_CHARACTER = 4


class Tokenizer:
    def __init__(self, text: Text, definition: bytes) -> None:
        """`definition` is tokenizer.json. Parsing it waits for the first use."""
        self._text, self._definition = text, definition

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self._definition)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text is not valid Unicode, at character {error.start}."
            ) from error
        # Unlike `encode`, this lets other threads run meanwhile.
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids

    def render_chat(self, messages: Messages) -> str:
        """The conversation as the model saw them in training, up to the start of its answer."""
        return self._template.render(messages)

    def encode_chat(self, messages: Messages) -> list[int]:
        return self.encode(self.render_chat(messages), add_special_tokens=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def token_text(self, token: int) -> str:
        """One token's text, with the leading space that decoders drop at the start of a text."""
        alone = self.decode([token], skip_special_tokens=False)
        return self.decode([token, token], skip_special_tokens=False)[len(alone) :]

    @cached_property
    def _template(self) -> "ChatTemplate":
        from lora_graph.runtime.text.chat import ChatTemplate

        return ChatTemplate(self._text)


class Numerals(Tokenizer):
    """The text of a bundle that has no tokenizer is its ids, spelt out: "1 2 3"."""

    def __init__(self) -> None:
        self._text = Text()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]
        except ValueError as error:
            raise InputError(
                "The bundle has no tokenizer, so a prompt must be token ids, such as '1 2 3'."
            ) from error

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return " ".join(map(str, ids))


class TextStream:
    """Text for tokens that come one at a time. It never gives out what it would have to take back:
    half a character, or what may be the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], stop: Sequence[str]) -> None:
        """The tokens of `context` come before, and decide whether the text starts with a space."""
        self._decode, self._stop = tokenizer.decode, stop
        self._context = list(context[-2 * _LONGEST_CHARACTER :])
        self._pending: list[int] = []
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd") and len(self._pending) <= 8 * _LONGEST_CHARACTER:
            # A stop string may end in the whole characters before it.
            whole = text.rstrip("\ufffd")
            if not any(stop in self._held + whole for stop in self._stop):
                return ""
        if text or self._decode(self._pending * 2):  # Special tokens are no context.
            self._context = self._pending
        self._pending = []
        return self._release(self._held + text)

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._pending_text()

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _release(self, text: str) -> str:
        if starts := [text.find(stop) for stop in self._stop if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        end = 0 if self._stop else len(text)
        while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stop):
            end += 1
        self._held = text[end:]
        return text[:end]
