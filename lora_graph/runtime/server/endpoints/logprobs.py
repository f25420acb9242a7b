"""Log-probabilities, in the shape that chats give them and in that of completions."""

from collections.abc import Sequence
from functools import partial

from lora_graph.runtime.engine.sampling import Logprob
from lora_graph.runtime.server.wire import Json, Lazy
from lora_graph.runtime.text.tokenizer import Tokenizer

_LEAST = -9999.0  # JSON has no infinity, and this is what OpenAI writes.


def as_entries(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> Lazy:
    def entry(token: int, logprob: float) -> Json:
        spelt = tokenizer.token_bytes(token)
        text = spelt.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(spelt)}

    def with_top(chosen: Logprob) -> Json:
        top = [entry(*pair) for pair in chosen.top.items()]
        return entry(chosen.token, chosen.logprob) | {"top_logprobs": top}

    return Lazy(with_top, logprobs)


def as_columns(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    logprobs: Sequence[Logprob | None],
    offsets: Sequence[int],
) -> Json:
    """A prompt's first token has None for its log-probability."""
    name = partial(_name, tokenizer)

    def top(chosen: Logprob | None) -> Json | None:
        if chosen is None:
            return None
        named: Json = {}
        for token, logprob in (chosen.top | {chosen.token: chosen.logprob}).items():
            named.setdefault(name(token), max(logprob, _LEAST))
        return named

    return {
        "tokens": Lazy(name, tokens),
        "token_logprobs": Lazy(lambda x: x and max(x.logprob, _LEAST), logprobs),
        "top_logprobs": Lazy(top, logprobs),
        "text_offset": offsets,
    }


def _name(tokenizer: Tokenizer, token: int) -> str:
    """Its text, or for part of a character its bytes, as OpenAI spells them."""
    spelt = tokenizer.token_bytes(token)
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
