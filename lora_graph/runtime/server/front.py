"""What every request passes: its route, its key, its end however it comes, and its line of log."""

import asyncio
import secrets
import time

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from lora_graph.runtime.server import limits, log
from lora_graph.runtime.server.call import Call, Readers
from lora_graph.runtime.server.endpoints import MODEL_PATH, ROUTES
from lora_graph.runtime.server.errors import ApiError
from lora_graph.runtime.server.site import Site

_LIVE, _READY = "/health/live", "/health/ready"
_PROBES = {_LIVE, _READY, "/health", "/metrics"}  # They need no key, and are not logged.


class Front:
    """The ASGI application. It answers probes from the start; other requests wait for `open`."""

    def __init__(self, api_keys: tuple[str, ...]) -> None:
        self._keys, self._readers = [key.encode() for key in api_keys], Readers()
        self._site: Site | None = None
        self._opened = asyncio.Event()

    def open(self, site: Site) -> None:
        self._site = site
        self._opened.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, start = Call(scope, receive, send, self._readers), time.monotonic()
        path = scope["path"].rstrip("/")
        path = MODEL_PATH if path.startswith("/v1/models/") else path
        try:
            with call.held:
                await self._answer(call, path)
        except ClientDisconnect:
            call.has_left = True
        except asyncio.CancelledError:
            if not call.has_left:
                await call.fail(ApiError(503, "The server is stopping.", "server_stopping"))
        except Exception as error:
            refusal = ApiError.of(error)
            if refusal.status == 500:
                log.record_failure(error, id=call.id)
            await call.fail(refusal)
        if path not in _PROBES:
            self._account(call, path, time.monotonic() - start)

    async def _answer(self, call: Call, path: str) -> None:
        if path in (_LIVE, _READY):
            return await self._probe(call, path)
        method = "GET" if call.request.method == "HEAD" else call.request.method
        if path not in ROUTES:
            raise ApiError(404, f"Not Found: {method} {path[:200]}")
        if method != ROUTES[path][0]:
            raise ApiError(405, f"Method Not Allowed: {method} {path}")
        if path not in _PROBES:
            self._authorise(call)
        await self._opened.wait()
        site = self._site
        assert site is not None
        if method == "POST":
            await call.read_body(site.settings.max_body, site.room)
            site.room.places.check(1)  # before any work is spent on it
        await ROUTES[path][1](site, call)

    async def _probe(self, call: Call, path: str) -> None:
        status = "ok" if self._site else "loading"
        if self._site and time.monotonic() - self._site.service.last_turn > limits.STUCK_SECONDS:
            status = "stuck"
        passes = status == "ok" or (status == "loading" and path == _LIVE)
        await call.reply({"status": status}, 200 if passes else 503)

    def _authorise(self, call: Call) -> None:
        headers = call.request.headers
        if self._keys:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            sent = given.strip().encode("latin-1")
            matches = [secrets.compare_digest(sent, key) for key in self._keys]
            if scheme.lower() != "bearer" or not any(matches):
                message = "Send the server's API key, as `Authorization: Bearer KEY`."
                raise ApiError(401, message, "invalid_api_key")
            call.key = call.notes["key"] = matches.index(True) + 1
        elif "origin" in headers:
            # Loopback does not keep out a web page that is open on the same machine.
            raise ApiError(403, "Calls from a web page need a server with an API key.")

    def _account(self, call: Call, path: str, seconds: float) -> None:
        status, client = 499 if call.has_left else call.status, call.request.client
        log.record(
            "request",
            id=call.id,
            client=client and client.host,
            path=path if path in ROUTES else None,
            status=status,
            seconds=round(seconds, 4),
            **call.notes,
        )
        if self._site and call.request.method == "POST":
            self._site.metrics.requests.labels(status).inc()
            if "model" in call.notes:
                self._site.metrics.models.labels(call.notes["model"]).inc()
