"""Writes what a request allows as an answer, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from lora_graph.errors import InputError
from lora_graph.manifest.text import CALL_ID, CallFormat, ReplyFormat, Tags
from lora_graph.runtime.text.controls import Controls
from lora_graph.runtime.text.messages import SHORT_ID
from lora_graph.runtime.text.reply import Thinking
from lora_graph.runtime.text.tools import Json, Tool

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/[ \n]{1,2}/?"
# A model may lay JSON out as it was trained to, but cannot go on with white space for ever.
_JSON_SPACE = r" |\n[ \t]{0,32}"


class Lark:
    """A grammar in the making. Methods give expressions, and add the rules that those need."""

    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'd')}/"  # \d is 0 to 9, and not every script's digits.

    def json(self, schema: Json, lenient: bool = False) -> str:
        """If `lenient`, keywords that llguidance lacks are passed over, where else it refuses."""
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": lenient, "coerce_one_of": lenient}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def turn(self, form: ReplyFormat, thinking: Thinking, content: str, calls: str) -> str:
        """Reasoning, if the model may, and then `content` or `calls`; either may be empty."""
        content = content and f"{self._literal(form.answer)} {content}"
        if calls and form.answer and (first := self._pieces(form.answer.lstrip())[1:2]):
            calls = (
                rf"({self._literal(first[0])} /\w{{1,32}} /)? {calls}"  # See ReplyReader._header.
            )
        either = f"({' | '.join(filter(None, [content, calls]))})"
        if not form.reasoning or thinking == "over":
            return f"{_GAP} {either}" if calls else either
        opening, closing = form.reasoning
        thought = f"{self._until(closing.strip())} {_GAP}"
        if thinking == "begun":
            return f"{thought} {either}"
        return f"({self._until(opening, body='')} {thought} | {_GAP if calls else ''}) {either}"

    def calls(self, form: CallFormat, tools: Mapping[str, Tool], several: bool) -> str:
        return f"{self._literal(form.start)} {self._after_start(form, tools, several)}"

    def text_or_calls(self, form: CallFormat, tools: Mapping[str, Tool], several: bool) -> str:
        """Free text, in which the start of a call commits the model to a valid one."""
        if form.bare:
            return f"/\\s*[^\\s{re.escape(form.start[0])}](?s:.*)/"
        trigger = next(filter(None, self._pieces(form.start))).split()[0]
        rest = self._literal(form.start.removeprefix(trigger))
        calls = f"{self._until(trigger)} {rest} {self._after_start(form, tools, several)}"
        return f"({_ANY_TEXT} | {calls})"

    def _after_start(self, form: CallFormat, tools: Mapping[str, Tool], several: bool) -> str:
        named = [
            f"{self._literal(name + form.middle)} {self._arguments(form.tags, tool)}"
            for name, tool in tools.items()
        ]
        call = f"{self._rule(' | '.join(named))} {self._literal(form.close)}"
        more = f"({self._literal(form.next)} {call})*" if several and form.next else ""
        return f"{call} {more} {self._literal(form.end)}"

    def _arguments(self, tags: Tags | None, tool: Tool) -> str:
        required = tool.parameters.get("required") or []
        if not isinstance(required, list):
            raise InputError('The "required" of a tool\'s parameters must be a list of names.')
        if tags is None:
            # A tool has no use for arguments that it does not name.
            named = tool.parameters.keys() <= {"type"} or "properties" in tool.parameters
            closed = named and all(str(key) in tool.properties for key in required)
            schema = {"type": "object", "additionalProperties": not closed} | tool.parameters
            return self.json(schema, lenient=not tool.strict)
        arguments = []
        for key in dict.fromkeys([*tool.properties, *map(str, required)]):
            values = " | ".join(self._value(tags, tool, schema) for schema in tool.choices(key))
            one = f"{self._literal(tags.key_open + key + tags.key_close)} ({values})"
            arguments.append(one if key in required else f"({one})?")
        return " ".join(arguments)

    def _value(self, tags: Tags, tool: Tool, schema: Json) -> str:
        """One argument's value, with what closes it."""
        if schema.get("type") != "string":
            value = self.json(tool.standalone(schema), lenient=not tool.strict)
            if schema.get("type") == "boolean" and not schema.keys() & {"const", "enum"}:
                value = f'({value} | "True" | "False")'  # as many templates write them
            return f"{value} {self._literal(tags.value_close)}"
        if isinstance(
            listed := [schema["const"]] if "const" in schema else schema.get("enum"), list
        ):
            words = [word for word in listed if isinstance(word, str)]
            return " | ".join(self._literal(word + tags.value_close) for word in words)
        if tool.strict and "format" in schema:
            raise InputError(
                "This model writes a tool's strings without quotes, and there a strict tool's "
                '"format" cannot be held to. Give a "pattern" in its place.'
            )
        body = self.regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        if isinstance(pattern := schema.get("pattern"), str):  # A whole match is a match.
            body = f"({body} & {self.regex(pattern)})"
        return self._until(tags.value_close, body)

    def _until(self, marker: str, body: str = _ANY_TEXT) -> str:
        """`body`, up to the first `marker`. The lexer is greedy, so one terminal holds both."""
        text = self._pieces(marker)[0]
        terminal = f"{body} {self._literal(text)}".strip()
        first = self._rule(terminal, lazy=bool(text.strip()), terminal=True) if terminal else ""
        return f"{first} {self._literal(marker.removeprefix(text))}"

    def _literal(self, text: str) -> str:
        parts = []
        for at, piece in enumerate(self._pieces(text)):
            if at % 2:
                parts.append(f"<[{self._controls.ids[piece]}]>")
            elif piece:
                quoted = [
                    json.dumps(x, ensure_ascii=False) if x else "" for x in piece.split(CALL_ID)
                ]
                parts.append(f" /{SHORT_ID}/ ".join(quoted))
        return " ".join(parts)

    def _pieces(self, text: str) -> list[str]:
        """Text and control tokens in turn."""
        return self._controls.pattern.split(text)

    def _rule(self, body: str, lazy: bool = False, terminal: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        if terminal:
            self._rules.append(f"{name.upper()}: {body}")
        self._rules.append(f"{name}{'[lazy]' * lazy}: {name.upper() if terminal else body}")
        return name
