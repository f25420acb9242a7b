"""/v1/chat/completions."""

from typing import Any

from pydantic import Field

from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.choices import Manner, Shape, reply_with_choices
from lora_graph.runtime.server.endpoints.generation import ChoicesAsk, Generation, make_order
from lora_graph.runtime.server.endpoints.logprobs import as_entries
from lora_graph.runtime.server.endpoints.messages import Message, Tool, template_options
from lora_graph.runtime.server.endpoints.protocol import Items
from lora_graph.runtime.server.errors import invalid
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.server.work import Generate


class ChatAsk(ChoicesAsk):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default_factory=dict)
    reasoning_effort: str | None = None


async def chat(site: Site, call: Call) -> None:
    order, manner = await call.understand(lambda body: _read(site, call, body))

    def content(index: int, piece: Completion) -> Json:
        entries = as_entries(site.model.tokenizer, piece.logprobs)
        said = {"delta": _delta(piece)} if manner.stream else {"message": _message(piece)}
        return said | {"logprobs": {"content": entries} if piece.logprobs else None}

    kind = "chat.completion.chunk" if manner.stream else "chat.completion"
    shape = Shape("chatcmpl", kind, content, {"delta": {"role": "assistant", "content": ""}})
    await reply_with_choices(call, Generation(site, call, order), shape, manner)


def _read(site: Site, call: Call, body: bytes) -> tuple[Generate, Manner]:
    ask = ChatAsk.parse(body)
    if ask.top_logprobs and not ask.logprobs:
        raise invalid("top_logprobs needs logprobs: true.", "top_logprobs")
    functions = [tool.function for tool in ask.tools]
    options = ask.options(ask.constraint()) | template_options(
        functions, ask.tool_choice, ask.chat_template_kwargs, ask.reasoning_effort
    )
    options["logprobs"] = ask.top_logprobs if ask.logprobs else None
    options["parallel_tool_calls"] = ask.parallel_tool_calls
    most = ask.max_tokens if ask.max_completion_tokens is None else ask.max_completion_tokens
    messages = [message.plain() for message in ask.messages]
    order = make_order(
        site, call, ask, [messages], options, param="messages", max_tokens=most, choices=ask.n
    )
    return order, Manner.of(ask)


def _message(answer: Completion) -> Json:
    message = {"role": "assistant", **_delta(answer)}
    for tool_call in message.get("tool_calls", []):
        del tool_call["index"]
    return message | ({"content": None} if answer.tool_calls and not answer.text else {})


def _delta(piece: Completion) -> Json:
    delta: Json = {"content": piece.text}
    if piece.reasoning:  # Clients know it by one name or the other.
        delta["reasoning"] = delta["reasoning_content"] = piece.reasoning
    for tool_call in piece.tool_calls:
        part: Json = {"index": tool_call.index, "function": {"arguments": tool_call.arguments}}
        if tool_call.id:
            part |= {"id": tool_call.id, "type": "function"}
            part["function"] = {"name": tool_call.name, **part["function"]}
        delta.setdefault("tool_calls", []).append(part)
    return delta
