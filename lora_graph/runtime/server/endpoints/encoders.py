"""/v1/embeddings, /v1/rerank and /classify."""

import base64
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.server import limits
from lora_graph.runtime.server.call import Call
from lora_graph.runtime.server.endpoints.protocol import Ask, Items, texts_or_ids
from lora_graph.runtime.server.errors import blaming, invalid
from lora_graph.runtime.server.site import Site
from lora_graph.runtime.server.wire import Json, Lazy
from lora_graph.runtime.server.work import Encode
from lora_graph.runtime.tasks.encoder import Item

_MOST_TOKENS = 1 << 20  # in all of a request's inputs
_READ_AT_ONCE = 32  # inputs, so that a request past that limit is refused before most are read


class _EncoderAsk(Ask):
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1 is the model's own length
    prompt_name: str | None = None


class _EmbeddingAsk(_EncoderAsk):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1)


class _ClassifyAsk(_EncoderAsk):
    input: Any


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class _RerankAsk(_EncoderAsk):
    query: str
    documents: Items[Annotated[str, BeforeValidator(_text_of)]] = Field(
        min_length=1, max_length=limits.MOST_INPUTS
    )
    top_n: int = Field(default=0, ge=0)  # 0 is all
    return_documents: bool = True


async def embed(site: Site, call: Call) -> None:
    def read(body: bytes) -> tuple[_EmbeddingAsk, Encode]:
        ask = _EmbeddingAsk.parse(body)
        items = texts_or_ids(ask.input, "input", limits.MOST_INPUTS)
        order = _make_order(site, call, ask, "embed", items, "input")
        with blaming("dimensions"):
            site.model.encoder.shorten(np.ones((1, _width(site, None))), ask.dimensions)
        return ask.model_copy(update={"input": None}), order

    def entry(index: int, row: np.ndarray) -> Json:
        row = site.model.encoder.shorten(row[None], ask.dimensions)[0].astype("<f4")
        packed = ask.encoding_format == "base64"
        embedding = base64.b64encode(row.data).decode() if packed else row.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    ask, order = await call.understand(read)
    rows, _, head = await _run(site, call, order, "embd")
    await call.reply(head | {"object": "list", "data": Lazy(entry, range(len(rows)), rows)})


async def rerank(site: Site, call: Call) -> None:
    def read(body: bytes) -> tuple[_RerankAsk, Encode, int]:
        ask = _RerankAsk.parse(body)
        pairs = [(ask.query, document) for document in ask.documents]
        return ask, _make_order(site, call, ask, "rerank", pairs, "documents"), len(body)

    def entry(index: int) -> Json:
        document = {"document": {"text": ask.documents[index]}} if ask.return_documents else {}
        return {"index": index, **document, "relevance_score": float(scores[index])}

    ask, order, size = await call.understand(read)
    rows, adapter, head = await _run(site, call, order, "rerank", 4 * size)
    scores = site.model.encoder.scores(np.stack(rows), adapter)
    best = np.argsort(-scores, kind="stable")[: ask.top_n or None].tolist()
    await call.reply(head | {"results": Lazy(entry, best)})


async def classify(site: Site, call: Call) -> None:
    def read(body: bytes) -> Encode:
        ask = _ClassifyAsk.parse(body)
        items = texts_or_ids(ask.input, "input", limits.MOST_INPUTS)
        return _make_order(site, call, ask, "classify", items, "input")

    def entry(index: int, row: np.ndarray) -> Json:
        own, labels = encoder.probabilities(row[None], adapter)[0], encoder.labels(adapter)
        label = labels[int(own.argmax())]
        return {"index": index, "label": label, "probs": own.tolist(), "num_classes": len(labels)}

    rows, adapter, head = await _run(site, call, await call.understand(read), "classify")
    encoder, data = site.model.encoder, Lazy(entry, range(len(rows)), rows)
    await call.reply(head | {"object": "list", "labels": encoder.labels(adapter), "data": data})


def _make_order(
    site: Site, call: Call, ask: _EncoderAsk, verb: str, items: Sequence[Item], param: str
) -> Encode:
    adapter = site.adapter(call, ask.model)
    site.require(site.model.manifest.task, f"{verb} text")
    encoder, cut = site.model.encoder, ask.truncate_prompt_tokens
    with blaming("model"):
        encoder.require(verb, adapter)
    order, tokens = Encode(rows=[], adapter=adapter.name if adapter else None), 0
    with blaming(param):
        for first in range(0, len(items), _READ_AT_ONCE):
            rows = encoder.prepare(
                items[first : first + _READ_AT_ONCE],
                ask.prompt_name,
                max_length=None if cut == -1 else cut,
                adapter=adapter,
                first_index=first,
            )
            order.rows += rows
            if (tokens := tokens + sum(len(row.ids) for row in rows)) > _MOST_TOKENS:
                raise invalid(f"A request may have at most {_MOST_TOKENS:,} tokens.", param)
    return order


def _width(site: Site, adapter: Adapter | None) -> int:
    manifest = site.model.manifest
    output = next(x for x in manifest.outputs if manifest.task and x.name == manifest.task.output)
    return len(site.model.encoder.labels(adapter)) or int(output.shape[1])


async def _run(
    site: Site, call: Call, order: Encode, id_prefix: str, held: int = 0
) -> tuple[list[np.ndarray], Adapter | None, Json]:
    """Each input's result, the adapter that gave them, and the fields that all replies have."""
    results: dict[int, np.ndarray] = {}
    tokens = call.notes["prompt_tokens"] = sum(len(row.ids) for row in order.rows)
    width = _width(site, site.models().get(order.adapter or ""))
    memory = held + tokens * limits.TOKEN_SIZE + len(order.rows) * (4 * width + limits.ROW_SIZE)
    job = site.submit(call, order, lambda result: results.update([result]), 1, memory)
    site.metrics.prompt_tokens.inc(tokens)
    await job.finished()
    head = {
        "id": f"{id_prefix}-{call.id}",
        "created": int(time.time()),
        "model": site.name(job.adapter),
        "system_fingerprint": site.fingerprint(job.adapter),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return [results[index] for index in range(len(results))], job.adapter, head
