"""One HTTP request: its body coming in, what it holds, and its reply going out."""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from lora_graph.runtime.server import limits
from lora_graph.runtime.server.errors import ApiError
from lora_graph.runtime.server.limits import Room
from lora_graph.runtime.server.wire import Json, fragments

T = TypeVar("T")

_WRITE_SIZE = 64 << 10
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Readers:
    """Threads that parse and tokenise. No body waits behind a far larger one."""

    def __init__(self) -> None:
        self._lanes = {16 << 10: ThreadPoolExecutor(4), 256 << 10: ThreadPoolExecutor(1)}
        self._largest = ThreadPoolExecutor(1)

    def lane(self, size: int) -> ThreadPoolExecutor:
        return next((lane for most, lane in self._lanes.items() if size <= most), self._largest)


class Call:
    def __init__(self, scope: Scope, receive: Receive, send: Send, readers: Readers) -> None:
        self.request, self._send, self._readers = Request(scope, receive), send, readers
        self.id, self.status = uuid.uuid4().hex, 0
        self.key = 0  # which of the server's API keys it gave, from 1
        self.notes: Json = {}  # for its line of the log
        self.held = ExitStack()  # closed when the call ends, however it does
        self.has_left = False
        # Writes a failure into a stream that has started.
        self.error_event: Callable[[ApiError], tuple[Any, str]] | None = None
        self._body, self._reading = bytearray(), self.held.enter_context(ExitStack())
        self._reading.callback(setattr, self, "_body", bytearray())

    async def read_body(self, limit: int, room: Room) -> None:
        """From here on, the client's leaving cancels the current task."""
        too_large = ApiError(413, f"The body is over {limit:,} bytes.", "request_too_large")
        if int(self.request.headers.get("content-length", 0)) > limit:
            raise too_large
        clock, counted = asyncio.get_running_loop().time, 0
        end = clock() + limits.BODY_SECONDS
        try:
            async with asyncio.timeout(limits.STALL_SECONDS) as timeout:
                async for chunk in self.request.stream():
                    timeout.reschedule(min(end, clock() + limits.STALL_SECONDS))
                    self._body += chunk
                    if (size := len(self._body)) > limit:
                        raise too_large
                    if size > limits.SMALL_BODY and not counted:
                        room.places.check(room.bodies.used + 1)
                        self._reading.enter_context(room.bodies.holding(1))
                    if size > max(counted, limits.SMALL_BODY):
                        step = min(size + limits.SMALL_BODY, limit) - counted
                        self._reading.enter_context(room.body_bytes.holding(step))
                        counted += step
        except TimeoutError as error:
            message = (
                f"The body must arrive within {limits.BODY_SECONDS} s, with no pause of "
                f"{limits.STALL_SECONDS} s."
            )
            raise ApiError(408, message, "request_timeout") from error
        watcher = asyncio.create_task(self._cancel_on_leaving(asyncio.current_task()))
        self.held.callback(watcher.cancel)

    async def understand(self, read: Callable[[bytes], T]) -> T:
        """`read(body)`, on a thread. The body is then let go."""
        lane = self._readers.lane(len(self._body))
        with self._reading:
            # A cancelled task stays in the lane's queue, so it must not hold the body itself.
            return await asyncio.wrap_future(lane.submit(lambda: read(bytes(self._body))))

    async def reply(
        self, value: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        headers = {"content-type": "application/json", **(headers or {})}
        await self._write(fragments(value), status, headers, last=True)

    async def reply_text(self, text: bytes, media_type: str) -> None:
        await self._write([text], 200, {"content-type": media_type}, last=True)

    async def event(self, value: Any, name: str = "") -> None:
        """One server-sent event."""
        start = f"event: {name}\ndata: ".encode() if name else b"data: "
        await self._write_events(chain([start], fragments(value), [b"\n\n"]), last=False)

    async def end_events(self, marker: bool = True) -> None:
        await self._write_events([b"data: [DONE]\n\n"] * marker, last=True)

    async def fail(self, error: ApiError) -> None:
        self.notes["error"] = error.code
        if not self.status:
            await self.reply({"error": error.error}, error.status, error.headers)
        elif self.error_event:
            value, name = self.error_event(error)
            await self.event(value, name)
            await self.end_events(marker=not name)

    async def _cancel_on_leaving(self, task: asyncio.Task | None) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.has_left = True
        if task:
            task.cancel()

    async def _write_events(self, parts: Iterable[bytes], last: bool) -> None:
        headers = {"content-type": "text/event-stream; charset=utf-8", **_STREAM_HEADERS}
        await self._write(parts, 200, headers, last)

    async def _write(
        self, parts: Iterable[bytes], status: int, headers: dict[str, str], last: bool
    ) -> None:
        """Sending waits for the client to read, so at most one write lies unread."""
        pending = bytearray()
        for part in parts:
            pending += part
            while len(pending) > _WRITE_SIZE:
                await self._write_once(bytes(pending[:_WRITE_SIZE]), status, headers, last=False)
                del pending[:_WRITE_SIZE]
        await self._write_once(bytes(pending), status, headers, last)

    async def _write_once(
        self, body: bytes, status: int, headers: dict[str, str], last: bool
    ) -> None:
        if not self.status:
            self.status, length = status, {"content-length": str(len(body))} if last else {}
            named = (headers | length | {"x-request-id": self.id}).items()
            raw = [(name.encode(), value.encode()) for name, value in named]
            await self._send({"type": "http.response.start", "status": status, "headers": raw})
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
        if not last:
            await asyncio.sleep(0)  # Others get a turn, and we learn if the client has left.
