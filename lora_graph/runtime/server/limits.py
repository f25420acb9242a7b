"""All that clients can make the server hold or wait for. docs/serving.md states each limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lora_graph.runtime.server.errors import ApiError

IDLE_SECONDS = 75  # Clients keep a connection for 5 s. Closing it as early would race with them.
STALL_SECONDS = 15  # in which a client sends none of its body, or reads none of its reply
BODY_SECONDS = 60
STUCK_SECONDS = 300  # A turn of the service that takes longer means that it is not alive.

BODY, AUDIO_BODY = 4 << 20, 25 << 20
SMALL_BODY = 64 << 10  # The count of connections bounds these. Larger ones count in the queue.
BODIES_AT_ONCE = 16  # Large bodies share the room of this many of the largest.
MOST_SEQUENCES = 128  # prompts times n, in one request
MOST_INPUTS = 2048  # texts to embed, rank or classify, in one request
AUDIO_SECONDS = 1500
MOST_TOKENISED = 1 << 19  # characters for /tokenize, and ids for /detokenize

# What Python takes to hold each of these, in bytes.
TOKEN_SIZE, LOGPROB_SIZE, ROW_SIZE, PARSED_BYTE_SIZE = 64, 100, 1024, 16
SAMPLE_SIZE = 20  # of audio, with its copies and its spectrogram


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_keys: tuple[str, ...] = ()
    max_batch: int = 16
    max_queue: int = 256
    max_connections: int = 1024
    max_body: int = 0  # bytes; by default `BODY`, or `AUDIO_BODY`
    request_memory: int = 512 << 20  # bytes
    drain_seconds: float = 60


class Budget:
    """Something that all requests share. Only the event loop takes from it."""

    def __init__(self, size: int, when_full: str) -> None:
        self.size, self.used, self._when_full = size, 0, when_full

    def check(self, amount: int) -> None:
        if self.used + amount > self.size:
            raise ApiError(429, f"{self._when_full} Try again shortly.", "queue_full")

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        self.check(amount)
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount


class Room:
    """The budgets. A request holds its part until its reply is written or its client has left."""

    def __init__(self, settings: Settings) -> None:
        places, full = settings.max_batch + settings.max_queue, "The queue is full."
        self.places = Budget(places, full)
        # Apart from `places`, or slow uploads would shut out every other request.
        self.bodies = Budget(places, full)
        self.body_bytes = Budget(
            BODIES_AT_ONCE * settings.max_body, "Too many large bodies are being read."
        )
        self.memory = Budget(settings.request_memory, "The memory for requests is taken.")
