"""One prompt on its way through the engine: its options, its tokens so far, and its text."""

import math
import random
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from lora_graph.errors import InputError
from lora_graph.manifest.schema import Schema, first_problem
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.drafters import Lookup
from lora_graph.runtime.engine.sampling import Candidates, Logprob
from lora_graph.runtime.text.tokenizer import TextStream

FinishReason = Literal["stop", "length", "cancelled", "error"]

StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else [] if stop is None else stop),
]


class Options(Schema):
    """How to generate. The defaults give greedy decoding."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: int = Field(256, ge=0)
    temperature: float = Field(0.0, ge=0)
    top_k: int = Field(0, ge=0)  # 0 keeps every token
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: StopStrings = Field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=100)  # how many of the likeliest tokens to list
    speculate: bool = True
    adapter: str | None = None

    @classmethod
    def checked(cls, **options: Any) -> "Options":
        try:
            return cls(**options)
        except ValidationError as error:
            raise InputError(f"Cannot generate with the option {first_problem(error)}.") from error

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def candidates(self) -> int | None:
        """How many of the best tokens a choice needs to see; None for all."""
        count = 1 if self.greedy else self.top_k
        return max(count, self.logprobs or 0) if count else None


@dataclass
class Completion:
    """What was generated; in a stream, since the last piece."""

    tokens: list[int] = field(default_factory=list)  # with the stop token, if one ended it
    text: str = ""  # without the stop token or stop string
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, piece: "Completion") -> None:
        self.tokens += piece.tokens
        self.text += piece.text
        self.logprobs += piece.logprobs
        self.finish_reason = piece.finish_reason


class Request:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        max_length: int,
        stop_tokens: list[int],
        text: TextStream | None,
    ) -> None:
        self.options = options
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = min(max_length, len(prompt) + options.max_new_tokens)
        self.seen = 0  # tokens that its row of the cache holds
        self.reused = 0  # of those, the ones that came from an earlier request
        self.lookup: Lookup | None = None
        self.finish_reason: FinishReason | None = None
        self.error = ""
        self._stop_tokens = [] if options.ignore_eos else stop_tokens
        self._text = text
        # One draw for each token, so batching and speculation cannot change a seeded result.
        self._random = random.Random(None if options.seed is None else str(options.seed))
        self._news = Completion()
        if options.max_new_tokens == 0:
            self.finish("length")

    @property
    def has_news(self) -> bool:
        return bool(self._news.tokens or self._news.finish_reason)

    def take_news(self) -> Completion:
        news, self._news = self._news, Completion()
        return news

    def choose(self, candidates: Candidates, transport: Transport) -> int | None:
        """Append the next token, and return it unless the request ends here."""
        options, place = self.options, candidates.best()
        if not math.isfinite(candidates.logits[place]):
            self.fail("The model's logits are not finite. Check it with `lora-graph verify`.")
            return None
        if not options.greedy:
            place = candidates.sample(
                options.temperature, options.top_k, options.top_p, self._random.random()
            )
            place = transport.share(place)
        token = int(candidates.ids[place])
        self.tokens.append(token)
        self._news.tokens.append(token)
        if options.logprobs is not None:
            self._news.logprobs.append(candidates.logprob(place, options.logprobs))
        if self.lookup:
            self.lookup.observe(token)

        if self._text and token not in self._stop_tokens:
            self._news.text += self._text.push(token)
        if token in self._stop_tokens or (self._text and self._text.stopped):
            self.finish("stop")
        elif len(self.tokens) >= self.max_length:
            self.finish("length")
        return None if self.finish_reason else token

    def finish(self, reason: FinishReason) -> None:
        if not self.finish_reason:
            self._news.text += self._text.flush() if self._text else ""
            self.finish_reason = self._news.finish_reason = reason

    def fail(self, error: str) -> None:
        self.error = error
        self.finish("error")
