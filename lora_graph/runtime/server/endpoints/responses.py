"""/v1/responses, with no state: each request brings its whole conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.generation import (
    Generation,
    GenerationAsk,
    JsonSchema,
    make_order,
)
from lora_graph.runtime.server.endpoints.messages import (
    Content,
    Function,
    plain_content,
    template_options,
)
from lora_graph.runtime.server.endpoints.protocol import Items, Strict
from lora_graph.runtime.server.endpoints.response_events import ResponseEvents
from lora_graph.runtime.server.errors import ApiError
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.server.work import Generate

_Short = Annotated[str, Field(max_length=512)]


class _Item(Strict):
    id: str = ""
    status: str = ""


class _Said(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Thought(Strict):
    type: str
    text: str


class _Reasoning(_Item):
    type: Literal["reasoning"]
    summary: Items[_Thought] = Field(default_factory=list)
    content: Items[_Thought] = Field(default_factory=list)
    encrypted_content: str = ""


class _FunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str = ""
    output: Content


def _kind(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_AnyItem = Annotated[
    Annotated[_Said, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_FunctionOutput, Tag("function_call_output")],
    Discriminator(_kind),
]


class _Tool(Function):
    type: Literal["function"]


class _Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Strict):
    format: _Format = Field(default_factory=_Format)


class _Effort(Strict):
    effort: _Short | None = None
    # Hints: the reasoning itself is given, and no summary of it.
    summary: _Short | None = None
    generate_summary: _Short | None = None
    context: _Short | None = None
    mode: _Short | None = None
    experimental: Any = Field(default=None, exclude=True)


class ResponseAsk(GenerationAsk):
    input: Annotated[Items[_AnyItem], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=0)
    text: _Text = Field(default_factory=_Text)
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = Field(default_factory=_Effort)
    chat_template_kwargs: Json = Field(default_factory=dict)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0, le=20)
    metadata: dict[_Short, _Short] = Field(default_factory=dict, max_length=16)
    previous_response_id: Any = None
    conversation: Any = None


async def respond(site: Site, call: Call) -> None:
    order, repeated, stream, size = await call.understand(lambda body: _read(site, call, body))
    call.held.enter_context(site.room.memory.holding(size))
    generation = Generation(site, call, order)
    events = ResponseEvents(call.id, repeated | await generation.started(), site.model.tokenizer)

    async def send(batch: list[Json]) -> None:
        for event in batch if stream else ():
            await call.event(event, event["type"])

    if stream:
        call.error_event = lambda error: (events.failed(error), "response.failed")
    await send(events.opening())
    async for _, piece in generation.pieces():
        await send(events.take(piece))
    await send(events.closing(generation))
    await (call.end_events(marker=False) if stream else call.reply(events.response))


def _read(site: Site, call: Call, body: bytes) -> tuple[Generate, Json, bool, int]:
    """The order, the parameters that the reply repeats, whether to stream, and the body's size."""
    ask = ResponseAsk.parse(body)
    for name in ("previous_response_id", "conversation"):
        if getattr(ask, name) is not None:
            message = "This server stores no responses. Send the whole conversation as input."
            raise ApiError(400, message, "unsupported_parameter", name)
    wanted = ask.text.format
    options = ask.options({} if wanted.type == "text" else wanted.constraint())
    options |= template_options(
        list(ask.tools), ask.tool_choice, ask.chat_template_kwargs, ask.reasoning.effort
    )
    scored = ask.top_logprobs or "message.output_text.logprobs" in ask.include
    options["logprobs"] = ask.top_logprobs if scored else None
    options["parallel_tool_calls"] = ask.parallel_tool_calls
    order = make_order(
        site, call, ask, [_messages(ask)], options, param="input", max_tokens=ask.max_output_tokens
    )
    names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
    repeated = ask.model_dump(include=names | {"tool_choice", "tools", "top_logprobs"})
    repeated |= order.options.model_dump(include={"temperature", "top_p"})
    shown = wanted.model_dump(by_alias=True, exclude_unset=True) | {"type": wanted.type}
    return order, repeated | {"text": {"format": shown}}, ask.stream, len(body)


def _messages(ask: ResponseAsk) -> list[Json]:
    """As a chat has them: an answer's reasoning, text and calls are one message."""
    messages: list[Json] = []
    if ask.instructions:
        messages.append({"role": "system", "content": ask.instructions})

    def answer(*lacking: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(name) for name in lacking):
            messages.append({"role": "assistant", "content": None})
        return messages[-1]

    for item in ask.input:
        match item:
            case _Reasoning():
                thought = "\n".join(part.text for part in item.content or item.summary)
                answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            case _Said(role="assistant"):
                answer("content")["content"] = plain_content(item.content)
            case _Said():
                messages.append({"role": item.role, "content": plain_content(item.content)})
            case _FunctionCall():
                function = {"name": item.name, "arguments": item.arguments}
                tool_call = {"id": item.call_id, "type": "function", "function": function}
                answer().setdefault("tool_calls", []).append(tool_call)
            case _FunctionOutput():
                content = plain_content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
    return messages
