"""Parts an answer into reasoning, content and tool calls as its text arrives, by a `ReplyFormat`.

Markers match whatever their white space, since models do not keep to their template's.
"""

import ast
import json
import re
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from lora_graph.manifest.text import CALL_ID, CallFormat, ReplyFormat, Tags
from lora_graph.runtime.text.controls import Signs
from lora_graph.runtime.text.messages import short_id
from lora_graph.runtime.text.tools import NAME, Tool

# Where a prompt leaves the model's reasoning.
Thinking = Literal["possible", "begun", "over"]

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]  # It yields to wait for more text.
_SPACE, _NAME = re.compile(r"\s*"), re.compile(f"{NAME}*")
_NO, _PERHAPS = 0, -1


@dataclass
class ToolCall:
    """In a stream, only a call's first piece has its `id` and `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON text


@dataclass(kw_only=True)
class Reply:
    text: str = ""  # without the stop token or stop string
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def add(self, piece: "Reply") -> None:
        self.text += piece.text
        self.reasoning += piece.reasoning
        for call in piece.tool_calls:
            if self.tool_calls and self.tool_calls[-1].index == call.index:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls.append(ToolCall(call.index, call.id, call.name, call.arguments))


class ReplyReader:
    def __init__(
        self,
        form: ReplyFormat,
        signs: Signs,
        thinking: Thinking = "possible",
        tools: Mapping[str, Tool] | None = None,
        *,
        one_call: bool = False,
        salt: str = "",
    ) -> None:
        """Text comes with `signs` for control tokens. Calls' ids are hashed from `salt`."""
        self._form = ReplyFormat.model_validate(signs.write(form.model_dump()))
        self._spell, self._tools = signs.spell, tools or {}
        self._one_call, self._salt = one_call, salt
        self.calls = 0
        self.done = False  # The turn can hold no more.
        self._text = self._marker = ""  # what is still unread; the last marker, as it was written
        self._ended, self._news = False, Reply()
        self._reading = self._read(thinking)

    def push(self, text: str, last: bool = False) -> Reply:
        self._text, self._ended = self._text + text, last
        next(self._reading, None)
        news, self._news = self._news, Reply()
        return news

    def _read(self, thinking: Thinking) -> _Reading[None]:
        form, calls = self._form, self._form.calls if self._tools else None
        if form.reasoning and thinking != "over":
            opening, closing = form.reasoning
            if thinking == "begun" or (yield from self._starts(opening)):
                yield from self._run(_SPACE)
                yield from self._until(self._reason, closing)
                yield from self._run(_SPACE)
        if form.answer and not (yield from self._starts(form.answer)) and calls:
            yield from self._header(calls)
        while calls and not self.done:
            find = self._starts(calls.start) if calls.bare else self._until(self._say, calls.start)
            if not (yield from find):
                break
            if not (yield from self._calls(calls)) and calls.bare:
                break
        if not self.done:
            yield from self._until(self._say)

    def _header(self, calls: CallFormat) -> _Reading[None]:
        """Where content has a header, a call's may begin alike and name the tool further on."""
        if self._text.lstrip()[:1] == self._form.answer.lstrip()[0]:
            header: list[str] = []
            found = yield from self._until(header.append, calls.start, self._form.answer)
            self._say("" if found else "".join(header))
            self._text = self._marker * (found == calls.start) + self._text

    def _calls(self, form: CallFormat) -> _Reading[bool]:
        """What follows `start`. One that names no tool of the request's is content."""
        close = form.close.rpartition(CALL_ID)[2].lstrip('"')
        while True:
            opening = self._marker + (yield from self._run(_SPACE))
            name = yield from self._run(_NAME)
            if name not in self._tools or not self._text:
                self._say(opening + name)
                return False
            call = ToolCall(self.calls, short_id(f"{self._salt} {self.calls} {name}"), name)
            self._news.tool_calls.append(call)
            self.calls += 1
            if form.tags:
                yield from self._tagged(self._tools[name], form.middle, form.tags, close)
            elif (yield from self._until(_drop, "{", close)) == "{":
                yield from self._json()
                if close.strip():
                    yield from self._until(_drop, close)
            else:
                self._argue("{}" if self._marker else "")
            self.done = self._one_call or form.next is None
            if self.done or (yield from self._starts(form.next or "", form.end)) != form.next:
                if not self.done:
                    yield from self._run(_SPACE)
                return True

    def _json(self) -> _Reading[None]:
        """The rest of an object, whose brace has been read."""
        self._argue("{")
        depth, quoted, escaped = 1, False, False
        while True:
            for at, letter in enumerate(self._text):
                quoted ^= letter == '"' and not escaped
                escaped = quoted and letter == "\\" and not escaped
                depth += 0 if quoted else (letter == "{") - (letter == "}")
                if not depth:
                    self._argue(self._spell(self._take(at + 1)))
                    return
            self._argue(self._spell(self._take(len(self._text))))
            if self._ended:
                return
            yield

    def _tagged(self, tool: Tool, middle: str, tags: Tags, close: str) -> _Reading[None]:
        yield from self._starts(middle)
        self._argue("{")
        comma = ""
        while (yield from self._until(_drop, tags.key_open, close)) == tags.key_open:
            letters: list[str] = []
            if not (yield from self._until(letters.append, tags.key_close)):
                return
            key = self._spell("".join(letters).strip())
            self._argue(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            comma = ", "
            if not (yield from self._value({str(x.get("type")) for x in tool.choices(key)}, tags)):
                return
        self._argue("}")

    def _value(self, kinds: set[str], tags: Tags) -> _Reading[bool]:
        """A string is passed on as it comes. Any other value must first be whole."""
        padding = tags.key_close[len(tags.key_close.rstrip()) :]
        while len(self._text) < len(padding) and not self._ended:
            yield
        self._text = self._text.removeprefix(padding)
        pieces: list[str] = []
        streams = kinds == {"string"}
        keep = self._quote if streams else pieces.append
        self._argue('"' * streams)
        if not (yield from self._until(keep, tags.value_close)):
            return False
        keep(_indent(self._marker).removesuffix(_indent(tags.value_close)))
        self._argue('"' if streams else _as_json(self._spell("".join(pieces)), kinds))
        return True

    def _starts(self, *markers: str) -> _Reading[str | None]:
        """Read whichever of `markers` comes next, if one does."""
        while True:
            marker, end = self._match(0, markers)
            if end != _PERHAPS:
                self._marker = self._take(end)
                return marker
            yield

    def _until(self, keep: Callable[[str], None], *markers: str) -> _Reading[str | None]:
        """Read through the first of `markers`, and `keep` what comes before it."""
        while True:
            at, marker, end = 0 if markers else len(self._text), None, _NO
            while at < len(self._text):
                marker, end = self._match(at, markers)
                if end != _NO:
                    break
                at = _skip(self._text, at) + 1
            keep(self._take(at))
            if marker or self._ended:
                self._marker = self._take(end - at if marker else 0)
                return marker
            yield

    def _run(self, pattern: re.Pattern[str]) -> _Reading[str]:
        while (end := _skip(self._text, 0, pattern)) == len(self._text) and not self._ended:
            yield
        return self._take(end)

    def _match(self, start: int, markers: tuple[str, ...]) -> tuple[str | None, int]:
        """The marker that stands at `start` and its end; or whether more text could make one."""
        result = _NO
        for marker in filter(str.strip, markers):
            at = start
            for letter in "".join(marker.split()):
                at = _skip(self._text, at)
                if self._text[at : at + 1] != letter:
                    result = _PERHAPS if at == len(self._text) and not self._ended else result
                    break
                at += 1
            else:
                return marker, at
        return None, result

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _say(self, text: str) -> None:
        self._news.text += self._spell(text)

    def _reason(self, text: str) -> None:
        self._news.reasoning += self._spell(text)

    def _argue(self, text: str) -> None:
        if text:
            self._news.add(Reply(tool_calls=[ToolCall(self.calls - 1, arguments=text)]))

    def _quote(self, text: str) -> None:
        self._argue(json.dumps(self._spell(text), ensure_ascii=False)[1:-1])


def _as_json(text: str, kinds: set[str]) -> str:
    """Templates write a value that is no string as JSON, or as Python does."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            names = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}}
            names |= {list: {"array"}, dict: {"object"}, type(None): {"null"}}
            if "string" not in kinds or kinds & names.get(type(value), set()):
                written = json.dumps(value, ensure_ascii=False, allow_nan=False)
                return written.encode().decode()  # An escape may have made a lone surrogate.
    return json.dumps(text, ensure_ascii=False)


def _skip(text: str, at: int, pattern: re.Pattern[str] = _SPACE) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _indent(text: str) -> str:
    return text[: _skip(text, 0)]


def _drop(_: str) -> None:
    pass
