"""/v1/completions."""

from typing import Any, NamedTuple

from pydantic import Field

from lora_graph.runtime.engine.request import Completion
from lora_graph.runtime.engine.sampling import Logprob
from lora_graph.runtime.server import limits
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.choices import Manner, Shape, reply_with_choices
from lora_graph.runtime.server.endpoints.generation import ChoicesAsk, Generation, make_order
from lora_graph.runtime.server.endpoints.logprobs import as_columns
from lora_graph.runtime.server.endpoints.protocol import texts_or_ids
from lora_graph.runtime.server.errors import ApiError
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json
from lora_graph.runtime.server.work import Generate
from lora_graph.runtime.text.tokenizer import Tokenizer


class CompletionAsk(ChoicesAsk):
    prompt: Any
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: int = 1


class _Echo(NamedTuple):
    """What a choice starts with: its prompt, or nothing."""

    ids: list[int]
    text: str
    offsets: list[int]


_NO_ECHO = _Echo([], "", [])


async def complete(site: Site, call: Call) -> None:
    order, echoes, manner = await call.understand(lambda body: _read(site, call, body))
    tokenizer, begun = site.model.tokenizer, set[int]()

    def content(index: int, piece: Completion) -> Json:
        echo = echoes[index // order.choices]
        shift = len(echo.text)
        echo = _NO_ECHO if index in begun else echo
        begun.add(index)
        columns = None
        if order.options.logprobs is not None and (tokens := echo.ids + piece.tokens):
            logprobs: list[Logprob | None] = [None, *piece.prompt_logprobs] if echo.ids else []
            offsets = echo.offsets + [shift + offset for offset in piece.offsets]
            columns = as_columns(tokenizer, tokens, [*logprobs, *piece.logprobs], offsets)
        return {"text": echo.text + piece.text, "logprobs": columns}

    shape = Shape("cmpl", "text_completion", content)
    await reply_with_choices(call, Generation(site, call, order), shape, manner)


def _read(site: Site, call: Call, body: bytes) -> tuple[Generate, list[_Echo], Manner]:
    ask = CompletionAsk.parse(body)
    if ask.best_of not in (1, ask.n):
        message = "This server does not choose among completions. Leave best_of out, or make it n."
        raise ApiError(400, message, "unsupported_parameter", "best_of")
    scored = {"logprobs": ask.logprobs, "prompt_logprobs": ask.echo and ask.logprobs is not None}
    prompts = texts_or_ids(ask.prompt, "prompt", limits.MOST_SEQUENCES)
    order = make_order(
        site,
        call,
        ask,
        prompts,
        ask.options(ask.constraint()) | scored,
        param="prompt",
        max_tokens=ask.max_tokens,
        default_tokens=16,
        choices=ask.n,
    )
    echoes = [
        _echo(site.model.tokenizer, given, prompt.ids) if ask.echo else _NO_ECHO
        for given, prompt in zip(prompts, order.prompts, strict=True)
    ]
    return order, echoes, Manner.of(ask)


def _echo(tokenizer: Tokenizer, given: Any, ids: list[int]) -> _Echo:
    """A text comes back as it was sent, without the tokens that the tokenizer put before it."""
    text, offsets = tokenizer.spell(ids, skip_special_tokens=False)
    added = len(text) - len(given) if isinstance(given, str) and text.endswith(given) else 0
    return _Echo(ids, text[added:], [max(0, offset - added) for offset in offsets])
