"""Where in its prompt a value comes from, going by where those of the same field came from."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from heapq import nlargest
from itertools import groupby

_LOOKAHEAD = 96  # characters of the prompt in which to find the rest of a value
_SEARCHED = 1024  # characters at the prompt's end, whose words are ranked
_MOST_FIELDS, _MOST_VALUES = 48, 64  # that are learnt, which bounds the time and memory
_WORD = re.compile(r"\w[\w-]*")


class Origins:
    """For each field, how often a word with some feature began its value."""

    def __init__(self, fields: Mapping[Hashable, Sequence[tuple["Prompt", str]]]) -> None:
        """Each field's values, with their prompts."""
        self._begun: Counter[Hashable] = Counter()
        self._seen: Counter[Hashable] = Counter()
        self.leads: dict[Hashable, str] = {}  # the white space that its first token has
        for field in nlargest(_MOST_FIELDS, fields, key=lambda field: len(fields[field])):
            for prompt, value in fields[field][:: len(fields[field]) // _MOST_VALUES + 1]:
                text = value.lstrip()
                self.leads[field] = value.removesuffix(text)
                for at, features in prompt.words:
                    keys = [(field, feature) for feature in features]
                    self._seen.update(keys)
                    self._begun.update(keys * prompt.text.startswith(text, at))

    def chance(self, field: Hashable, features: list[Hashable]) -> float:
        """Each feature outweighs the vaguer ones before it, the more so the more it was seen."""
        chance = 0.0
        for feature in features:
            key = field, feature
            chance = (self._begun[key] + chance) / (self._seen[key] + 1)
        return chance


class Prompt:
    def __init__(self, text: str, origins: Origins) -> None:
        self.text, self._origins = text, origins
        self._ranked: dict[Hashable, list[tuple[float, int]]] = {}

    @cached_property
    def words(self) -> list[tuple[int, list[Hashable]]]:
        """Each one's place, and its features from the vaguest to the most exact."""
        found = list(_WORD.finditer(self.text, max(0, len(self.text) - _SEARCHED)))
        words = ["", *(word[0] for word in found), ""]
        shapes = ["".join(kind for kind, _ in groupby(map(kind_of_letter, x))) for x in words]
        return [
            (
                word.start(),
                [shapes[at], tuple(shapes[at - 1 : at + 2]), (words[at - 1], shapes[at])],
            )
            for at, word in enumerate(found, 1)
        ]

    def opening(self, field: Hashable) -> tuple[str, float]:
        """The text from the likeliest start of a value on, and its chance."""
        if not (ranked := self._starts(field)):
            return "", 0.0
        (chance, at), total = ranked[0], sum(chance for chance, _ in ranked)
        return self._origins.leads[field] + self.text[at : at + _LOOKAHEAD], chance / max(total, 1)

    def following(self, field: Hashable, value: str) -> str | None:
        """What follows the value so far, where it most likely began."""
        if not (text := value.lstrip()):
            return None
        known = (at for _, at in self._starts(field) if self.text.startswith(text, at))
        if (at := next(known, -1)) < 0 and (at := self._last(text)) < 0:
            return None
        return self.text[at + len(text) : at + len(text) + _LOOKAHEAD]

    def _starts(self, field: Hashable) -> list[tuple[float, int]]:
        if field not in self._origins.leads:
            return []
        if field not in self._ranked:
            chances = ((self._origins.chance(field, x), at) for at, x in self.words)
            self._ranked[field] = sorted((pair for pair in chances if pair[0]), reverse=True)
        return self._ranked[field]

    def _last(self, text: str) -> int:
        """Where the prompt last has it, at a word's start if it can."""
        start = at = self.text.rfind(text)
        for _ in range(8):
            if at <= 0 or not self.text[at - 1].isalnum():
                break
            at = self.text.rfind(text, 0, at)
        return at if at >= 0 else start


def kind_of_letter(letter: str) -> str:
    if letter.isalpha():
        return "A" if letter.isupper() else "a"
    return "0" if letter.isdigit() else letter
