"""/tokenize, /detokenize and /tokenizer_info."""

from typing import Annotated, Any

from pydantic import Field

from lora_graph.manifest.text import Text
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.server import limits
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.about import longest_input
from lora_graph.runtime.server.endpoints.messages import Message, Tool, template_options
from lora_graph.runtime.server.endpoints.protocol import Ask, Items
from lora_graph.runtime.server.errors import blaming, invalid
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json, Lazy


class _TokenizeAsk(Ask):
    prompt: str | None = Field(default=None, max_length=limits.MOST_TOKENISED)
    add_special_tokens: bool = True
    messages: Items[Message] | None = Field(default=None, min_length=1)
    tools: Items[Tool] = Field(default_factory=list)
    chat_template_kwargs: Json = Field(default_factory=dict)
    return_token_strs: bool = False


class _DetokenizeAsk(Ask):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=limits.MOST_TOKENISED)
    skip_special_tokens: bool = False


async def tokenize(site: Site, call: Call) -> None:
    model = site.model

    def read(body: bytes) -> tuple[list[int], bool]:
        ask = _TokenizeAsk.parse(body)
        site.adapter(call, ask.model)
        if ask.prompt is not None and ask.messages is None:
            ids = model.tokenizer.encode(ask.prompt, add_special_tokens=ask.add_special_tokens)
            return ids, ask.return_token_strs
        if ask.prompt is not None or ask.messages is None:
            raise invalid("Give either prompt or messages.", "prompt")
        site.require(model.manifest.decoder, "read a chat")
        functions = [tool.function for tool in ask.tools]
        fields = template_options(functions, "auto", ask.chat_template_kwargs, None)
        with blaming("messages"):
            messages: Any = [message.plain() for message in ask.messages]
            return model.encode(messages, 0, Options.checked(**fields)), ask.return_token_strs

    ids, spelt = await call.understand(read)
    _hold(site, call, len(ids) * limits.TOKEN_SIZE)
    names = Lazy(model.tokenizer.token_text, ids) if spelt else None
    about = {"count": len(ids), "max_model_len": longest_input(site)}
    await call.reply(about | {"tokens": ids, "token_strs": names})


async def detokenize(site: Site, call: Call) -> None:
    tokenizer = site.model.tokenizer

    def read(body: bytes) -> str:
        ask = _DetokenizeAsk.parse(body)
        site.adapter(call, ask.model)
        if unknown := [token for token in set(ask.tokens) if not tokenizer.token_bytes(token)]:
            raise invalid(f"The tokenizer has no token {min(unknown)}.", "tokens")
        return tokenizer.decode(ask.tokens, ask.skip_special_tokens)

    text = await call.understand(read)
    _hold(site, call, 8 * len(text))
    await call.reply({"prompt": text})


async def tokenizer_info(site: Site, call: Call) -> None:
    """With this, lm-evaluation-harness needs no tokenizer of its own."""
    text = site.model.manifest.text or Text()
    await call.reply({**text.special_tokens, "chat_template": text.chat_template})


def _hold(site: Site, call: Call, memory: int) -> None:
    """A reply takes memory for as long as its client takes to read it."""
    call.held.enter_context(site.room.memory.holding(memory))
