"""Chat templates, rendered in Jinja's sandbox with the dialect that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lora_graph.errors import InputError
from lora_graph.manifest.text import Text


class ChatTemplate:
    def __init__(self, text: Text) -> None:
        if text.chat_template is None:
            raise InputError(
                "The model has no chat template. Give it a plain prompt, or export it from a "
                "folder whose tokenizer has a template."
            )
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals["raise_exception"] = _raise_exception
        jinja.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._jinja = jinja
        self._sources = [source for source in (text.chat_template, text.tool_template) if source]
        try:
            self._templates = [
                jinja.from_string(source, globals=text.special_tokens)
                for source in self._sources or [""]
            ]
        except TemplateError as error:
            raise InputError(f"The model's chat template cannot be read: {error}") from error

    @cached_property
    def literals(self) -> str:
        """All the text that the template holds, as against its code."""
        trees = [self._jinja.parse(source) for source in self._sources]
        data = [node.data for tree in trees for node in tree.find_all(nodes.TemplateData)]
        constants = [node.value for tree in trees for node in tree.find_all(nodes.Const)]
        return "\0".join(text for text in (*data, *constants) if isinstance(text, str))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        given = {
            "documents": None,
            **(variables or {}),
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._templates[-1 if tools else 0].render(given)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"The model's chat template refused the messages: {error}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML. Templates give these arguments by place too."""
    return json.dumps(
        x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
