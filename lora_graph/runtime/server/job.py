"""One HTTP request's sequences, carried from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion, Request
from lora_graph.runtime.server.metrics import Metrics
from lora_graph.runtime.server.protocol import ApiError
from lora_graph.runtime.server.service import Service


class Job:
    def __init__(
        self,
        service: Service,
        metrics: Metrics,
        sequences: list[tuple[list[int], Options]],
        choices: int,
        chat: bool,
    ) -> None:
        """Each prompt comes `choices` times in a row."""
        self._service, self._metrics, self._choices = service, metrics, choices
        self._loop, self._start = asyncio.get_running_loop(), time.monotonic()
        self._news: asyncio.Queue[tuple[int, Completion, str]] = asyncio.Queue()
        self._prompt_tokens = sum(len(prompt) for prompt, _ in sequences[::choices])
        self._cached_tokens, self._generated = 0, [0] * len(sequences)
        metrics.prompt_tokens.inc(self._prompt_tokens)
        self.size = len(sequences)
        self._numbers = [
            service.submit(*sequence, chat, partial(self._hand_over, index))
            for index, sequence in enumerate(sequences)
        ]

    async def pieces(self) -> AsyncIterator[tuple[int, Completion]]:
        """Each sequence's news, with its index, until all have ended."""
        left = self.size
        while left:
            index, piece, error = await self._news.get()
            if error:
                raise ApiError(500, error)
            if piece.finish_reason == "cancelled":
                raise ApiError(499, "The client went away.")
            left -= bool(piece.finish_reason)
            yield index, piece

    def cancel(self) -> None:
        for number in self._numbers:
            self._service.cancel(number)

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": sum(self._generated),
            "total_tokens": self._prompt_tokens + sum(self._generated),
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _hand_over(self, index: int, request: Request, piece: Completion) -> None:
        # A server that was forced to quit has no loop left.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._take, index, request, piece)

    def _take(self, index: int, request: Request, piece: Completion) -> None:
        metrics, elapsed = self._metrics, time.monotonic() - self._start
        if piece.tokens and not self._generated[index]:
            metrics.first_token.observe(elapsed)
            if index % self._choices == 0:
                self._cached_tokens += request.reused
                metrics.cached_tokens.inc(request.reused)
        self._generated[index] += len(piece.tokens)
        metrics.generated_tokens.inc(len(piece.tokens))
        if piece.finish_reason:
            metrics.finished.labels(piece.finish_reason).inc()
            metrics.duration.observe(elapsed)
        self._news.put_nowait(
            (index, piece, str(request.error or "") if piece.finish_reason else "")
        )
