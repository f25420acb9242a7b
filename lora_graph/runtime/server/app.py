"""The endpoints."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from lora_graph.errors import InputError
from lora_graph.runtime.api import ContextError
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.server.job import Job
from lora_graph.runtime.server.metrics import Metrics
from lora_graph.runtime.server.protocol import MOST_SEQUENCES, ApiError, Ask, ChatAsk, CompletionAsk
from lora_graph.runtime.server.replies import ChatReply, CompletionReply, Json
from lora_graph.runtime.server.service import Service

_BODY_SECONDS = 60
# A longer body is read on a thread, and one at a time, since tokenising it takes time and memory.
_SMALL_BODY = 16 << 10
_DEFAULT_TOKENS = {CompletionAsk: 16, ChatAsk: 4096}


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None
    max_queue: int
    max_body: int  # bytes


class Api:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service, self._settings, self._model = service, settings, service.model
        self._tokenizer, self._metrics = self._model.tokenizer, Metrics(service)
        kept = self._model.manifest.kept_adapters
        if settings.model_name in kept:
            raise InputError(
                f"The model and a kept adapter are both called {settings.model_name!r}. "
                "Give the model another name with --model-name."
            )
        self._adapters = {settings.model_name: None} | {name: name for name in kept}
        self._started = int(time.time())
        self._reader = ThreadPoolExecutor(1)
        self._watchers: set[asyncio.Task] = set()
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/metrics", self._scrape),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._one_model),
                Route("/v1/completions", self._complete, methods=["POST"]),
                Route("/v1/chat/completions", self._chat, methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], _error_response),
        )

    async def _health(self, request: Request) -> Response:
        about = self._model.manifest.model_dump(include={"export_id", "ranks", "precision"})
        return JSONResponse({"status": "ok", **about})

    async def _scrape(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": list(map(self._card, self._adapters))})

    async def _one_model(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse(self._card(self._known_name(request.path_params["name"])))

    async def _complete(self, request: Request) -> Response:
        return await self._counted(request, CompletionAsk, CompletionReply)

    async def _chat(self, request: Request) -> Response:
        return await self._counted(request, ChatAsk, ChatReply)

    async def _counted(
        self, request: Request, kind: type[Ask], shape: type[CompletionReply]
    ) -> Response:
        try:
            response = await self._generate(request, kind, shape)
        except ApiError as error:
            response = _error_response(request, error)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _generate(
        self, request: Request, kind: type[Ask], shape: type[CompletionReply]
    ) -> Response:
        self._authorise(request)
        body = await self._read_body(request)
        if len(body) <= _SMALL_BODY:
            ask, sequences = self._understand(body, kind)
        else:
            self._check_room(1)
            reading = self._reader.submit(self._understand, body, kind)
            ask, sequences = await asyncio.wrap_future(reading)
        self._check_room(len(sequences))
        job = Job(self._service, self._metrics, sequences, ask.n, chat=kind is ChatAsk)

        # The connection's next event is its end, whether the client left or has its answer.
        watcher = asyncio.ensure_future(request.receive())
        watcher.add_done_callback(lambda _: job.cancel())
        watcher.add_done_callback(self._watchers.discard)
        self._watchers.add(watcher)

        reply = shape(self._known_name(ask.model), self._model.manifest.export_id, self._tokenizer)
        if ask.stream:
            events = _events(job, reply, ask.stream_options.include_usage)
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        completions = [Completion() for _ in sequences]
        async for index, piece in job.pieces():
            completions[index].extend(piece)
        return JSONResponse(reply.whole(completions, job.usage()))

    def _authorise(self, request: Request) -> None:
        if key := self._settings.api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            matches = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "Send the server's API key, as `Authorization: Bearer KEY`."
                raise ApiError(401, message, "invalid_api_key")
        elif "origin" in request.headers:
            # Loopback does not keep out a web page that is open on the same machine.
            raise ApiError(403, "Calls from a web page need a server with an API key.")

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self._settings.max_body, bytearray()
        too_large = ApiError(413, f"The body is over {limit:,} bytes.", "request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect) as error:
            raise ApiError(408, f"The body did not arrive within {_BODY_SECONDS} s.") from error
        return bytes(body)

    def _check_room(self, count: int) -> None:
        room = self._model.engine.limits.max_batch + self._settings.max_queue
        if count > min(room, MOST_SEQUENCES):
            message = f"A request may ask for at most {min(room, MOST_SEQUENCES)} completions."
            raise ApiError(400, message, "invalid_value", "n")
        if self._service.load + count > room:
            message = f"The queue is full, at {self._settings.max_queue}. Try again shortly."
            raise ApiError(429, message, "queue_full")

    def _understand(
        self, body: bytes, kind: type[Ask]
    ) -> tuple[Ask, list[tuple[list[int], Options]]]:
        ask = kind.parse(body)
        adapter = self._adapters[self._known_name(ask.model)]
        prompts, limit = ask.prompts(), ask.token_limit()
        self._check_room(len(prompts) * ask.n)
        choices = [
            Options(
                **ask.model_dump(include={"temperature", "top_p", "stop", "ignore_eos"}),
                max_new_tokens=_DEFAULT_TOKENS[kind] if limit is None else limit,
                top_k=max(ask.top_k, 0),
                seed=None if ask.seed is None else ask.seed + choice,
                logprobs=ask.listed_logprobs(),
                adapter=adapter,
            )
            for choice in range(ask.n)
        ]
        try:
            encoded = [
                self._model.encode(prompt, 1 if limit is None else limit) for prompt in prompts
            ]
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
            param = "messages" if kind is ChatAsk else "prompt"
            raise ApiError(400, str(error), code, param) from error
        return ask, [(ids, options) for ids in encoded for options in choices]

    def _known_name(self, name: str | None) -> str:
        if name and name not in self._adapters:
            message = f"There is no model {name[:200]!r}. Choose from {', '.join(self._adapters)}."
            raise ApiError(404, message, "model_not_found", "model")
        return name or self._settings.model_name

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "lora-graph"}


async def _events(job: Job, reply: CompletionReply, include_usage: bool) -> AsyncIterator[str]:
    async def event(chunk: Json) -> str:
        await asyncio.sleep(0)  # Or a backlog would be written to a client that has left.
        return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n"

    try:
        for chunk in reply.opening(job.size):
            yield await event(chunk)
        async for index, piece in job.pieces():
            if piece.text or piece.logprobs or piece.finish_reason:
                yield await event(reply.chunk(index, piece))
        if include_usage:
            yield await event(reply.usage_chunk(job.usage()))
    except ApiError as error:
        yield await event(error.body)
    yield "data: [DONE]\n\n"


def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed. Its log has the cause.")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.body, error.status, headers)
