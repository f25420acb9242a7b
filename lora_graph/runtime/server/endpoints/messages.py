"""A conversation and its tools, as chats send them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lora_graph.runtime.server.endpoints.protocol import Items, Strict
from lora_graph.runtime.server.errors import invalid
from lora_graph.runtime.server.wire import Json


class _Part(Strict):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = ""
    refusal: str = ""
    logprobs: Any = None  # of an answer that is sent back

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and not fields.keys() & {"text", "refusal"}:
            raise ValueError("a part must be text, since images, audio and files are not served")
        return fields


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[_Part], BeforeValidator(_as_parts)]


def plain_content(parts: list[_Part]) -> str | list[Json]:
    texts = [part.text or part.refusal for part in parts]
    return [{"type": "text", "text": text} for text in texts] if texts[1:] else "".join(texts)


class _Called(Strict):
    name: str
    arguments: str


class _ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called
    index: int = Field(default=0, exclude=True)  # left there by clients that gathered a stream


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: Items[_ToolCall] = Field(default_factory=list)
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a message of the role {self.role} needs content")
        return self

    def plain(self) -> Json:
        content = self.refusal if self.content is None else plain_content(self.content)
        others = {
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [tool_call.model_dump() for tool_call in self.tool_calls],
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        return {"role": self.role, "content": content} | {k: v for k, v in others.items() if v}


class Function(Strict):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_tool(self) -> Json:
        named = self.model_dump(include=set(Function.model_fields), exclude_unset=True)
        return {"type": "function", "function": named}


class Tool(Strict):
    type: Literal["function"]
    function: Function


def template_options(
    tools: list[Function], choice: str | Json, variables: Json, effort: str | None
) -> Json:
    """The fields of `Options` that reach the chat template. `choice` is in a chat's form, or in
    that of a response, which is flat.
    """
    match choice:
        case "none" | "auto" | "required":
            pass
        case {"type": "function", "function": {"name": str(name)}} | {
            "type": "function",
            "name": str(name),
        }:
            choice = {"type": "function", "function": {"name": name}}
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}} | {
            "mode": "auto" | "required" as mode,
            "tools": list(allowed),
        }:
            names = set(map(_tool_name, allowed))
            tools, choice = [tool for tool in tools if tool.name in names], mode
        case _:
            message = "tool_choice must be none, auto, required, a function, or allowed tools."
            raise invalid(message, "tool_choice")
    if effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    options: Json = {"chat_template_kwargs": variables} if variables else {}
    if tools:
        return options | {"tools": [tool.as_tool() for tool in tools], "tool_choice": choice}
    if choice not in ("none", "auto"):
        raise invalid("tool_choice asks for a call, but there is no tool to call.", "tool_choice")
    return options


def _tool_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise invalid("Each allowed tool must name a function.", "tool_choice")
