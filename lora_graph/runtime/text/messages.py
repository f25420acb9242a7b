"""Messages as OpenAI's clients write them, put into the form that one template takes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash

from lora_graph.errors import InputError
from lora_graph.manifest.text import ChatFormat, ContentForm

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

SHORT_ID = "[a-zA-Z0-9]{9}"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def adapt(messages: Messages, form: ChatFormat) -> list[Message]:
    if not messages or not all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str)
        for message in messages
    ):
        raise InputError('A chat is a list of messages, each with a "role" and a "content".')
    return [_adapt(message, form) for message in messages]


def short_id(text: str) -> str:
    """An id for a tool call, in the form that the strictest templates demand."""
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))[:9]


def _adapt(given: Mapping[str, Any], form: ChatFormat) -> Message:
    # A template would print None, or take an empty list of calls for a call.
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, Sequence):
            raise InputError('A message\'s "tool_calls" must be a list.')
        message["tool_calls"] = [_call(call, form) for call in calls]
    if message["role"] == "developer" and "developer" not in form.content:
        message["role"] = "system"
    if "content" in message:
        takes = form.content.get(message["role"], form.content.get("user", "string"))
        message["content"] = _content(message["content"], takes)
    if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if "tool_call_id" in message:
        message["tool_call_id"] = _id(message["tool_call_id"], form)
    return message


def _content(content: Any, takes: ContentForm) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if takes == "parts" else content
    if not isinstance(content, list | tuple) or not any(_kind(part) for part in content):
        return "" if content == [] and takes == "string" else content  # such as a tool's result
    for part in content:
        if _kind(part) != "text" or not isinstance(part.get("text"), str):
            raise InputError(
                f"A message has a part of the type {_kind(part)!r:.40}, and a bundle reads only "
                'text. Give parts as {"type": "text", "text": "..."}.'
            )
    return "\n".join(part["text"] for part in content) if takes == "string" else content


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _call(call: Any, form: ChatFormat) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise InputError('A tool call is {"id": ..., "function": {"name": ..., "arguments": ...}}.')
    arguments: Any = function.get("arguments") or {}
    try:
        if form.arguments_as_text != isinstance(arguments, str):
            to_text = form.arguments_as_text
            arguments = (
                json.dumps(arguments, ensure_ascii=False) if to_text else json.loads(arguments)
            )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The arguments of the call of {function['name']!r:.80} are not JSON: {error}."
        ) from error
    own = {**function, "arguments": arguments}
    call = own if function is call else {**call, "function": own}
    return call | ({"id": _id(call["id"], form)} if "id" in call else {})


def _id(given: Any, form: ChatFormat) -> Any:
    fits = not form.short_ids or re.fullmatch(SHORT_ID, str(given))
    return given if fits else short_id(str(given))
