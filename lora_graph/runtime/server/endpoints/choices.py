"""The reply that completions and chats share: a list of choices, whole or in chunks."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.generation import Generation, GenerationAsk
from lora_graph.runtime.server.wire import Json


@dataclass
class Shape:
    """How an endpoint writes its choices. `content` gives the fields of its own."""

    id_prefix: str
    kind: str
    content: Callable[[int, Completion], Json]
    opening: Json | None = None  # the content of a stream's first chunk, for each choice


@dataclass
class Manner:
    """All that is kept of a request's body while it runs."""

    stream: bool
    include_usage: bool

    @classmethod
    def of(cls, ask: GenerationAsk) -> "Manner":
        return cls(ask.stream, ask.stream_options.include_usage)


async def reply_with_choices(
    call: Call, generation: Generation, shape: Shape, manner: Manner
) -> None:
    head = {"id": f"{shape.id_prefix}-{call.id}", "object": shape.kind, "created": int(time.time())}
    head |= await generation.started()

    def choice(index: int, piece: Completion) -> Json:
        return {"index": index, **shape.content(index, piece), "finish_reason": piece.finish_reason}

    if not manner.stream:
        choices = [choice(*item) for item in enumerate(await generation.whole())]
        return await call.reply(head | {"choices": choices, "usage": _usage(generation)})
    call.error_event = lambda error: ({"error": error.error}, "")
    for index in range(generation.size if shape.opening else 0):
        first = {"index": index, **(shape.opening or {}), "logprobs": None, "finish_reason": None}
        await call.event(head | {"choices": [first]})
    async for index, piece in generation.pieces():
        if _says_something(piece):
            await call.event(head | {"choices": [choice(index, piece)]})
    if manner.include_usage:
        await call.event(head | {"choices": [], "usage": _usage(generation)})
    await call.end_events()


def _says_something(piece: Completion) -> bool:
    words = piece.text or piece.reasoning or piece.tool_calls
    return bool(words or piece.logprobs or piece.finish_reason)


def _usage(generation: Generation) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.new_tokens,
        "total_tokens": generation.prompt_tokens + generation.new_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
