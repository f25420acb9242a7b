"""Prompt lookup: guess that the text goes on as it did the last time it ended this way.

A guess costs only a wider step, since the model's own choice is always the one kept. Every guess
is scored, whether or not it was run, so a request whose guesses fail learns that for free.
"""

import sys
from collections.abc import Sequence

from lora_graph.manifest.bundle import Precision

LONGEST_DRAFT = 15

# The chance that a guess is right, by the length of the match behind it, before any evidence.
_PRIOR = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
_PRIOR_WEIGHT = 3.0
_MEMORY = 0.97  # Old evidence fades, as an answer moves between quoting and composing.
_LONG_MATCH = len(_PRIOR) - 1

# What one more token adds to a step, as a share of reading the weights. These are constants, not
# timings, so that every rank and every run makes the same steps.
TOKEN_COST: dict[Precision, float] = {"fp32": 0.1, "fp16": 0.1, "int8": 0.14, "int4": 0.3}


class Lookup:
    """Follows one sequence, whose list of tokens grows in place."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = "".join(map(_letter, tokens))  # str.rfind is a fast search for sequences.
        self._hits = [prior * _PRIOR_WEIGHT for prior in _PRIOR]
        self._tries = [_PRIOR_WEIGHT] * len(_PRIOR)
        self._search()

    def observe(self, token: int) -> None:
        """Call after appending `token`."""
        self._text += _letter(token)
        hit = self._matched > 0 and self._tokens[self._source] == token
        self._hits[self._matched] = self._hits[self._matched] * _MEMORY + hit
        self._tries[self._matched] = self._tries[self._matched] * _MEMORY + 1
        if hit and self._matched == _LONG_MATCH:
            self._source += 1
        else:
            self._search()

    def chances(self, limit: int) -> list[float]:
        """For each token of the draft, the chance that it and all before it are right."""
        chances, chance = [], 1.0
        for ahead in range(min(limit, LONGEST_DRAFT) if self._matched else 0):
            matched = min(self._matched + ahead, _LONG_MATCH)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < 0.05:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        # A guess that runs into the end of the text goes on with itself.
        period = len(self._tokens) - self._source
        return [self._tokens[self._source + ahead % period] for ahead in range(count)]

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


def draft_length(chances: Sequence[Sequence[float]], token_cost: float, free: int = 0) -> int:
    """The length that gives a batch the most tokens for its time.

    Every row pays for the whole length, but for `free` tokens that it would run anyway.
    """
    rows = len(chances)
    tokens, best, best_rate = float(rows), 0, rows / (1 + token_cost * rows * (1 + free))
    for length in range(1, max(map(len, chances)) + 1):
        tokens += sum(row[length - 1] for row in chances if len(row) >= length)
        # With a margin, for the logits of the guesses and for leaving the one-token kernels.
        rate = tokens / (1.1 + token_cost * rows * (1 + max(length, free)))
        if rate > best_rate:
            best, best_rate = length, rate
    return best


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)
