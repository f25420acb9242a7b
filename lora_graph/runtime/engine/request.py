"""One prompt on its way through the engine: its tokens so far, and its news for the caller."""

import random
from collections.abc import Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from lora_graph.errors import LoraGraphError, RankError
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.cache.prefixes import Reuse
from lora_graph.runtime.engine.drafters import Draft, Drafter, best_draft
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.sampling import Logprob, Vocabulary
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.text.reply import Reply
from lora_graph.runtime.text.stream import TextStream

if TYPE_CHECKING:
    from lora_graph.runtime.engine.grammar import Guide

FinishReason = Literal["stop", "tool_calls", "length", "cancelled", "error"]


class Processor(Protocol):
    def __call__(self, tokens: list[int], scores: np.ndarray, ids: range, /) -> None:
        """Mask or shift, in place, the `scores` of the tokens `ids` as the next after `tokens`.

        `tokens` may end in guesses that a later call takes back, or that the mask forbade.
        """


@dataclass
class Completion(Reply):
    """What was generated; in a stream, since the last piece."""

    tokens: list[int] = field(default_factory=list)  # with the stop token, if one ended it
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from its second token on
    offsets: list[int] = field(default_factory=list)  # with logprobs: each token's first character

    def extend(self, piece: "Completion") -> None:
        self.tokens += piece.tokens
        self.add(piece)
        self.offsets += piece.offsets
        self.logprobs += piece.logprobs
        self.prompt_logprobs += piece.prompt_logprobs
        self.finish_reason = piece.finish_reason


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, to which the answer is added
    options: Options
    max_length: int
    _: KW_ONLY
    stop_tokens: Collection[int] = ()
    text: TextStream | None = None
    adapter: Adapter | None = None
    processors: Sequence[Processor] = ()
    drafters: Sequence[Drafter] = ()
    guide: "Guide | None" = None  # Its mask comes after all other processors.
    reuse: Reuse = field(default_factory=Reuse)
    family: Hashable = None  # Requests of one family have one prompt, which is read only once.
    memory: Memory | None = None  # of an encoder-decoder, whose `tokens` are the decoder's

    def __post_init__(self) -> None:
        self.processors = [*self.processors, *filter(None, [self.guide])]
        self.prompt_length = len(self.tokens)
        self.source_length = len(self.memory.source) if self.memory else 0
        self.seen = 0  # tokens that its row of the pool holds
        self.reused = 0  # of those, the ones that came from an earlier request
        self.pauses: set[int] = set()  # lengths at which a step must end
        self.alone = False  # It was in a step that failed.
        self.finish_reason: FinishReason | None = None
        self.error: LoraGraphError | None = None
        self._scored = 1 if self.options.prompt_logprobs else self.prompt_length
        # One draw for each token, so batching and speculation cannot change a seeded result.
        seed = self.options.seed
        self._random = random.Random(None if seed is None else str(seed))
        self._news = Completion()
        self._finish_at_length()

    @property
    def scores_prompt(self) -> bool:
        return self._scored < self.prompt_length

    @property
    def needs_only_best(self) -> bool:
        """Whether it reads no logit but the largest."""
        reads_more = self.processors or self.scores_prompt or self.options.logprobs is not None
        return self.options.greedy and not reads_more

    @property
    def has_news(self) -> bool:
        return bool(self._news.tokens or self._news.finish_reason)

    def take_news(self) -> Completion:
        news, self._news = self._news, Completion()
        return news

    def score_prompt(self, first: int, logits: np.ndarray, vocabulary: Vocabulary) -> None:
        """`logits` are those of the prompt's places from `first` on."""
        for at in range(self._scored, min(first + len(logits) + 1, self.prompt_length)):
            own, count = vocabulary.columns(logits[at - 1 - first]), self.options.logprobs or 0
            self._news.prompt_logprobs.append(vocabulary.logprob(own, self.tokens[at], count))
            self._scored += 1
        self._finish_at_length()

    def process(self, guesses: list[int], scores: np.ndarray, ids: range) -> None:
        for processor in self.processors:
            processor(self.tokens + guesses if guesses else self.tokens, scores, ids)

    def draft(self, limit: int) -> Draft:
        guess = best_draft(self.drafters, self.tokens, limit)
        if self.guide and self.options.speculate:
            return self.guide.draft(self.tokens, limit, guess)
        return guess

    def choose(self, logits: np.ndarray, vocabulary: Vocabulary) -> int | None:
        """Append the next token, and return it unless the request ends here."""
        scores = logits = vocabulary.columns(logits)
        if self.processors:
            self.process([], scores := logits.copy(), vocabulary.own)
        token = vocabulary.choose(scores, self.options, self._random.random())
        self.tokens.append(token)
        if self.guide:
            self.guide.confirm(self.tokens)
        self._news.tokens.append(token)
        if self.options.logprobs is not None:
            self._news.logprobs.append(vocabulary.logprob(logits, token, self.options.logprobs))
            self._news.offsets += [self.text.offset(token)] if self.text else []
        if self.text and token not in self.stop_tokens:
            self._news.add(self.text.push(token))
        if (
            token in self.stop_tokens
            or (self.text and self.text.stopped)
            or (self.guide and self.guide.is_complete(self.tokens))
        ):
            self.finish("stop")
        self._finish_at_length()
        return None if self.finish_reason else token

    def finish(self, reason: FinishReason) -> None:
        if not self.finish_reason:
            if self.text and not self.error:
                self._news.add(self.text.flush())
                reason = "tool_calls" if reason == "stop" and self.text.called else reason
            self.finish_reason = self._news.finish_reason = reason

    def fail(self, error: BaseException) -> None:
        if not self.finish_reason:
            known = isinstance(error, LoraGraphError)
            self.error = error if known else RankError(f"A step failed: {error!r}")  # type: ignore[assignment]
            self.finish("error")

    def _finish_at_length(self) -> None:
        if len(self.tokens) >= self.max_length and not self.scores_prompt:
            self.finish("length")
