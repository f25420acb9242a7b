"""A chat's ids: rendered by the model's template, with what users and tools wrote kept as text."""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, takewhile
from typing import Any

from lora_graph.errors import InputError
from lora_graph.manifest.text import ChatFormat
from lora_graph.runtime.text.codec import Codec
from lora_graph.runtime.text.controls import Controls, shared_start
from lora_graph.runtime.text.learning import learn
from lora_graph.runtime.text.messages import Message, Messages, adapt
from lora_graph.runtime.text.reply import Thinking
from lora_graph.runtime.text.template import ChatTemplate
from lora_graph.runtime.text.tools import Json

_OPERATORS = ("system", "developer")


@dataclass
class Rendered:
    text: str
    foreign: list[int]  # A control token that holds one of these characters is not the template's.
    marks: list[int]  # the characters at which the definitions end, and the messages


class Chat:
    def __init__(self, codec: Codec, trusting: bool = False) -> None:
        self._codec, self._trusting, self._template = codec, trusting, ChatTemplate(codec.text)

    @cached_property
    def controls(self) -> Controls:
        """The special tokens, and the other added ones that the template writes, as <think>."""
        named, literals = self._codec.text.chat_control_tokens, self._template.literals
        written = {
            x.content: token
            for token, x in self._codec.added.items()
            if x.content in (literals if named is None else named)
            and x.content.strip()
            and not x.content.isidentifier()
        }
        return Controls({**self._codec.specials.ids, **written})

    @cached_property
    def format(self) -> ChatFormat:
        return self._codec.text.chat_format or learn(self._template, self.controls)

    def render(
        self,
        messages: Messages,
        tools: list[Json] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> Rendered:
        # Digits pass through any filter of a template's. With one 9, it cannot overlap itself.
        flag, context = f"9{secrets.randbits(60):020o}", (tools, variables)
        try:
            chat = adapt(messages, self.format)
            if not self._trusting:
                chat = [self._flagged(message, flag) for message in chat]
                context = self.controls.flag(context, flag)
        except RecursionError as error:
            raise InputError("A message is nested too deeply.") from error

        def render(chat: list[Message], prompt: bool) -> str:
            return self._template.render(chat, *context, prompt)

        try:
            flagged = render(chat, add_generation_prompt)
        except InputError as error:
            if all("content" in message for message in chat):
                raise InputError(str(error).replace(flag, "")) from error
            # Clients leave it out beside tool calls, and some templates insist on it.
            whole = [{**x, "content": x.get("content") or ""} for x in messages]
            return self.render(whole, tools, variables, add_generation_prompt)
        pieces = flagged.split(flag)
        marks = [len(start.replace(flag, "")) for start in self._starts(chat, flagged, render)]
        return Rendered("".join(pieces), list(accumulate(map(len, pieces[:-1]))), marks)

    def encode(self, rendered: Rendered) -> tuple[list[int], list[int]]:
        """The ids, and the marks as counts of them."""
        text, codec = rendered.text, self._codec
        ids, spans = codec.locate(text)
        ends = [end for _, end in spans]
        if forged := self._forged(rendered, ids, spans):
            ids, ends, at, spell_out = [], [], 0, cache(codec.spell_out)
            for start, end, token in [*forged, (len(text), len(text), None)]:
                more, spans = codec.locate(text[at:start], at > 0) if start > at else ([], [])
                spelt = [] if token is None else spell_out(text[start:end], token)
                ids += more + spelt
                ends += [at + span[1] for span in spans] + [end] * len(spelt)
                at = end
        return ids, sorted({bisect_right(ends, mark) for mark in rendered.marks} - {0})

    def thinking(self, text: str) -> Thinking:
        """Where a rendered prompt leaves the model's reasoning."""
        opening, closing = ("".join(x.split()) for x in self.format.reply.reasoning or ("", ""))
        end = "".join(text[-1024:].split())
        if end.endswith(opening + closing):
            return "over"
        return "begun" if end.endswith(opening) else "possible"

    def _flagged(self, message: Message, flag: str) -> Message:
        role = message["role"]
        if self._codec.text.sanitize_control_tokens or role not in (*_OPERATORS, "assistant"):
            return self.controls.flag(message, flag)
        # An answer may hold the model's own markers. But it may also quote a user, so it can open
        # no turn; and nor can a name, or a call's arguments.
        own = Controls({}) if role in _OPERATORS else self._framing
        return {
            key: (own if key == "content" else self.controls).flag(value, flag)
            for key, value in message.items()
        }

    @cached_property
    def _framing(self) -> Controls:
        """The tokens with which the template parts one turn from the next."""
        text = ""
        for roles in (["user", "assistant", "user"], ["system", "user"]):
            with suppress(InputError):
                chat = adapt([{"role": role, "content": "a"} for role in roles], self.format)
                text += self._template.render(chat, add_generation_prompt=False)
        reasoning = [x.strip() for x in self.format.reply.reasoning or ()]
        found = set(self.controls.pattern.findall(text)).difference(reasoning)
        return Controls({name: self.controls.ids[name] for name in found})

    def _starts(
        self, chat: list[Message], text: str, render: Callable[[list[Message], bool], str]
    ) -> list[str]:
        """The starts of `text` that a later chat may repeat. None ends inside a message."""
        starts, word = [], secrets.token_hex(8)
        with suppress(InputError):
            definitions = takewhile(lambda message: message["role"] in _OPERATORS, chat)
            [anyone] = adapt([{"role": "user", "content": word}], self.format)
            start, found, _ = render([*definitions, anyone], True).partition(word)
            # White space may share a token with the user's first word.
            starts += [start.rstrip()] if found and text.startswith(start.rstrip()) else []
        with suppress(InputError):
            starts.append(shared_start(render(chat, False), text))
        return starts

    def _forged(
        self, rendered: Rendered, ids: list[int], spans: list[tuple[int, int]]
    ) -> list[tuple[int, int, int | None]]:
        """Where the tokenizer found a control token that the template did not write."""
        forged: list[tuple[int, int, int | None]] = []
        unknown, foreign = self._codec.text.special_tokens.get("unk_token"), rendered.foreign
        for token, (start, end) in zip(ids, spans, strict=True):
            if (name := self.controls.spellings.get(token)) is None:
                continue
            if (at := rendered.text.find(name, start, end)) >= 0:  # It may take in white space.
                if bisect_left(foreign, at) < bisect_left(foreign, at + len(name)):
                    forged.append((at, at + len(name), token))
            elif self._codec.added[token].normalized and name != unknown and not self._trusting:
                forged.append((start, end, token))  # such as one in capitals, or in wide letters
        return forged
