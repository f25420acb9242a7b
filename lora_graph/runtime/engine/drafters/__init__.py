"""Guesses at a sequence's next tokens.

A guess costs only a wider step, since the model's own choice is always the one kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

LONGEST_DRAFT = 15
LEAST_CHANCE = 0.05  # No step gains by a guess that is less likely.
_GOOD_DRAFT = 3.0  # right guesses to expect, past which later drafters are not asked


@dataclass
class Draft:
    tokens: list[int] = field(default_factory=list)
    # For each token, the chance that it and all before it are right.
    chances: list[float] = field(default_factory=list)


class Drafter(Protocol):
    def draft(self, tokens: list[int], limit: int) -> Draft:
        """At most `limit` guesses at what follows `tokens`, which only grow from call to call."""


def best_draft(drafters: Sequence[Drafter], tokens: list[int], limit: int) -> Draft:
    """The costliest drafter goes last."""
    best = Draft()
    for drafter in drafters:
        best = max(best, drafter.draft(tokens, limit), key=lambda draft: sum(draft.chances))
        if sum(best.chances) >= _GOOD_DRAFT:
            break
    return best
