"""Drafts from the prompt, and from the answer so far."""

import sys

from lora_graph.runtime.engine.drafters import LEAST_CHANCE, Draft

# The chance that a guess is right, by the length of the match behind it, before any evidence.
_PRIOR = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.97  # Old evidence fades, as an answer moves between quoting and composing.
_LONG_MATCH = len(_PRIOR) - 1


class Lookup:
    """Guesses that the text goes on as it did the last time it ended this way.

    Every guess is scored, run or not, so a request whose guesses fail learns that for free.
    """

    def __init__(self, prompt: list[int]) -> None:
        self._text = "".join(map(_letter, prompt))  # str.rfind is a fast search for sequences.
        self._hits = [prior * _PRIOR_WEIGHT for prior in _PRIOR]
        self._tries = [_PRIOR_WEIGHT] * len(_PRIOR)
        self._search()

    def draft(self, tokens: list[int], limit: int) -> Draft:
        for token in tokens[len(self._text) :]:
            self._observe(_letter(token))
        draft, chance, period = Draft(), 1.0, len(tokens) - self._source
        for ahead in range(limit if self._matched else 0):
            matched = min(self._matched + ahead, _LONG_MATCH)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < LEAST_CHANCE:
                break
            # A guess that runs into the end of the text goes on with itself.
            draft.tokens.append(tokens[self._source + ahead % period])
            draft.chances.append(chance)
        return draft

    def _observe(self, letter: str) -> None:
        self._text += letter
        hit = self._matched > 0 and self._text[self._source] == letter
        self._hits[self._matched] = self._hits[self._matched] * _MEMORY + hit
        self._tries[self._matched] = self._tries[self._matched] * _MEMORY + 1
        if hit and self._matched == _LONG_MATCH:
            self._source += 1
        else:
            self._search()

    def _search(self) -> None:
        """Find the latest place where the longest ending came before."""
        self._matched = self._source = 0
        end = len(self._text) - 1
        for length in range(1, _LONG_MATCH + 1):
            start = self._text.rfind(self._text[-length:], 0, end)
            if start < 0:
                break
            self._matched, self._source = length, start + length
            end = self._source


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)
