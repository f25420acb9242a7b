"""Limits on connections: how many there are, and how long one may idle or leave a reply unread."""

import asyncio
import resource
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from lora_graph.runtime.server import limits

_SPARE_FILES = 4096  # for the model's files, and a backlog of connections that is accepted at once
_SEND_BUFFER = 256 << 10  # Left alone, the kernel would hold megabytes for each client.


def allow_files(connections: int) -> None:
    """Most shells let a process open only 1,024 files until it asks for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _SPARE_FILES
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


class Connection(H11Protocol):
    def __init__(self, *, most: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._most, self._since = most, 0.0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So every unsent byte pauses writing.
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self._await_request()
        if len(self.connections) > self._most:
            # Turning the newcomer away would let idle connections shut everybody out.
            unused = [x for x in self.connections if isinstance(x, Connection) and x._is_unused()]
            min(unused, key=lambda connection: connection._since).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._idle_timer, self._stall_timer, self.timeout_keep_alive_task):
            if timer:
                timer.cancel()

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall_timer = self.loop.call_later(limits.STALL_SECONDS, self.drop)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()

    def _await_request(self) -> None:
        """uvicorn's own timer starts only after a reply, and any byte stops it."""
        if self._idle_timer:
            self._idle_timer.cancel()
        self._since = self.loop.time()
        self._idle_timer = self.loop.call_later(limits.IDLE_SECONDS, self._drop_if_idle)

    def _drop_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.drop()

    def _is_unused(self) -> bool:
        """Whether it has no whole request that awaits a reply, nor a reply still to read."""
        waiting = self.cycle is None or self.cycle.response_complete or self.cycle.more_body
        return waiting and not self.flow.write_paused
