"""A model's `tokenizer`: texts, pairs and chats to ids, and back."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lora_graph.errors import InputError
from lora_graph.manifest.bundle import TOKENIZER_FILE
from lora_graph.manifest.text import Text
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.text.codec import Codec
from lora_graph.runtime.text.controls import Controls
from lora_graph.runtime.text.messages import Messages
from lora_graph.runtime.text.stream import TextStream
from lora_graph.runtime.text.tools import Json

if TYPE_CHECKING:
    from lora_graph.runtime.text.chat import Chat


class Tokenizer(Codec):
    def __init__(
        self,
        text: Text,
        definition: bytes,
        inputs: Collection[str] = ("input_ids",),
        trust_special_tokens: bool = False,
    ) -> None:
        """`inputs` are the names of the model's."""
        super().__init__(text, definition)
        self._inputs, self._trusting = inputs, trust_special_tokens

    @staticmethod
    def of(bundle: Bundle, trust_special_tokens: bool = False) -> "Tokenizer":
        if (text := bundle.manifest.text) is None:
            return Numerals()
        inputs = [spec.name for spec in bundle.manifest.inputs]
        return Tokenizer(text, bundle.read(TOKENIZER_FILE), inputs, trust_special_tokens)

    def __call__(self, text: str, pair: str | None = None) -> dict[str, np.ndarray]:
        """A text, or a pair of texts, as the model's `run` takes it: a batch of one."""
        found = self._encoding(text, pair, add_special=True)
        rows = {
            "input_ids": found.ids,
            "token_type_ids": found.type_ids,
            "attention_mask": found.attention_mask,
        }
        return {
            name: np.array([row], np.int64) for name, row in rows.items() if name in self._inputs
        }

    @cached_property
    def chat(self) -> "Chat":
        from lora_graph.runtime.text.chat import Chat  # Jinja is slow to import.

        return Chat(self, self._trusting)

    def render_chat(
        self,
        messages: Messages,
        tools: list[Json] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The conversation as the model saw them in training, up to the start of its answer."""
        return self.chat.render(messages, tools, chat_template_kwargs, add_generation_prompt).text

    def encode_chat(
        self,
        messages: Messages,
        tools: list[Json] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        rendered = self.chat.render(messages, tools, chat_template_kwargs, add_generation_prompt)
        return self.chat.encode(rendered)[0]

    def spell(self, ids: Sequence[int], skip_special_tokens: bool = True) -> tuple[str, list[int]]:
        """The text, and the character at which each token starts."""
        stream, pieces, offsets = TextStream(self, (), (), skip_special_tokens), [], []
        for token in ids:
            offsets.append(stream.offset(token))
            pieces.append(stream.push(token).text)
        return "".join(pieces) + stream.flush().text, offsets


class Numerals(Tokenizer):
    """The text of a bundle that has no tokenizer is its ids, spelt out: "1 2 3"."""

    def __init__(self) -> None:
        super().__init__(Text(), b"")
        self.specials = Controls({})

    @cached_property
    def backend(self) -> Any:
        raise InputError(
            "The bundle has no tokenizer, so it works only on token ids. Export it from a folder "
            "that has one."
        )

    def encode(
        self, text: str, pair: str | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        try:
            words = text.strip("[] \n").replace(",", " ").split() + (pair or "").split()
            return [int(word) for word in words]
        except ValueError as error:
            raise InputError(
                "The bundle has no tokenizer, so a prompt must be token ids, such as '1 2 3'."
            ) from error

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return " ".join(map(str, ids))

    def token_bytes(self, token: int) -> bytes:
        return self.token_text(token).encode()
