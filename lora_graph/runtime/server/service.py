"""The loop that every rank of a server runs. Rank 0 tells the others what came and what left."""

import queue
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from lora_graph.errors import LoraGraphError, RankError
from lora_graph.manifest.schema import Schema
from lora_graph.runtime.api import Model
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.server import log
from lora_graph.runtime.server.signals import Signals
from lora_graph.runtime.server.work import Encoding, Order, Work, encode_some

# An idle server still meets this often, to learn of a rank that got a signal.
_IDLE_SECONDS = 0.25


class Report(NamedTuple):
    """An order's first report says that it has started, and with which adapter."""

    number: int
    adapter: Adapter | None
    news: list[Any]
    done: bool
    error: BaseException | None


class _Turn(Schema):
    orders: dict[int, Annotated[Order, Field(discriminator="kind")]] = Field(default_factory=dict)
    cancelled: list[int] = Field(default_factory=list)
    last: bool = False


class Service:
    def __init__(self, model: Model, signals: Signals) -> None:
        self.model = model
        self.on_reports: Callable[[list[Report]], object] = lambda reports: None
        self.stopping_ranks: list[int] = []  # those that were told to stop
        self.last_turn = time.monotonic()
        self.reloads: Counter[str] = Counter(done=0, refused=0)
        self._signals = signals
        self._engine = model.engine if model.manifest.decoder else None
        self._inbox: queue.SimpleQueue[tuple[int, Order | None] | None] = queue.SimpleQueue()
        self._works: dict[int, Work] = {}

    @property
    def running(self) -> int:
        """Sequences in the batch, or an encoder's requests."""
        return self._engine.running if self._engine else len(self._works)

    def submit(self, number: int, order: Order) -> None:
        self._inbox.put((number, order))

    def cancel(self, number: int) -> None:
        self._inbox.put((number, None))

    def close(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until rank 0's service is closed."""
        with self.model.transport.in_step():
            while True:
                self.last_turn = time.monotonic()
                turn, reload = self._next_turn()
                if turn.last:
                    return
                if turn.orders:
                    self._start(turn.orders)
                for number in self._works.keys() & turn.cancelled:
                    self._works[number].cancel()
                if reload:
                    self._reload()
                self._advance()
                self._report(turn.orders)

    @property
    def _engine_busy(self) -> bool:
        return bool(self._engine and self._engine.busy)

    def _next_turn(self) -> tuple[_Turn, bool]:
        transport, idle = self.model.transport, not (self._works or self._engine_busy)
        turn = self._read_inbox(wait=idle) if transport.process == 0 else _Turn()
        has_mail = bool(turn.orders or turn.cancelled or turn.last)
        own = np.array([has_mail, self._signals.stop, self._signals.take_reload()])
        mail, stops, reloads = transport.gather(own, patient=idle).T.tolist()
        self.stopping_ranks = [rank for rank, stop in enumerate(stops) if stop]
        if mail[0] and transport.processes > 1:
            message = transport.announce(turn.model_dump_json().encode())
            turn = _Turn.model_validate_json(message)
        return turn, any(reloads)

    def _read_inbox(self, wait: bool) -> _Turn:
        turn = _Turn()
        try:
            first = self._inbox.get(wait, _IDLE_SECONDS)
        except queue.Empty:
            return turn
        for item in [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
            if item is None:
                turn.last = True
            elif item[1]:
                turn.orders[item[0]] = item[1]
            elif not turn.orders.pop(item[0], None):
                turn.cancelled.append(item[0])
        return turn

    def _start(self, orders: dict[int, Order]) -> None:
        """Whatever an order raises, on any rank, it fails alone and on all of them."""
        for number, order in orders.items():
            try:
                self._works[number] = order.start(self.model)
            except Exception as error:
                self._works[number] = Work()
                self._works[number].error = error
        works = [self._works[number] for number in orders]
        failures = self.model.transport.gather(np.array([bool(work.error) for work in works]))
        for work, failed in zip(works, failures.max(0), strict=True):
            if failed:
                work.error = work.error or RankError("Another rank could not start the request.")
                work.cancel()

    def _reload(self) -> None:
        try:
            self.model.reload_adapters()
        except Exception as error:
            outcome, details = "refused", {"cause": str(error)}
        else:
            outcome, details = "done", {}
        self.reloads[outcome] += 1
        if self.model.transport.process == 0:
            versions = {name: adapter.version for name, adapter in self.model.adapters.items()}
            log.record("reload", outcome=outcome, **details, adapters=versions)

    def _advance(self) -> None:
        if encodings := [x for x in self._works.values() if isinstance(x, Encoding) and not x.done]:
            encode_some(self.model.encoder, encodings)
        if self._engine_busy:
            try:
                self.model.advance()
            except LoraGraphError as error:  # The requests in the turn have failed with it.
                log.record_failure(error)

    def _report(self, started: dict[int, Order]) -> None:
        reports = []
        for number, work in list(self._works.items()):
            news = work.take_news()
            if done := work.done or bool(work.error):
                self._works.pop(number).cancel()
            if news or done or number in started:
                reports.append(Report(number, work.adapter, news, done, work.error))
        if reports:
            self.on_reports(reports)
