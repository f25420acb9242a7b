"""A loaded bundle: the calls that users make."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError, LoraGraphError, RankError
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.request import Completion, Options, Request
from lora_graph.runtime.forward import check_batch, forward
from lora_graph.runtime.inputs import as_array, check_inputs
from lora_graph.runtime.schedule import Schedule
from lora_graph.runtime.stage import Arrays
from lora_graph.runtime.steps import refill_point, step_feeds
from lora_graph.runtime.text.tokenizer import Messages, Numerals, TextStream, Tokenizer

# Text, token ids, or a chat.
Prompt = str | Sequence[int] | np.ndarray | Messages


class ContextError(InputError):
    """A prompt is too long for the model."""


class Model:
    """A loaded bundle. Threads may share it; their prompts then run as one batch."""

    def __init__(self, bundle: Bundle, schedule: Schedule, engine: Engine | None) -> None:
        self.bundle, self.manifest, self.transport = bundle, bundle.manifest, schedule.transport
        self._schedule, self._engine = schedule, engine
        self._lock, self._turnstile = threading.RLock(), threading.Lock()
        self._closed = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.bundle) if self.manifest.text else Numerals()

    @property
    def engine(self) -> Engine:
        self._check_open()
        if self._engine is None:
            raise InputError(
                f"{self.bundle.path} does not map token ids to next-token logits, so it cannot "
                "generate. Call it with `lora_graph.runtime.load(bundle).run(inputs)`."
            )
        return self._engine

    def run(self, inputs: Mapping[str, ArrayLike], adapter: str | None = None) -> Arrays:
        """The model's `forward`: arrays by argument name in, arrays by field name out."""
        self._schedule.check_adapter(adapter)
        if engine := self._engine:
            ids, real = check_batch(self.manifest, engine.ids.name, inputs)
            with self._running():
                return forward(engine.stepper, ids, real, adapter)
        feeds = check_inputs(self.manifest, inputs)
        with self._running():
            return self._schedule.run(
                feeds, [o.name for o in self.manifest.outputs], adapter
            ).outputs

    def generate(
        self, prompts: Iterable[Prompt], max_new_tokens: int = 256, **options: Any
    ) -> list[list[int]]:
        """The new ids of each prompt, with the stop token if one ended it. See `Options`."""
        checked = Options.checked(max_new_tokens=max_new_tokens, **options)
        return [completion.tokens for completion in self._complete(prompts, checked, text=False)]

    def complete(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """As `generate`, with the text, the log-probabilities and the reason for stopping."""
        return self._complete(prompts, Options.checked(**options), text=True)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """One prompt's completion in pieces, as it grows. Closing the iterator ends the work."""
        return self._pieces(self.request(prompt, Options.checked(**options)))

    def logits(self, tokens: Sequence[int], prefill: int, adapter: str | None = None) -> np.ndarray:
        """[tokens, vocab] as generation computes them: `prefill` at once, then one at a time."""
        self._schedule.check_adapter(adapter)
        tokens, stepper = self.encode(tokens, 0), self.engine.stepper
        decoder, cache = stepper.decoder, stepper.new_cache(1, len(tokens))
        rows, start = [], 0
        with self._running():
            for end in range(min(max(prefill, 1), len(tokens)), len(tokens) + 1):
                past = start if decoder.cached and start > refill_point(decoder, end) else 0
                if not past:
                    cache.clear(0)
                wanted = range(start - past, end - past)
                feeds = step_feeds(stepper.ids, [tokens[past:end]], [past], [wanted])
                outputs = stepper.step(cache, 0, feeds, (decoder.logits,), adapter)
                rows.append(outputs[decoder.logits][0].copy())
                start = end
        return np.concatenate(rows)

    def encode(self, prompt: Prompt, new_tokens: int = 1) -> list[int]:
        """A prompt's ids, checked against the vocabulary, and for room in the context."""
        engine = self.engine
        if _is_chat(prompt):
            prompt = self._tokenise(self.tokenizer.render_chat(prompt), add_special_tokens=False)
        elif isinstance(prompt, str):
            prompt = self._tokenise(prompt, add_special_tokens=True)
        ids = as_array("The prompt", prompt)
        if ids.size == 0:
            raise InputError("The prompt is empty. Give it at least one token.")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError("A prompt is a string, a list of token ids or a list of messages.")
        if len(ids) + new_tokens > engine.context:
            raise ContextError(
                f"The prompt's {len(ids)} tokens and {new_tokens} more do not fit the model's "
                f"context of {engine.context}. Shorten the prompt, or ask for fewer tokens."
            )
        check_inputs(self.manifest, {engine.ids.name: ids[None]})
        return ids.tolist()

    def request(
        self, prompt: Prompt, options: Options, text: bool = True, *, chat: bool = False
    ) -> Request:
        """A checked request, ready for the engine."""
        self._schedule.check_adapter(options.adapter)
        ids, engine, stream = self.encode(prompt), self.engine, None
        if text or options.stop:
            # An answer starts afresh, where a plain prompt is continued.
            stream = TextStream(
                self.tokenizer, [] if chat or _is_chat(prompt) else ids, options.stop
            )
        return Request(ids, options, engine.context, engine.stepper.decoder.stop_tokens, stream)

    def advance(self) -> None:
        """Give the engine one turn."""
        with self._running():
            self.engine.advance()

    def close(self) -> None:
        with self._turn():
            self._closed, self._engine = True, None
            self._schedule.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("The model is closed. Load the bundle again.")

    def _tokenise(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text far past the context is refused from its start, which saves time and memory."""
        context = self.engine.context
        start = text[: 16 * context]
        if len(start) < len(text) and len(self.tokenizer.encode(start)) > 2 * context:
            raise ContextError(
                f"The prompt has over twice the model's context of {context} tokens. Shorten it."
            )
        return self.tokenizer.encode(text, add_special_tokens)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A lock alone would let a thread that loops on it starve the others."""
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._turn():
            self._check_open()
            with self.transport.in_step():
                try:
                    yield
                except LoraGraphError:
                    raise
                except Exception as error:  # ONNX Runtime's errors share no narrower base.
                    raise RankError(f"The model failed while running: {error}") from error

    def _complete(
        self, prompts: Iterable[Prompt], options: Options, text: bool
    ) -> list[Completion]:
        if isinstance(prompts, str):
            raise InputError("Give a list of prompts; for one prompt, a list of one.")
        requests = [self.request(prompt, options, text) for prompt in prompts]
        with self._submitted(requests):
            for request in requests:
                while not request.finish_reason:
                    self.advance()
            return [self._news(request) for request in requests]

    def _pieces(self, request: Request) -> Iterator[Completion]:
        with self._submitted([request]):
            while True:
                while not request.has_news:
                    self.advance()
                yield (piece := self._news(request))
                if piece.finish_reason:
                    return

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        for request in requests:
            self.engine.add(request)
        try:
            yield
        finally:
            for request in requests:
                if not request.finish_reason:
                    with self._lock:  # The garbage collector may bring us here during a turn.
                        request.finish("cancelled")

    def _news(self, request: Request) -> Completion:
        with self._turn():
            if request.error:
                raise RankError(request.error)
            return request.take_news()


def _is_chat(prompt: Prompt) -> TypeGuard[Messages]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
