"""From a prompt and its options to a request for the engine, in two steps.

`prepare` does all that can be refused, and gives plain data. So one rank can do it, on any thread,
and `request` then makes the same request on every rank.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.schema import Schema
from lora_graph.manifest.text import GenerationSettings, ReplyFormat
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.cache.prefixes import Reuse
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.processors import Shaping
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.inputs import as_array, check_inputs
from lora_graph.runtime.tasks.sources import memory_of, source_limit
from lora_graph.runtime.text.controls import Controls, Signs
from lora_graph.runtime.text.messages import Messages
from lora_graph.runtime.text.reply import ReplyReader, Thinking
from lora_graph.runtime.text.stream import TextStream
from lora_graph.runtime.text.tokenizer import Tokenizer
from lora_graph.runtime.text.tools import by_name

if TYPE_CHECKING:
    from lora_graph.runtime.engine.grammar import Grammars

# Text, token ids, or a chat.
Prompt = str | Sequence[int] | np.ndarray | Messages


class ContextError(InputError):
    """A prompt is too long for the model."""


class Prepared(Schema):
    """A checked prompt."""

    ids: list[int]
    marks: list[int] = []  # as in `Reuse`
    chat: bool = False  # An answer starts afresh, where a plain prompt is continued.
    thinking: Thinking = "over"
    grammar: str | None = None


class Prompts:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, engine: Engine) -> None:
        self._manifest, self._tokenizer, self._engine = manifest, tokenizer, engine
        self._decoder = decoder = engine.runner.decoder
        self._width = next(int(x.shape[-1]) for x in manifest.outputs if x.name == decoder.logits)

    def options(self, **given: Any) -> Options:
        """The model's own length of answer is the default. Its sampling is not."""
        settings = self._manifest.generation
        if settings and given.get("max_new_tokens") is None:
            given["max_new_tokens"] = settings.max_new_tokens
        return Options.checked(**given)

    def encode(self, prompt: Prompt, options: Options, new_tokens: int) -> Prepared:
        """Checked against the vocabulary, and for room in the context."""
        if _is_chat(prompt):
            prepared = self._encode_chat(prompt, options)
        elif options.tools:
            raise InputError("Tools go with a chat. Give the prompt as a list of messages.")
        elif isinstance(prompt, str):
            self._check_text_length(prompt)
            prepared = Prepared(ids=self._tokenizer.encode(prompt))
        else:
            ids = as_array("The prompt", prompt)
            if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
                raise InputError("A prompt is a string, a list of token ids or a list of messages.")
            prepared = Prepared(ids=ids.ravel().tolist())
        if not (length := len(prepared.ids)):
            raise InputError("The prompt is empty. Give it at least one token.")
        if self._manifest.encoder_decoder:
            if length > (most := source_limit(self._manifest)):
                raise ContextError(
                    f"The prompt has {length} tokens, and the encoder reads {most}. Shorten it."
                )
            if options.prompt_logprobs:
                raise InputError("An encoder reads this model's prompt, so it has no logprobs.")
            return prepared
        if length + new_tokens > self._engine.context:
            raise ContextError(
                f"The prompt's {length} tokens and {new_tokens} more do not fit the model's "
                f"context of {self._engine.context}. Shorten the prompt, or ask for fewer tokens."
            )
        check_inputs(self._manifest, {self._decoder.ids: [prepared.ids]})
        return prepared

    def prepare(self, prompt: Prompt, options: Options) -> Prepared:
        named = max([*options.logit_bias, *options.stop_token_ids], default=0)
        if named >= self._width:
            raise InputError(
                f"logit_bias or stop_token_ids names the token {named}, and the model's ids end "
                f"at {self._width - 1}."
            )
        prepared = self.encode(prompt, options, min(options.max_new_tokens, 1))
        length, memory = self._max_length(prepared, options), self._memory(prepared)
        self._engine.check_fit(Request(self.opening(prepared), options, length, memory=memory))
        if grammar := self._grammar(prepared, options):
            self._grammars.check(grammar)
            prepared.grammar = grammar
        return prepared

    def request(
        self,
        prepared: Prepared,
        options: Options,
        adapter: Adapter | None,
        text: bool,
        reuse: Reuse | None,
        family: Hashable,
    ) -> Request:
        ids, max_length = list(self.opening(prepared)), self._max_length(prepared, options)
        own = self._manifest.generation if options.use_generation_config else None
        settings = own or GenerationSettings()
        # Past a stop token, or cut at the model's stop string, an answer would break its grammar.
        ignores_eos = options.ignore_eos and not prepared.grammar
        stop = options.stop + ([] if prepared.grammar or ignores_eos else settings.stop_strings)
        stop_tokens = {*self._decoder.stop_tokens, *options.stop_token_ids}
        banned = self._call_token() if options.tools and not options.callable_tools else []
        shaping = Shaping(
            settings, options, ids, max_length, stop_tokens, banned=banned, source=prepared.ids
        )
        guide = self._grammars.guide(prepared.grammar, len(ids)) if prepared.grammar else None
        reuse = reuse or Reuse()
        return Request(
            ids,
            options,
            max_length,
            stop_tokens=set(options.stop_token_ids) if ignores_eos else stop_tokens,
            text=self._stream(prepared, options, stop) if text or stop or options.tools else None,
            adapter=adapter,
            processors=[shaping] if shaping.active else [],
            guide=guide,
            reuse=reuse.model_copy(update={"marks": [*reuse.marks, *prepared.marks]}),
            family=family,
            memory=self._memory(prepared),
        )

    def opening(self, prepared: Prepared) -> list[int]:
        """The tokens that the decoder starts from: the prompt, unless an encoder reads that."""
        settings = self._manifest.encoder_decoder
        return [settings.start] if settings else prepared.ids

    def _memory(self, prepared: Prepared) -> Memory | None:
        return memory_of(self._manifest, prepared.ids) if self._manifest.encoder_decoder else None

    def _max_length(self, prepared: Prepared, options: Options) -> int:
        return min(self._engine.context, len(self.opening(prepared)) + options.max_new_tokens)

    def _encode_chat(self, messages: Messages, options: Options) -> Prepared:
        chat = self._tokenizer.chat
        if options.tools and not chat.format.reply.calls:
            raise InputError(
                "The model's chat template writes no tool calls in a form that lora-graph can read "
                "back, so it takes no tools. Describe them in a message, and use a JSON schema."
            )
        rendered = chat.render(messages, options.tools, options.chat_template_kwargs)
        self._check_text_length(rendered.text)
        ids, marks = chat.encode(rendered)
        return Prepared(ids=ids, marks=marks, chat=True, thinking=chat.thinking(rendered.text))

    def _check_text_length(self, text: str) -> None:
        """A text far past the context is refused from its start, which saves time and memory."""
        manifest = self._manifest
        context = source_limit(manifest) if manifest.encoder_decoder else self._engine.longest
        start = text[: 16 * context]
        if len(start) < len(text) and len(self._tokenizer.encode(start)) > 2 * context:
            raise ContextError(
                f"The prompt has over twice the model's context of {context} tokens. Shorten it."
            )

    def _grammar(self, prepared: Prepared, options: Options) -> str | None:
        """Free to call a tool or not, a model writes as it was trained, unless a tool is strict."""
        tools = by_name(options.callable_tools)
        schema = {"type": "object"} if options.json_object else options.json_schema
        shaped = schema is not None or options.regex is not None
        if not (shaped or options.must_call or any(tool.strict for tool in tools.values())):
            return None
        from lora_graph.runtime.text.lark import Lark

        lark, form, content, calls = Lark(self._controls), self._form(prepared), "", ""
        if form.calls and tools:
            arguments = form.calls, tools, _allows_several(options)
            calls = lark.calls(*arguments)
            content = "" if shaped or options.must_call else lark.text_or_calls(*arguments)
        if shaped and not options.must_call:
            content = lark.regex(options.regex or "") if schema is None else lark.json(schema)
        return lark.grammar(lark.turn(form, prepared.thinking, content, calls))

    def _stream(self, prepared: Prepared, options: Options, stop: list[str]) -> TextStream:
        tokenizer, skip = self._tokenizer, options.skip_special_tokens
        controls = self._controls if prepared.chat else tokenizer.specials
        signs = Signs(controls, tokenizer.specials.spellings if skip else ())
        tools = by_name(options.callable_tools)
        reader = ReplyReader(
            self._form(prepared),
            signs,
            prepared.thinking,
            tools,
            one_call=not _allows_several(options),
            salt=f"{options.seed} {prepared.ids}" if tools else "",
        )
        context = [] if prepared.chat or self._manifest.encoder_decoder else prepared.ids
        if prepared.grammar:  # It counts the space that decoders drop at the start of a text.
            context = tokenizer.encode("a", add_special_tokens=False)
        return TextStream(tokenizer, context, stop, skip, signs, reader)

    def _form(self, prepared: Prepared) -> ReplyFormat:
        return self._tokenizer.chat.format.reply if prepared.chat else ReplyFormat()

    def _call_token(self) -> list[int]:
        """The token that starts a call, if the model has one."""
        calls = self._tokenizer.chat.format.reply.calls
        found = self._controls.pattern.match(calls.start if calls else "")
        return [self._controls.ids[found[0]]] if found else []

    @cached_property
    def _controls(self) -> Controls:
        tokenizer = self._tokenizer
        return tokenizer.chat.controls if tokenizer.text.chat_template else tokenizer.specials

    @cached_property
    def _grammars(self) -> "Grammars":
        from lora_graph.runtime.engine.grammar import Grammars  # Most requests need no llguidance.

        if self._manifest.text is None:
            raise InputError("The bundle has no tokenizer, so it cannot follow a schema or regex.")
        return Grammars(self._tokenizer, self._controls, self._decoder.stop_tokens, self._width)


def _allows_several(options: Options) -> bool:
    return options.parallel_tool_calls and isinstance(options.tool_choice, str)


def _is_chat(prompt: Prompt) -> TypeGuard[Messages]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
