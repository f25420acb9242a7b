"""Control tokens, such as those that end a turn: telling the token from text that spells it."""

import os
import re
from collections.abc import Callable, Container, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

# No decoded text holds a lone surrogate, so these are free to stand for tokens.
_SIGNS = range(0xD800, 0xE000)
SIGN = "[\ud800-\udfff]"
_PUNCTUATION = re.compile(r"[^\w\s]")


class Controls:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has each token's id under its spelling."""
        self.ids = ids
        self.spellings = {token: spelling for spelling, token in ids.items()}
        self._longest = max(map(len, ids), default=0)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Finds the longest spelling, as its one group."""
        return re.compile(f"({_any_of(sorted(self.ids))})" if self.ids else "((?!))")

    def flag(self, value: Any, flag: str) -> Any:
        """`value` with `flag` inside each spelling in its strings, and inside each part of one that
        a neighbouring string could complete.
        """
        return map_strings(value, lambda text: self._flag(text, flag))

    def _flag(self, text: str, flag: str) -> str:
        places, at = self._edges(text), 0
        while found := self.pattern.search(text, at):  # Spellings may overlap.
            at = found.start() + 1
            places.add(min(at, found.end() - 1))
        cuts = sorted(places)
        return flag.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))

    def _edges(self, text: str) -> set[int]:
        """Templates trim strings, join them and put them between brackets."""
        core, places = text.strip(), set[int]()
        if not _PUNCTUATION.search(core):
            return places
        (starts, ends, whole), sizes = self._parts, range(1, min(len(core) + 1, self._longest))
        if any(core[-size:] in starts for size in sizes):
            places.add(len(text.rstrip()) - 1)
        if any(core[:size] in ends for size in sizes) or core in whole:
            places.add(len(text) - len(text.lstrip()))
        return places

    @cached_property
    def _parts(self) -> tuple[set[str], set[str], str]:
        cuts = [(name[:at], name[at:]) for name in self.ids for at in range(1, len(name))]
        starts = {start for start, _ in cuts if _PUNCTUATION.search(start)}
        return starts, {end for _, end in cuts if _PUNCTUATION.search(end)}, "\0".join(self.ids)


class Signs:
    """Gives control tokens one character each, which no other tokens can spell."""

    def __init__(self, controls: Controls, hidden: Container[int] = ()) -> None:
        """The tokens in `hidden` are left out when signs are spelt again."""
        self._controls, self._hidden = controls, hidden
        self._spellings: dict[int, str] = {}
        self.of_token: dict[int, str] = {}

    def write(self, value: Any) -> Any:
        """A string, or plain data, with signs for spellings."""
        return map_strings(value, lambda text: self._controls.pattern.sub(self._sign, text))

    def spell(self, value: Any) -> Any:
        return map_strings(value, lambda text: text.translate(self._spellings))

    def _sign(self, found: re.Match[str]) -> str:
        token = self._controls.ids[found[0]]
        if token not in self.of_token and len(self.of_token) < len(_SIGNS):
            sign = _SIGNS[len(self.of_token)]
            self.of_token[token] = chr(sign)
            self._spellings[sign] = "" if token in self._hidden else found[0]
        return self.of_token.get(token, found[0])


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data with each of its strings changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(x, change) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - These are no paths.


def _any_of(words: list[str]) -> str:
    """A pattern in the form of a trie: `re` would try thousands of alternatives one by one."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
