"""Learns a `ChatFormat` by rendering trial chats, and seeing what surrounds known words.

A format for tool calls counts only if other calls, once rendered, are read back as they were.
"""

import json
import re
from contextlib import suppress
from typing import Any

from lora_graph.errors import InputError
from lora_graph.manifest.text import CALL_ID, CallFormat, ChatFormat, ContentForm, ReplyFormat, Tags
from lora_graph.runtime.text.controls import SIGN, Controls, Signs, shared_start
from lora_graph.runtime.text.messages import Message, adapt
from lora_graph.runtime.text.reply import ReplyReader
from lora_graph.runtime.text.template import ChatTemplate
from lora_graph.runtime.text.tools import Json, by_name

_ASKED, _SAID, _THOUGHT, _PROBE = "Qzasked", "Qzsaid", "Qzthought", "Qzprobe"
_USER = {"role": "user", "content": _ASKED}
_NAMES, _IDS = ("qzfirst", "qzsecond"), ("qzid0qzid", "qzid1qzid", "qzid2qzid")
_WORDS = {"qzkeya": "qzvaluea", "qzkeyb": "qzvalueb"}
_HARD = {"qzkeya": 'a "b" {é}\n\\', "qzkeyb": "12", "qzkeyc": 3, "qzkeyd": [True, {"e": "f"}]}
_KINDS = {"qzkeya": "string", "qzkeyb": "string", "qzkeyc": "integer", "qzkeyd": "array"}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "Any."} for key, kind in _KINDS.items()},
    "required": [],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Any.", "parameters": _PARAMETERS},
    }
    for name in _NAMES
]
_LAST_TAG = re.compile(rf"({SIGN}|<[^<>]+>|\[[^][]+\])\s*$")
_CLOSING_TAG = re.compile(r"</[\w:]+>|\[/\w+\]")


def learn(template: ChatTemplate, controls: Controls) -> ChatFormat:
    return _Trials(template, controls).learn()


class _Trials:
    def __init__(self, template: ChatTemplate, controls: Controls) -> None:
        # With signs, no comparison of two texts can cut a token in two.
        self._template, self._signs, self._form = template, Signs(controls), ChatFormat()

    def learn(self) -> ChatFormat:
        form = self._form
        self._learn_content("user", [], [])
        self._learn_content("system", [], [_USER])
        self._learn_content("assistant", [_USER], [_USER])
        if "developer" in self._template.literals.split("\0"):
            self._learn_content("developer", [], [_USER])
        reply = self._reply_format()
        reply.calls = self._call_format(reply)
        if not reply.calls:
            form.arguments_as_text = True
            reply.calls = self._call_format(reply)
            form.arguments_as_text = reply.calls is not None
        long_id = _calling({})
        long_id["tool_calls"][0]["id"] = "call_with_a_long_id"
        form.short_ids = bool(reply.calls) and not self._turn(long_id, _TOOLS)
        self._learn_content("tool", [_USER, _calling({})], [], _TOOLS)
        form.reply = ReplyFormat.model_validate(self._signs.spell(reply.model_dump()))
        return form

    def _render(self, chat: list[Message], tools: Any = None, prompt: bool = False) -> str:
        """Empty if the template refuses the chat."""
        with suppress(InputError):
            text = self._template.render(adapt(chat, self._form), tools, None, prompt)
            return self._signs.write(text)
        return ""

    def _turn(self, answer: Message | None, tools: Any = None) -> str:
        """What follows the user's words: an assistant's turn, or the prompt for one."""
        chat = [_USER, {"role": "assistant"} | answer] if answer else [_USER]
        text = self._render(chat, tools, prompt=answer is None).partition(_ASKED)[2]
        return re.sub("|".join(_IDS), CALL_ID, text)

    def _learn_content(
        self, role: str, before: list[Message], after: list[Message], tools: Any = None
    ) -> None:
        message = {"role": role, "content": [{"type": "text", "text": _PROBE}]}
        message |= {"tool_call_id": _IDS[0], "name": _NAMES[0]} if role == "tool" else {}
        works: list[ContentForm] = []
        for form in ("string", "parts"):
            self._form.content[role] = form
            text = self._render([*before, message, *after], tools, prompt=True)
            # A template for strings may print a list of parts as it stands.
            if _PROBE in text and not re.search(rf"text\W*: *\W{_PROBE}", text):
                works.append(form)
        del self._form.content[role]
        if works:
            self._form.content[role] = works[0] if len(works) == 1 else "either"

    def _reply_format(self) -> ReplyFormat:
        prompt, plain = self._turn(None), self._turn({"content": _SAID})
        thoughtful = self._turn({"content": _SAID, "reasoning_content": _THOUGHT})
        before, found, after = thoughtful.partition(_THOUGHT)
        if not found or _SAID not in after:
            return ReplyFormat(reasoning=self._tags_in_content(prompt))
        opening = before[len(shared_start(prompt, plain, before)) :]
        if not opening.strip() and (tag := _LAST_TAG.search(before)):  # The prompt opens it.
            opening = tag[0]
        closing = after.partition(_SAID)[0]
        answer = plain[len(before) - len(opening) :].partition(_SAID)[0]
        if not (answer.strip() and closing.endswith(answer) and closing[: -len(answer)].strip()):
            answer = ""
        if not (opening.strip() and closing.strip()):
            return ReplyFormat()
        return ReplyFormat(reasoning=(opening, closing.removesuffix(answer)), answer=answer)

    def _tags_in_content(self, prompt: str) -> tuple[str, str] | None:
        """A template that never writes reasoning may open it, cut it from old turns, or name it."""
        last = _LAST_TAG.search(self._signs.spell(prompt))
        opened = [f"{last[1][0]}/{last[1][1:]}"] if last else []
        for closing in _CLOSING_TAG.findall("\0".join([*opened, self._template.literals])):
            opening = closing.replace("/", "", 1)
            old = {"role": "assistant", "content": f"{opening}{_THOUGHT}{closing}{_SAID}"}
            text = self._render([_USER, old, _USER], prompt=True)
            # A turn's header is in the old turn too, before its content.
            header = self._signs.write(opening) in self._turn({"content": _SAID})
            cut = _SAID in text and _THOUGHT not in text
            if cut or (closing in opened and not header) or "think" in closing.lower():
                return self._signs.write(opening), self._signs.write(closing)
        return None

    def _call_format(self, reply: ReplyFormat) -> CallFormat | None:
        # Every way in which the pieces can fail to be there means a format that we cannot read.
        with suppress(ValueError):
            form = self._one_call(reply)
            if self._reads_back(reply, form, _HARD) and self._reads_back(reply, form, {}):
                with suppress(ValueError):
                    several = self._with_next(reply, form)
                    if self._reads_back(reply, several, _HARD, {}, _WORDS):
                        return several
                return form
        return None

    def _one_call(self, reply: ReplyFormat) -> CallFormat:
        start, rest = self._written(reply, _WORDS).split(_NAMES[0])
        if not start.strip():
            raise ValueError
        middle, brace, after = rest.partition("{")
        with suppress(ValueError):
            arguments, length = json.JSONDecoder().raw_decode(brace + after)
            if arguments == _WORDS:
                return CallFormat(start=start, middle=middle, close=after[length - 1 :])
        first, key_close, between, _, last = re.split("|".join([*_WORDS, *_WORDS.values()]), rest)
        value_close = shared_start(between, last)
        key_open = between.removeprefix(value_close)
        if not first.endswith(key_open):
            raise ValueError
        tags = Tags(key_open=key_open, key_close=key_close, value_close=value_close)
        middle, close = first.removesuffix(key_open), last.removeprefix(value_close)
        return CallFormat(start=start, middle=middle, close=close, tags=tags)

    def _with_next(self, reply: ReplyFormat, form: CallFormat) -> CallFormat:
        one = self._written(reply, _WORDS).removesuffix(form.close)
        two, _ = self._written(reply, _WORDS, _WORDS).split(_NAMES[1])
        if not two.startswith(one):
            raise ValueError
        close = shared_start(between := two.removeprefix(one), form.close)
        rest = {"next": between.removeprefix(close), "end": form.close.removeprefix(close)}
        return form.model_copy(update={"close": close} | rest)

    def _written(self, reply: ReplyFormat, *arguments: Json) -> str:
        """Just the calls, as the template writes them."""
        prompt, plain = self._turn(None, _TOOLS), self._turn({"content": _SAID}, _TOOLS)
        text = self._turn(_calling(*arguments), _TOOLS)
        if _NAMES[0] not in text:  # Some templates write calls only where there is no content.
            text = self._turn(_calling(*arguments) | {"content": None}, _TOOLS)
        text = text[len(shared_start(prompt, plain, text)) :]
        if reply.reasoning:
            text = text.split(reply.reasoning[1].strip(), 1)[-1]
        return text.removesuffix(plain.partition(_SAID)[2]).strip()

    def _reads_back(self, reply: ReplyFormat, form: CallFormat, *arguments: Json) -> bool:
        spelt = self._signs.spell(ReplyFormat(calls=form).model_dump())
        reader = ReplyReader(ReplyFormat(**spelt), self._signs, tools=by_name(_TOOLS))
        read = reader.push(self._written(reply, *arguments).replace(CALL_ID, "other"), last=True)
        calls = [(call.name, json.loads(call.arguments)) for call in read.tool_calls]
        return not read.text and calls == [(_NAMES[i % 2], x) for i, x in enumerate(arguments)]


def _calling(*arguments: Json) -> Message:
    functions = [{"name": _NAMES[i % 2], "arguments": x} for i, x in enumerate(arguments)]
    calls = [{"id": _IDS[i], "type": "function", "function": x} for i, x in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}
