"""The loop that every rank of a server runs. Rank 0 tells the others what came and what left."""

import itertools
import logging
import queue
from collections.abc import Callable

import numpy as np

from lora_graph.errors import RankError
from lora_graph.manifest.schema import Schema
from lora_graph.runtime.api import Model
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion, Request
from lora_graph.runtime.prompts import Prepared

# An idle server still meets this often, to learn of a rank that was told to stop.
_IDLE_SECONDS = 0.25

# Called on the loop's thread, with each request that has news.
Listener = Callable[[Request, Completion], None]

logger = logging.getLogger(__name__)


class Order(Schema):
    number: int
    prompt: list[int]
    options: Options
    chat: bool


class _Turn(Schema):
    orders: list[Order]
    cancelled: list[int]
    last: bool


class Service:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.signalled = False  # This process was told to stop.
        self.signalled_ranks: list[int] = []
        self._numbers = itertools.count()
        self._inbox: queue.SimpleQueue[Order | int | None] = queue.SimpleQueue()
        self._requests: dict[int, Request] = {}
        self._listeners: dict[int, Listener] = {}

    @property
    def load(self) -> int:
        """Sequences that run or wait."""
        return len(self._listeners)

    def submit(self, prompt: list[int], options: Options, chat: bool, listener: Listener) -> int:
        """Take a prompt that `Model.encode` has checked. Returns its number."""
        number = next(self._numbers)
        self._listeners[number] = listener
        self._inbox.put(Order(number=number, prompt=prompt, options=options, chat=chat))
        return number

    def cancel(self, number: int) -> None:
        if number in self._listeners:
            self._inbox.put(number)

    def close(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until rank 0's service is closed."""
        with self.model.transport.in_step():
            while not (turn := self._next_turn()).last:
                for order in turn.orders:
                    prepared = Prepared(ids=order.prompt, chat=order.chat)
                    request = self.model.request(prepared, order.options)
                    self._requests[order.number] = request
                    self.model.engine.add(request)
                for number in self._requests.keys() & turn.cancelled:
                    self._requests[number].finish("cancelled")
                try:
                    self.model.advance()
                except RankError:
                    logger.exception("A step failed, and so did the requests in it.")
                self._report()

    def _next_turn(self) -> _Turn:
        transport, idle = self.model.transport, not self.model.engine.busy
        mail = self._read_inbox(wait=idle) if transport.process == 0 else []
        turn = _Turn(
            orders=[item for item in mail if isinstance(item, Order)],
            cancelled=[item for item in mail if isinstance(item, int)],
            last=any(item is None for item in mail),
        )
        if transport.processes == 1:
            return turn
        flags = transport.gather(np.array([bool(mail), self.signalled]), patient=idle)
        self.signalled_ranks = np.flatnonzero(flags[:, 1]).tolist()
        if flags[0, 0]:
            return _Turn.model_validate_json(transport.announce(turn.model_dump_json().encode()))
        return turn

    def _read_inbox(self, wait: bool) -> list[Order | int | None]:
        try:
            first = self._inbox.get(wait, _IDLE_SECONDS)
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _report(self) -> None:
        for number, request in list(self._requests.items()):
            if request.has_news:
                news, listener = request.take_news(), self._listeners.get(number)
                if news.finish_reason:
                    del self._requests[number]
                    self._listeners.pop(number, None)
                if listener:
                    listener(request, news)
