"""The states of earlier requests, so that a prompt that starts alike pays only for the rest."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from lora_graph.manifest.schema import Schema
from lora_graph.runtime.cache.kinds import Footprint
from lora_graph.runtime.execute.buffers import Arrays

_MOST_PREFIXES = 32


class Reuse(Schema):
    """What of its prompt a request shares with others."""

    scope: str = ""  # Nothing is shared between scopes.
    # If not, reuse ends only at an earlier request's marks, or where its prompt or its answer
    # ended. So a guess at part of somebody's text shows nothing, by count or by time.
    anywhere: bool = True
    marks: list[int] = []  # the lengths at which its system and tool definitions, or messages, end


@dataclass(eq=False)
class _Prefix:
    group: Hashable
    tokens: np.ndarray
    marks: set[int]
    states: Arrays

    def shared(self, group: Hashable, tokens: np.ndarray) -> int:
        length = min(len(self.tokens), len(tokens)) if group == self.group else 0
        return int(np.logical_and.accumulate(self.tokens[:length] == tokens[:length]).sum())

    def reusable(self, group: Hashable, tokens: np.ndarray, anywhere: bool) -> int:
        shared = self.shared(group, tokens)
        return shared if anywhere else max((m for m in self.marks if m <= shared), default=0)


class Prefixes:
    """A `group` holds all that states depend on besides their tokens, and the scope."""

    def __init__(self, footprint: Footprint, rewinds: bool, size: int) -> None:
        self._row_size, self._token_size = footprint.row, footprint.token + 8  # with its id
        self._rewinds, self._size = rewinds, size
        self._kept: list[_Prefix] = []  # the most recently used goes last

    def find(self, group: Hashable, prompt: list[int], anywhere: bool) -> tuple[int, Arrays]:
        """The longest known start of the prompt, and states that hold at least that."""
        tokens, best, length = np.array(prompt), None, 0
        for prefix in self._kept:
            # The last token must run, for its logits.
            found = min(prefix.reusable(group, tokens, anywhere), len(prompt) - 1)
            if found > length and (self._rewinds or found == len(prefix.tokens)):
                best, length = prefix, found
        if best and 2 * length > len(best.tokens):
            self._kept.remove(best)
            self._kept.append(best)
        return length, best.states if best else {}

    def room(self, length: int) -> int:
        """How many of a sequence's first `length` tokens can be kept."""
        most = max(0, self._size - self._row_size) // self._token_size
        return min(length, most) if self._rewinds or length <= most else 0

    def keep(
        self, group: Hashable, kept: list[int], marks: set[int], anywhere: bool, states: Arrays
    ) -> None:
        """Copy the `states` of the tokens `kept`, for which there must be `room`."""
        tokens, marks = np.array(kept), {mark for mark in marks if mark <= len(kept)}
        for old in list(self._kept):
            if self._rewinds and old.reusable(group, tokens, anywhere) == len(kept):
                old.marks |= marks
                return
            # A chat's turn replaces the turn before, if it can be rewound to that.
            if old.shared(group, tokens) == len(old.tokens) >= len(kept) * (not self._rewinds):
                marks |= old.marks
                self._kept.remove(old)
        while len(self._kept) >= _MOST_PREFIXES or self._used(len(kept)) > self._size:
            del self._kept[0]
        self._kept.append(_Prefix(group, tokens, marks, {n: x.copy() for n, x in states.items()}))

    def _used(self, *more: int) -> int:
        lengths = [*more, *(len(prefix.tokens) for prefix in self._kept)]
        return len(lengths) * self._row_size + sum(lengths) * self._token_size
