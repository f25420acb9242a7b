"""Run the server: the service on every rank, HTTP beside it on rank 0, and a clean end for both."""

import asyncio
import gc
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn

from lora_graph.errors import InputError, RankError
from lora_graph.runtime.api import Model
from lora_graph.runtime.server import limits, log
from lora_graph.runtime.server.connections import Connection, allow_files
from lora_graph.runtime.server.front import Front
from lora_graph.runtime.server.limits import Settings
from lora_graph.runtime.server.service import Service
from lora_graph.runtime.server.signals import Signals
from lora_graph.runtime.server.site import Site

_LAST_WORD_SECONDS = 1  # for clients to read why their requests were cut short


def claim_address(host: str, port: int) -> socket.socket:
    """Bind first, so that a taken port is refused before the model is loaded."""
    if not 0 <= port <= 65535:
        raise InputError(f"There is no port {port}. Choose from 1 to 65535, or 0 for a free one.")
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port."
        ) from error
    return listener


def serve(load: Callable[[], Model], listener: socket.socket | None, settings: Settings) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests in flight finish. Rank 0 has `listener`.

    The model runs on this thread, since MPI may allow no other to call it.
    """
    signals = Signals()
    with ExitStack() as stack:
        stack.enter_context(signals.catching_reloads())
        stack.enter_context(log.to_stderr())
        http = listener and stack.enter_context(Http(settings, signals).running(listener))
        model = stack.enter_context(load())
        service = Service(model, signals)
        with model.transport.together():
            site = Site(service, settings)
        gc.freeze()  # Or each full collection would walk all that loading made.
        stack.enter_context(signals.catching_stops())
        if http and listener:
            http.open(site)
            host, port = listener.getsockname()[:2]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            print(f"Serving {model.bundle.path} at {url}", file=sys.stderr, flush=True)
        service.run()
    if signals.stop_at_once:
        raise KeyboardInterrupt
    if http and not signals.stop:
        raise RankError(f"rank {service.stopping_ranks[0]} was told to stop, so all ranks did.")


class Http(uvicorn.Server):
    """uvicorn on a thread of its own. When it ends, it closes the service."""

    def __init__(self, settings: Settings, signals: Signals) -> None:
        self._front, self._settings, self._signals = Front(settings.api_keys), settings, signals
        config = uvicorn.Config(
            self._front,
            http=cast(Any, partial(Connection, most=settings.max_connections)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        super().__init__(config)
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._service: Service | None = None
        self._abandoned = False  # Nothing would finish the requests in flight.

    @contextmanager
    def running(self, listener: socket.socket) -> Iterator["Http"]:
        allow_files(self._settings.max_connections)
        listener.listen(self.config.backlog)
        with ThreadPoolExecutor(1) as thread:
            ended = thread.submit(self.run, [listener])
            ended.add_done_callback(lambda _: self._service.close() if self._service else None)
            try:
                yield self
            finally:
                self._abandoned = True
            ended.result()

    def open(self, site: Site) -> None:
        loop = self._loop.result()

        def hand_over(reports: list) -> None:
            with suppress(RuntimeError):  # The loop closes a moment before the service does.
                loop.call_soon_threadsafe(site.hear, reports)

        self._service, site.service.on_reports = site.service, hand_over
        loop.call_soon_threadsafe(self._front.open, site)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await super().serve(sockets)

    async def on_tick(self, counter: int) -> bool:
        told = self._signals.stop or bool(self._service and self._service.stopping_ranks)
        return await super().on_tick(counter) or told or self._abandoned

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        drained, clock = asyncio.create_task(super().shutdown(sockets)), self._loop.result().time
        end = clock() + self._settings.drain_seconds
        while not (drained.done() or self._abandoned or self._signals.stop_at_once):
            await asyncio.wait([drained], timeout=0.1)
            if clock() >= end:
                break
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.wait([drained], timeout=_LAST_WORD_SECONDS)
        for connection in list(self.server_state.connections):
            cast(Connection, connection).drop()
        await drained
