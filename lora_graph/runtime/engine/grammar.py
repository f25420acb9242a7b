"""Holds an answer to a grammar, with llguidance: a mask for each token, and the forced ones."""

from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lora_graph.errors import InputError
from lora_graph.runtime.engine.drafters import Draft
from lora_graph.runtime.text.codec import Codec
from lora_graph.runtime.text.controls import Controls

_COMPILED = 16  # grammars kept for the next request
# For each byte of a mask, the most that each of its eight tokens may score.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


class _Pieces:
    """A tokenizer as llguidance asks for one. Its own reader takes only some kinds of decoder."""

    bos_token_id = None

    def __init__(self, codec: Codec, special: Collection[int], size: int) -> None:
        self._codec = codec
        # An end of its own, past the vocabulary, serves a model with any stop tokens or with none.
        self.tokens = [*map(codec.token_bytes, range(size)), b"<end of grammar>"]
        self.eos_token_id, self.special_token_ids = size, [x for x in (*special, size) if x <= size]
        self._ordinary = {
            piece: x for x, piece in enumerate(self.tokens[:size]) if x not in special
        }
        self._special, self._longest = set(special), max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for forced text: the tokenizer's own, if they spell just that."""
        ids, _ = self._codec.locate(text.decode(errors="replace"), inside=True)
        usable = self._special.isdisjoint(ids) and all(x < self.eos_token_id for x in ids)
        if usable and b"".join(self.tokens[x] for x in ids) == text:
            return ids
        ids = []
        while starts := [
            n for n in range(self._longest) if text[: n + 1] in self._ordinary and text
        ]:
            ids.append(self._ordinary[text[: starts[-1] + 1]])
            text = text[starts[-1] + 1 :]
        return ids


class Grammars:
    def __init__(self, codec: Codec, controls: Controls, stops: Collection[int], size: int) -> None:
        """`size` is the logits' width. No text in a grammar allows a control or stop token."""
        self._stops = [token for token in stops if token < size]
        pieces = _Pieces(codec, {*controls.spellings, *stops}, size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(pieces))
        self._compiled = lru_cache(_COMPILED)(self._compile)

    def check(self, grammar: str) -> None:
        """Refuse a grammar that cannot be compiled, or has no first token."""
        guide = self.guide(grammar, 0)
        if (ceilings := guide.ceilings([])) is not None:
            guide.confirm([int(ceilings.argmax())])

    def guide(self, grammar: str, prompt_length: int) -> "Guide":
        return Guide(self._compiled(grammar), self._stops, prompt_length)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _refusal("cannot be compiled", matcher)
        return matcher


class Guide:
    """One request's place in a grammar. It is a processor, and amends the request's drafts."""

    def __init__(self, compiled: LLMatcher, stops: list[int], prompt_length: int) -> None:
        self._compiled, self._stops, self._start = compiled, stops, prompt_length
        self._read: list[int] = []

    @cached_property
    def _matcher(self) -> LLMatcher:
        # A copy shares no state, so its limits are met at the same token on every rank.
        return self._compiled.deep_copy()

    def __call__(self, tokens: list[int], scores: np.ndarray, ids: range) -> None:
        if (ceilings := self.ceilings(tokens)) is not None:
            np.minimum(scores, ceilings[ids.start : ids.stop], out=scores)

    def ceilings(self, tokens: list[int]) -> np.ndarray | None:
        """-inf for each token that cannot come next. None after a forbidden guess."""
        if not self._follow(tokens):
            return None
        matcher = self._matcher
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            raise _refusal("cannot be followed", matcher)
        ceilings = _CEILINGS.take(mask, axis=0).ravel()
        if matcher.is_accepting():
            ceilings[self._stops] = np.inf
        return ceilings

    def confirm(self, tokens: list[int]) -> None:
        """Of chosen tokens. A mask passes over forced text that the tokenizer cannot spell."""
        if tokens[-1] not in self._stops and not self._follow(tokens):
            raise InputError(
                "The schema, regex or tool cannot be followed: the model has no tokens for "
                f"{self._matcher.compute_ff_bytes().decode(errors='replace')[:40]!r}. Ask for "
                "another form of answer."
            )

    def is_complete(self, tokens: list[int]) -> bool:
        """Nothing can follow, so no step need be spent on a stop token."""
        return self._follow(tokens) and self._matcher.is_stopped() and self._matcher.is_accepting()

    def draft(self, tokens: list[int], limit: int, guess: Draft) -> Draft:
        """The forced tokens, which are certain, and between them what is allowed of `guess`."""
        draft, chance, agreed = Draft(), 1.0, True
        while (at := len(draft.tokens)) < limit and self._follow(tokens + draft.tokens):
            if forced := self._matcher.compute_ff_tokens()[: limit - at]:
                agreed &= guess.tokens[at : at + len(forced)] == forced
            elif agreed and self._matcher.validate_tokens(guess.tokens[at : at + 1]):
                chance *= guess.chances[at] / (guess.chances[at - 1] if at else 1.0)
            else:
                break
            draft.tokens += forced or [guess.tokens[at]]
            draft.chances += [chance] * max(len(forced), 1)
        return draft

    def _follow(self, tokens: list[int]) -> bool:
        """Bring the matcher to the end of `tokens`, if the grammar allows them."""
        answer, matcher = tokens[self._start :], self._matcher
        shared = min(len(answer), len(self._read))
        while answer[:shared] != self._read[:shared]:
            shared -= 1
        if shared < len(self._read):
            matcher.rollback(len(self._read) - shared)
        if shared < len(answer):
            shared += matcher.try_consume_tokens(answer[shared:])
        if matcher.is_error():
            raise _refusal("cannot be followed", matcher)
        self._read = answer[:shared]
        return shared == len(answer)


def _refusal(what: str, matcher: LLMatcher) -> InputError:
    cause = matcher.get_error().strip().split("\n\n")[0] or "no token fits"
    return InputError(
        f"The schema, regex or tool {what}: {' '.join(cause.split())[:300]}. Mend or simplify it."
    )
