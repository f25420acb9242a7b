"""Drafts from examples of a fine-tune's answers: they give the frame, and the prompt the values.

An answer is read as frame tokens with values between them. A value is a run of tokens that the
examples never hold, or mostly copy from their prompts. Counts then tell what follows a stretch of
frame, and at which words of the prompt a value begins and ends.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from lora_graph.runtime.engine.drafters import LEAST_CHANCE, Draft
from lora_graph.runtime.engine.drafters.values import Origins, Prompt, kind_of_letter
from lora_graph.runtime.text.tokenizer import Tokenizer

_VALUE = -1  # stands for any value, and for a value's going on
_ORDERS = (1, 2, 4, 8, 16)
_FIELD = 4  # tokens of the frame that tell one value's place in it from another's
_WORD = re.compile(r"\s*\w+|\s*\S?")
_TRUST_WEIGHT, _MEMORY = 4.0, 0.95


@dataclass(frozen=True)
class _Place:
    """A point in an answer."""

    frame: tuple[int, ...] = ()  # the last few tokens, with _VALUE for each value
    value: tuple[int, ...] = ()  # the tokens of the value that it is in
    before: str = ""  # the text of the token before that value
    text: str = ""  # and of the value

    @property
    def field(self) -> tuple[int, ...]:
        """What comes before the value that it is in, or that may begin here."""
        return self.frame[: -1 if self.value else None][-_FIELD:]


class Examples:
    def __init__(self, examples: Sequence[tuple[str, list[int]]], tokenizer: Tokenizer) -> None:
        """Each example is what its user said, and its answer's tokens."""
        self._tokenizer, self._text_of = tokenizer, lru_cache(1 << 16)(tokenizer.token_text)
        own: Counter[int] = Counter()
        for text, answer in examples:
            for token in set(answer):
                word = self._text_of(token).strip()
                own[token] += -1 if word[:1].isalnum() and word in text else 1
        self._frame_tokens = {token for token, balance in own.items() if balance > 0}
        # A key may be a word of the prompt too, but it is all that ever follows its place.
        runs = Counter(tuple(x[at - 3 : at + 1]) for _, x in examples for at in range(3, len(x)))
        starts = Counter(tuple(x[at - 3 : at]) for _, x in examples for at in range(3, len(x)))
        self._habits = {
            run[2:]
            for run, count in runs.items()
            if count > max(2, starts[run[:3]] / 3) and self._text_of(run[3]).strip().isalpha()
        }
        fields: dict[Hashable, list[tuple[Prompt, str]]] = defaultdict(list)
        for text, answer in examples:
            prompt = Prompt(text, Origins({}))
            for place, _, after in self._walk(prompt, answer):
                if place.value and not after.value and place.text.strip():
                    fields[place.field].append((prompt, place.text))
        self._origins = Origins(fields)
        counts: dict[Hashable, Counter[int]] = defaultdict(Counter)
        for text, answer in examples:
            for place, following, after in self._walk(Prompt(text, self._origins), answer):
                for context in _contexts(place, following):
                    counts[context][after.frame[-1]] += 1
        self._counts = {
            key: (seen.total(), dict(seen.most_common(3))) for key, seen in counts.items()
        }

    def drafter(self, prompt: list[int]) -> "_Drafter":
        text = self._tokenizer.decode(prompt, skip_special_tokens=False)
        return _Drafter(self, Prompt(text, self._origins), len(prompt))

    def after(self, place: _Place, token: int, prompt: Prompt) -> _Place:
        return self._after(place, token, prompt.following(place.field, place.text))

    def _walk(
        self, prompt: Prompt, answer: list[int]
    ) -> Iterator[tuple[_Place, str | None, _Place]]:
        """For each token: the place before it, what follows there in the prompt, and the next."""
        place = _Place()
        for token in answer:
            following = prompt.following(place.field, place.text)
            after = self._after(place, token, following)
            yield place, following, after
            place = after

    def _after(self, place: _Place, token: int, following: str | None) -> _Place:
        piece = self._text_of(token)
        is_frame = token in self._frame_tokens or (*place.frame[-1:], token) in self._habits
        if is_frame and not (following and following.startswith(piece)):
            return _Place((*place.frame[-_ORDERS[-1] :], token), before=piece)
        frame = place.frame if place.value else (*place.frame, _VALUE)
        return replace(place, frame=frame, value=(*place.value, token), text=place.text + piece)

    def guesses(self, place: _Place, prompt: Prompt) -> Iterator[tuple[int, float]]:
        """The likeliest way on, with each token's chance if those before it are right."""
        copied: list[int] = []
        while True:
            following = prompt.following(place.field, place.text)
            token, chance = self._likeliest(_contexts(place, following))
            if token != _VALUE:
                copied = []
            elif not place.value:
                opening, share = prompt.opening(place.field)
                if not (copied := self._rest_of_value(place, opening)):
                    return
                token, chance = copied.pop(0), chance * share
            elif copied := copied or (following and self._rest_of_value(place, following)) or []:
                token = copied.pop(0)
            else:
                return
            yield token, chance
            place = self._after(place, token, following)

    def _likeliest(self, contexts: Iterable[Hashable]) -> tuple[int, float]:
        """Each context outweighs the vaguer ones before it, the more so the more it was seen."""
        chances = {_VALUE: 0.0}
        for total, seen in filter(None, map(self._counts.get, contexts)):
            chances = {
                token: (seen.get(token, 0) + chances.get(token, 0)) / (total + 1)
                for token in chances | seen
            }
        return max(chances.items(), key=lambda item: item[1])

    def _rest_of_value(self, place: _Place, following: str) -> list[int]:
        """Tokenised as in the answer, where a word may have lost the space before it."""
        text, known = place.before + place.text + following, place.value or place.frame[-1:]
        tokens, count = self._tokenizer.encode(text, add_special_tokens=False), len(known)
        starts = (at for at in range(3) if tuple(tokens[at : at + count]) == known)
        return next((tokens[at + count :] for at in starts), [])


def _contexts(place: _Place, following: str | None) -> Iterator[Hashable]:
    """From the vaguest to the most exact."""
    frames = [place.frame[-order:] for order in _ORDERS if order < 2 * len(place.frame) + 2]
    if not place.value:
        yield from frames
        return
    word = "" if following is None else _WORD.match(following)[0]  # type: ignore[index]
    shape = following and "".join(map(kind_of_letter, following[:2]))
    yield from ((frame, shape) for frame in frames[:3])
    yield from ((frame, shape, word) for frame in frames[2:3])
    yield from ((frame, shape, place.text.count(" ")) for frame in frames[2:])


class _Drafter:
    """Trusts the examples as far as they have foretold this answer: it may be on another task."""

    def __init__(self, examples: Examples, prompt: Prompt, length: int) -> None:
        self._examples, self._prompt, self._length = examples, prompt, length
        self._place, self._guessed = _Place(), list[tuple[int, float]]()
        self._hits = self._expected = _TRUST_WEIGHT

    def draft(self, tokens: list[int], limit: int) -> Draft:
        new, self._length = tokens[self._length :], len(tokens)
        for token, (guess, chance) in zip(new, self._guessed, strict=False):
            self._hits = self._hits * _MEMORY + (token == guess)
            self._expected = self._expected * _MEMORY + chance
            if token != guess:
                break
        for token in new:
            self._place = self._examples.after(self._place, token, self._prompt)
        draft, all_right, trust = Draft(), 1.0, min(self._hits / self._expected, 1)
        self._guessed = []
        for guess, chance in self._examples.guesses(self._place, self._prompt):
            self._guessed.append((guess, chance))
            all_right *= chance * trust
            if all_right < LEAST_CHANCE or len(draft.tokens) == limit:
                break
            draft.tokens.append(guess)
            draft.chances.append(all_right)
        return draft
