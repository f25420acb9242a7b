"""Text to ids and back, with the bundle's tokenizer.json."""

import re
from collections.abc import Sequence
from functools import cached_property

import tokenizers

from lora_graph.errors import InputError
from lora_graph.manifest.text import Text
from lora_graph.runtime.text.controls import Controls

Span = tuple[int, int]

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_BYTES = dict(enumerate(_UNPRINTABLE, 256))


class Codec:
    def __init__(self, text: Text, definition: bytes) -> None:
        """`definition` is tokenizer.json. Parsing it waits for the first use."""
        self.text, self.definition = text, definition

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(self.definition)
        backend.encode_special_tokens = self.text.split_special_tokens
        return backend

    @cached_property
    def added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def specials(self) -> Controls:
        return Controls({x.content: token for token, x in self.added.items() if x.special})

    def encode(
        self, text: str, pair: str | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        return self._encoding(text, pair, add_special_tokens).ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens)

    def vocabulary(self) -> dict[str, int]:
        return self.backend.get_vocab()

    def token_text(self, token: int) -> str:
        """One token's text, with the leading space that decoders drop at the start of a text."""
        alone = self.decode([token], skip_special_tokens=False)
        return self.decode([token, token], skip_special_tokens=False)[len(alone) :]

    def token_bytes(self, token: int) -> bytes:
        """`token_text` in UTF-8, which is exact also for part of a character."""
        name = self.backend.id_to_token(token) or ""
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._decoders and token not in self.added:
            return name.translate(_TO_BYTES).encode("latin-1", "replace")
        return self.token_text(token).encode()

    def locate(self, text: str, inside: bool = False) -> tuple[list[int], list[Span]]:
        """The ids, with none added, and the characters that each comes from.

        `inside` is for the middle of a text, where SentencePiece must put no space in front.
        """
        lead = self._line_break if inside else []
        shift, count = len(lead) > 0, len(lead)
        [found] = self.backend.encode_batch([_valid("\n" * shift + text)], add_special_tokens=False)
        if found.ids[:count] != lead:
            return self.locate(text)
        return found.ids[count:], [(a - shift, b - shift) for a, b in found.offsets[count:]]

    def spell_out(self, text: str, token: int) -> list[int]:
        """Ordinary tokens for `text`, which would otherwise be read as the added `token`."""
        ids, lead = self._ordinary("\n" + text), self._line_break
        ids = ids[len(lead) :] if ids[: len(lead)] == lead else self._ordinary(text)
        # Some vocabularies hold it as an ordinary piece too.
        return [x for letter in text for x in self._ordinary(letter)] if token in ids else ids

    def _ordinary(self, text: str) -> list[int]:
        normalizer, splitter = self.backend.normalizer, self.backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in self.backend.model.tokenize(word)]

    def _encoding(self, text: str, pair: str | None, add_special: bool) -> tokenizers.Encoding:
        texts = _valid(text) if pair is None else (_valid(text), _valid(pair))
        # Unlike `encode`, this lets other threads run meanwhile.
        return self.backend.encode_batch_fast([texts], add_special_tokens=add_special)[0]

    @cached_property
    def _line_break(self) -> list[int]:
        return self.encode("\n", add_special_tokens=False)

    @cached_property
    def _decoders(self) -> str:
        return repr(self.backend.decoder)


def _valid(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text to encode is a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode, at character {error.start}.") from error
    return text
