"""Chat templates, rendered in Jinja's sandbox with the dialect that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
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
        try:
            self._template = jinja.from_string(text.chat_template, globals=text.special_tokens)
        except TemplateError as error:
            raise InputError(f"The model's chat template cannot be read: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise InputError('A chat is a list of messages, each with a "role" and a "content".')
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(f"The model's chat template refused the messages: {error}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
