"""What the endpoints that generate share: their options, the order, and its pieces coming back."""

import hashlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from lora_graph.runtime.api import ContextError, Prompt
from lora_graph.runtime.cache.prefixes import Reuse
from lora_graph.runtime.engine.options import Options, StopStrings
from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.server import limits
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.protocol import Ask, Items, Strict
from lora_graph.runtime.server.errors import blaming, invalid
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.server.work import Generate, Piece

_DEFAULT_TOKENS = 4096
_MOST_LISTED_IDS = 1024
Label = Annotated[str, Field(max_length=1024)]


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # Every answer is held to its schema, asked or not.
    definition: Json | None = Field(default=None, alias="schema")

    def constraint(self) -> Json:
        return {"json_schema": self.definition} if self.definition else {"json_object": True}


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema", "regex"]
    json_schema: JsonSchema | None = None
    regex: str | None = None

    def constraint(self) -> Json:
        if self.type in ("text", "json_object"):
            return {"json_object": True} if self.type == "json_object" else {}
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.constraint()
        if self.type == "regex" and self.regex is not None:
            return {"regex": self.regex}
        raise invalid(f"response_format of this type needs {self.type}.", "response_format")


class _StructuredOutputs(Strict):
    json_schema: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    json_object: bool = False


class _StreamOptions(Strict):
    include_usage: bool = False


class _Sampling(Strict):
    """The parameters that `Options` has under the same names."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0)
    logit_bias: dict[str, Any] | None = Field(default=None, max_length=_MOST_LISTED_IDS)
    stop: StopStrings | None = None
    stop_token_ids: Items[int] | None = Field(default=None, max_length=_MOST_LISTED_IDS)
    min_new_tokens: int | None = Field(default=None, alias="min_tokens", ge=0)
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationAsk(Ask, _Sampling):
    top_k: int | None = Field(default=None, ge=-1, le=2**31)
    regex: str | None = None
    guided_regex: str | None = None
    guided_json: Json | None = None
    structured_outputs: _StructuredOutputs | None = None
    cache_salt: Label = ""
    prompt_cache_key: Label = ""
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)

    def options(self, constraint: Json) -> Json:
        """The fields of `Options` that the client gave, with its endpoint's own `constraint`."""
        given = self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)
        given |= {} if self.top_k is None else {"top_k": max(self.top_k, 0)}
        older = [("regex", self.regex), ("regex", self.guided_regex)]
        older += [("json_schema", self.guided_json), *(self.structured_outputs or ())]  # type: ignore[list-item]
        constraints = [*constraint.items(), *(x for x in older if x[1] not in (None, False))]
        if len(constraints) > 1:
            raise invalid("Give one schema or regex for the answer, not two.", "response_format")
        return given | dict(constraints)

    def reuse(self, key: int) -> Reuse:
        """Only clients that share a label may reuse any start of each other's prompts."""
        labels = [self.cache_salt, self.prompt_cache_key]
        scope = hashlib.sha256(json.dumps([key, *labels]).encode()).hexdigest()
        return Reuse(scope=scope, anywhere=any(labels))


class ChoicesAsk(GenerationAsk):
    """What completions and chats both take."""

    max_tokens: int | None = Field(default=None, ge=0)
    n: int = Field(default=1, ge=1, le=limits.MOST_SEQUENCES)
    response_format: ResponseFormat | None = None

    def constraint(self) -> Json:
        return self.response_format.constraint() if self.response_format else {}


def make_order(
    site: Site,
    call: Call,
    ask: GenerationAsk,
    prompts: Sequence[Prompt],
    options: Json,
    *,
    param: str,
    max_tokens: int | None,
    default_tokens: int | None = None,
    choices: int = 1,
) -> Generate:
    """Tokenise and check, off the event loop. `param` names the prompts in a refusal."""
    model, adapter = site.model, site.adapter(call, ask.model)
    site.require(model.manifest.decoder, "generate text")
    if len(prompts) * choices > (most := min(site.room.places.size, limits.MOST_SEQUENCES)):
        raise invalid(f"A request may ask for at most {most} completions.", "n")
    least = 1 if max_tokens is None else max_tokens
    own = {"adapter": adapter and adapter.name, "max_new_tokens": min(least, 1)}
    checked, engine = Options.checked(**(model.sampling_defaults | options | own)), model.engine
    with blaming(param):
        prepared = [model.prepare(prompt, checked) for prompt in prompts]
        lengths = [len(model.prompts.opening(prompt)) for prompt in prepared]
        if (longest := max(lengths)) + least > engine.longest:
            limit = "model's context" if engine.longest == engine.context else "server's limit"
            raise ContextError(
                f"The prompt's {longest} tokens and {least} more do not fit the {limit} of "
                f"{engine.longest}. Shorten the prompt, or ask for fewer tokens."
            )
    settings = model.manifest.generation
    default_tokens = default_tokens or (settings and settings.max_new_tokens) or _DEFAULT_TOKENS
    wanted = default_tokens if max_tokens is None else max_tokens
    return Generate(
        prompts=prepared,
        new_tokens=[min(wanted, engine.longest - length) for length in lengths],
        choices=choices,
        options=checked,
        reuse=ask.reuse(call.key),
    )


class Generation:
    """An order's sequences. Pieces that the client has not yet read are merged as they come."""

    def __init__(self, site: Site, call: Call, order: Generate) -> None:
        self._site, self._call, self._order = site, call, order
        self.size, self._start = len(order.prompts) * order.choices, time.monotonic()
        self._unread: dict[int, Completion] = {}
        self._generated, self._running = [0] * self.size, self.size
        self.prompt_tokens, self.cached_tokens = sum(len(x.ids) for x in order.prompts), 0
        self._job = site.submit(call, order, self._take, self.size, _memory(order))
        site.metrics.prompt_tokens.inc(self.prompt_tokens)
        call.held.callback(self._account)

    @property
    def new_tokens(self) -> int:
        return sum(self._generated)

    async def started(self) -> Json:
        """Wait until the service has taken it. Returns the model that answers, for the reply."""
        await self._job.started()
        site, adapter = self._site, self._job.adapter
        return {"model": site.name(adapter), "system_fingerprint": site.fingerprint(adapter)}

    async def pieces(self) -> AsyncIterator[tuple[int, Completion]]:
        async for _ in self._job.changes():
            unread, self._unread = self._unread, {}
            for item in unread.items():
                yield item

    async def whole(self) -> list[Completion]:
        await self._job.finished()
        return [self._unread[choice] for choice in range(self.size)]

    def _take(self, piece: Piece) -> None:
        choice, completion, reused = piece
        metrics, elapsed = self._site.metrics, time.monotonic() - self._start
        if completion.tokens and not self._generated[choice]:
            metrics.first_token.observe(elapsed)
            if choice % self._order.choices == 0:
                self.cached_tokens += reused
                # Anyone can read the metrics. They would show a client that had sent guesses as
                # whole prompts which of them somebody else's prompt then began with.
                metrics.cached_tokens.inc(reused * self._order.reuse.anywhere)
        self._generated[choice] += len(completion.tokens)
        metrics.generated_tokens.inc(len(completion.tokens))
        if completion.finish_reason:
            self._running -= 1
            metrics.finished.labels(completion.finish_reason).inc()
            metrics.duration.observe(elapsed)
        self._unread.setdefault(choice, Completion()).extend(completion)

    def _account(self) -> None:
        self._call.notes |= {"prompt_tokens": self.prompt_tokens, "new_tokens": self.new_tokens}
        if self._running:
            self._site.metrics.finished.labels("cancelled").inc(self._running)


def _memory(order: Generate) -> int:
    """The most that the order and its reply can take, in bytes."""
    options, given = order.options, sum(len(prompt.ids) for prompt in order.prompts)
    scored = sum(order.new_tokens) + given * options.prompt_logprobs
    logprobs = 0 if options.logprobs is None else scored * (options.logprobs + 3)
    each = (given + sum(order.new_tokens)) * limits.TOKEN_SIZE + logprobs * limits.LOGPROB_SIZE
    return order.choices * each + len(options.model_dump_json()) * limits.PARSED_BYTE_SIZE
