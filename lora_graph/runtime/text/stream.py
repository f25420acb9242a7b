"""Text for tokens that come one at a time."""

from collections.abc import Sequence

from lora_graph.manifest.text import ReplyFormat
from lora_graph.runtime.text.codec import Codec
from lora_graph.runtime.text.controls import Signs
from lora_graph.runtime.text.reply import Reply, ReplyReader

# A character has at most four bytes, so more tokens than this will not complete one.
_LONGEST_CHARACTER = 4
_BROKEN = "\ufffd"


class TextStream:
    """It never gives out what it would have to take back: half a character, or what may be the
    start of a stop string or of a marker.
    """

    def __init__(
        self,
        codec: Codec,
        context: Sequence[int] = (),
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        signs: Signs | None = None,
        reader: ReplyReader | None = None,
    ) -> None:
        """The tokens of `context` come before, and decide whether the text starts with a space."""
        self._codec, self._skip = codec, skip_special_tokens
        hidden = codec.specials.spellings if skip_special_tokens else ()
        self._signs = signs or Signs(codec.specials, hidden)
        self._reader = reader or ReplyReader(ReplyFormat(), self._signs)
        self._stop = {*stop, *self._signs.write(stop)}
        self._longest_stop = max(map(len, self._stop), default=0)
        # Cut inside a character, a run of bytes would decode as broken to its very end.
        tails = (list(context[-count:]) for count in range(2 * _LONGEST_CHARACTER, 0, -1))
        self._context = next((tail for tail in tails if _BROKEN not in self._decode(tail)), [])
        self._pending: list[int] = []
        self._held, self._length, self._met_stop = "", 0, False

    @property
    def stopped(self) -> bool:
        return self._met_stop or self._reader.done

    @property
    def called(self) -> bool:
        return self._reader.calls > 0

    def offset(self, token: int) -> int:
        """The character at which `token` would start, if it came next."""
        text = self._pending_text() if self._pending else ""
        continues = text and b"\x80" <= self._codec.token_bytes(token)[:1] < b"\xc0"
        return self._length + len(text.rstrip(_BROKEN) if continues else text)

    def push(self, token: int) -> Reply:
        if sign := self._signs.of_token.get(token):
            text = self._pending_text() + sign
            self._pending = [token]
        else:
            self._pending.append(token)
            text = self._pending_text()
        if text.endswith(_BROKEN) and len(self._pending) <= 8 * _LONGEST_CHARACTER:
            # A stop string may end in the whole characters before it.
            whole = text.rstrip(_BROKEN)
            if not any(stop in self._held + whole for stop in self._stop):
                return Reply()
        if self._decode(self._pending * 2):  # Skipped tokens are no context.
            self._context = self._pending
        self._pending = []
        self._length += len(self._signs.spell(text))
        return self._reader.push(self._release(self._held + text))

    def flush(self) -> Reply:
        rest = "" if self._met_stop else self._held + self._pending_text()
        return self._reader.push(rest, last=True)

    def _decode(self, ids: list[int]) -> str:
        return self._codec.decode(ids, self._skip)

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _release(self, text: str) -> str:
        if starts := [text.find(stop) for stop in self._stop if stop in text]:
            self._met_stop = True
            return text[: min(starts)]
        end = max(0, len(text) - self._longest_stop)
        while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stop):
            end += 1
        self._held = text[end:]
        return text[:end]
