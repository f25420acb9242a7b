"""What rank 0 orders, as plain data, and the work that every rank then does for it."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict

from lora_graph.errors import LoraGraphError
from lora_graph.manifest.schema import Schema
from lora_graph.runtime.api import Model
from lora_graph.runtime.cache.prefixes import Reuse
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.prompts import Prepared
from lora_graph.runtime.tasks.audio import FULL_SCALE
from lora_graph.runtime.tasks.encoder import BATCH_TOKENS, Encoded, Encoder
from lora_graph.runtime.tasks.transcription import Transcription


class Work:
    """It keeps the adapter that it started with, whatever is reloaded meanwhile."""

    adapter: Adapter | None = None
    error: BaseException | None = None
    done = False

    def take_news(self) -> list[Any]:
        """Called after each turn. It brings `done` and `error` up to date."""
        return []

    def cancel(self) -> None:
        self.done = True


class Generate(Schema):
    kind: Literal["generate"] = "generate"
    prompts: list[Prepared]
    new_tokens: list[int]  # the most, for each prompt
    choices: int  # for each prompt
    options: Options
    reuse: Reuse

    def start(self, model: Model) -> Work:
        return _Generating(model, self)


class Piece(NamedTuple):
    choice: int  # counted through all prompts
    completion: Completion
    reused: int  # tokens of its prompt


class _Generating(Work):
    def __init__(self, model: Model, order: Generate) -> None:
        self.adapter, seed, requests = model.adapter(order.options.adapter), order.options.seed, []
        for prompt, most in zip(order.prompts, order.new_tokens, strict=True):
            family = object() if order.choices > 1 else None
            for choice in range(order.choices):
                own = {"max_new_tokens": most, "seed": None if seed is None else seed + choice}
                options = order.options.model_copy(update=own)
                requests.append(model.request(prompt, options, reuse=order.reuse, family=family))
        for request in requests:
            model.engine.add(request)
        self._running = dict(enumerate(requests))

    def take_news(self) -> list[Piece]:
        news = []
        for choice, request in list(self._running.items()):
            if request.has_news:
                news.append(Piece(choice, request.take_news(), request.reused))
            if request.finish_reason:
                self.error = self.error or request.error
                del self._running[choice]
        self.done = not self._running
        return news

    def cancel(self) -> None:
        for request in self._running.values():
            request.finish("cancelled")


class Encode(Schema):
    kind: Literal["encode"] = "encode"
    rows: list[Encoded]
    adapter: str | None

    def start(self, model: Model) -> Work:
        return Encoding(model, self)


class Encoding(Work):
    """Its news are pairs of a row's index and its result."""

    def __init__(self, model: Model, order: Encode) -> None:
        self.adapter, self.rows = model.adapter(order.adapter), order.rows
        self.batches = deque(model.encoder.batches(order.rows))
        self.results: list[tuple[int, np.ndarray]] = []
        self.waited = 0  # turns since it last ran

    def take_news(self) -> list[tuple[int, np.ndarray]]:
        news, self.results = self.results, []
        self.done |= not self.batches
        return news


def encode_some(encoder: Encoder, works: Sequence[Encoding]) -> None:
    """One turn: a batch of the work that has waited longest, and others' that fit beside it."""
    works, chosen, tokens = sorted(works, key=lambda work: -work.waited), [], 0
    for work in works:
        size = sum(len(work.rows[index].ids) for index in work.batches[0])
        work.waited += 1
        if work is works[0] or (work.adapter is works[0].adapter and tokens + size <= BATCH_TOKENS):
            chosen += [(work, index) for index in work.batches.popleft()]
            work.waited, tokens = 0, tokens + size
    for batch in encoder.batches([work.rows[index] for work, index in chosen]):
        _encode(encoder, [chosen[place] for place in batch])


def _encode(encoder: Encoder, rows: list[tuple[Encoding, int]]) -> None:
    first = rows[0][0]
    try:
        results = encoder.run([work.rows[index] for work, index in rows], first.adapter)
    except LoraGraphError as error:
        if all(work is first for work, _ in rows):
            first.error = error
        else:  # Each runs again alone, so that only the culprit fails.
            for row in rows:
                _encode(encoder, [row])
        return
    for (work, index), result in zip(rows, results, strict=True):
        work.results.append((index, result.copy()))


class Transcribe(Schema):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["transcribe"] = "transcribe"
    pcm: bytes  # 16-bit samples
    adapter: str | None
    options: dict[str, Any]

    def start(self, model: Model) -> Work:
        return _Transcribing(model, self)


class Heard(NamedTuple):
    text: str  # so far
    transcription: Transcription  # to be read only once the work is done


class _Transcribing(Work):
    def __init__(self, model: Model, order: Transcribe) -> None:
        self.adapter, samples = model.adapter(order.adapter), np.frombuffer(order.pcm, np.int16)
        self._job = model.transcription(samples / FULL_SCALE, order.adapter, **order.options)
        self._told = 0  # segments

    def take_news(self) -> list[Heard]:
        self._job.poll()
        self.done, self.error = self._job.done, self.error or self._job.error
        told, self._told = self._told, len(self._job.segments)
        return [Heard(self._job.text, self._job)] if self.done or told < self._told else []

    def cancel(self) -> None:
        self._job.cancel()


Order = Generate | Encode | Transcribe
