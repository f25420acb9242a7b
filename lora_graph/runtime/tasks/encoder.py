"""Embedding, ranking and classifying: from texts to batches of like length, and to results."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lora_graph.errors import InputError, RankError
from lora_graph.manifest.bundle import TOKENIZER_FILE
from lora_graph.manifest.schema import Schema
from lora_graph.manifest.task import PROMPT_LENGTH, Activation, Task
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.engine.forward import MASK
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.inputs import as_array, check_input, check_inputs
from lora_graph.runtime.tasks.texts import TextReader, Texts

# Text, a pair of texts, or token ids with their special tokens.
Item = str | tuple[str, str] | Sequence[int] | np.ndarray
Forward = Callable[[Arrays, Sequence[str], Adapter | None], Arrays]

BATCH_TOKENS = 1024  # more would leave the processor's cache, and others would wait longer
_PADDING = 32  # Rows share a batch while that wastes no more tokens than a run's overhead costs.
_TYPES = "token_type_ids"
_CALLS = {"embed": "embeds", "rerank": "ranks", "classify": "classifies"}


class Encoded(Schema):
    """One input, checked. It is plain data, so one rank can send it to the others."""

    ids: list[int]
    type_ids: list[int] = []
    prompt_length: int = 0


class Encoder:
    """A kept adapter brings its own prompts, length, labels and activation."""

    def __init__(self, bundle: Bundle, forward: Forward) -> None:
        manifest = self._manifest = bundle.manifest
        assert manifest.task is not None
        self._task, self._forward, self._ids = manifest.task, forward, manifest.inputs[0]
        self._takes = {spec.name for spec in manifest.inputs}
        self._reader = manifest.text and TextReader(self._task, bundle.read(TOKENIZER_FILE))

    def embed(
        self,
        texts: Iterable[Item],
        adapter: Adapter | None,
        dimensions: int | None = None,
        normalize_embeddings: bool = False,
        **reading: Any,
    ) -> np.ndarray:
        self.require("embed")
        embeddings = self.shorten(self._all(texts, adapter, **reading), dimensions)
        return _unit(embeddings) if normalize_embeddings else embeddings

    def rerank(
        self, query: str, documents: Iterable[str], adapter: Adapter | None, **reading: Any
    ) -> np.ndarray:
        self.require("rerank", adapter)
        pairs = [(query, document) for document in _listed(documents)]
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise InputError("The query and each document must be a string.")
        return self.scores(self._all(pairs, adapter, **reading), adapter)

    def classify(
        self, texts: Iterable[Item], adapter: Adapter | None, **reading: Any
    ) -> list[dict[str, float]]:
        self.require("classify", adapter)
        rows = self.probabilities(self._all(texts, adapter, **reading), adapter)
        return [dict(zip(self.labels(adapter), row, strict=True)) for row in rows.tolist()]

    def require(self, call: str, adapter: Adapter | None = None) -> None:
        task = self._task_of(adapter)
        if call != task.kind and not (call == "classify" and task.labels):
            raise InputError(
                f"This model {_CALLS[task.kind]} text, so it cannot {call}. Call {task.kind}, or "
                f"export a model that {_CALLS[call]}."
            )

    def prepare(
        self,
        items: Iterable[Item],
        prompt_name: str | None = None,
        truncate: bool = True,
        max_length: int | None = None,
        *,
        prompt: str | None = None,
        adapter: Adapter | None = None,
        first_index: int = 0,  # what a refusal calls the first item
    ) -> list[Encoded]:
        """Each input's checked ids. Any thread may call this, and it runs no model."""
        task, listed = self._task_of(adapter), _listed(items)
        if max_length is not None and not (isinstance(max_length, int) and max_length > 0):
            raise InputError(f"The length to cut at is {max_length!r}; give a whole number over 0.")
        longest = self._manifest.max_sizes.get(str(self._ids.shape[1]))
        limit = min(filter(None, [max_length, task.max_length, longest]), default=None)
        texts = {index: own for index, item in enumerate(listed) if (own := _texts(item))}
        prompt = _prompt(task, prompt_name) if prompt is None else prompt
        # Without truncation, one token more shows that a text is too long.
        read = self._read(list(texts.values()), prompt, limit and limit + (not truncate))
        rows = dict(zip(texts, read, strict=True))
        return [
            self._checked(first_index + index, rows.get(index) or self._given(item), limit)
            for index, item in enumerate(listed)
        ]

    def batches(self, rows: Sequence[Encoded]) -> list[list[int]]:
        """The rows' indices, in groups that are each one bounded run."""
        most_rows = self._manifest.max_sizes.get(str(self._ids.shape[0]), sys.maxsize)
        allowed = _PADDING if MASK in self._takes else 0
        batches: list[list[int]] = []
        width = room = padding = 0
        for index in sorted(range(len(rows)), key=lambda index: -len(rows[index].ids)):
            length = len(rows[index].ids)
            room, padding = room - 1, padding + width - length
            if room < 1 or padding > allowed:
                width, room, padding = length, min(BATCH_TOKENS // length, most_rows), 0
                batches.append([])
            batches[-1].append(index)
        return batches

    def run(self, rows: Sequence[Encoded], adapter: Adapter | None = None) -> np.ndarray:
        """One batch's embeddings or logits. Under MPI, every rank makes this call."""
        shape, name = (len(rows), max(len(row.ids) for row in rows)), self._task.output
        ids = np.full(shape, self._task.pad_token)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row.ids)], mask[index, : len(row.ids)] = row.ids, 1
            types[index, : len(row.type_ids)] = row.type_ids
        lengths = np.array([row.prompt_length for row in rows])
        inputs = {self._ids.name: ids, MASK: mask, _TYPES: types, PROMPT_LENGTH: lengths}
        feeds = check_inputs(self._manifest, {k: v for k, v in inputs.items() if k in self._takes})
        results = self._forward(feeds, [name], adapter)[name].astype(np.float32)
        if not np.isfinite(results).all():
            raise RankError("The model's output is not finite. Check it with `lora-graph verify`.")
        return results

    def scores(self, logits: np.ndarray, adapter: Adapter | None = None) -> np.ndarray:
        return _activated(logits, self._task_of(adapter).score_activation)[:, 0]

    def probabilities(self, logits: np.ndarray, adapter: Adapter | None = None) -> np.ndarray:
        return _activated(logits, self._task_of(adapter).activation)

    def labels(self, adapter: Adapter | None = None) -> list[str]:
        return self._task_of(adapter).labels

    def shorten(self, embeddings: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Their first `dimensions`, still of length 1 if the model makes them so."""
        if dimensions is None:
            return embeddings
        if not (isinstance(dimensions, int) and 0 < dimensions <= embeddings.shape[1]):
            raise InputError(f"The dimensions must be from 1 to {embeddings.shape[1]}.")
        first = embeddings[:, :dimensions]
        return _unit(first) if self._task.steps[-1:] == ["Normalize()"] else first

    def _task_of(self, adapter: Adapter | None) -> Task:
        return (adapter and adapter.task) or self._task

    def _all(self, items: Iterable[Item], adapter: Adapter | None, **reading: Any) -> np.ndarray:
        rows = self.prepare(items, adapter=adapter, **reading)
        output = next(x for x in self._manifest.outputs if x.name == self._task.output)
        width = len(self.labels(adapter)) or int(output.shape[1])
        results = np.empty((len(rows), width), np.float32)
        for batch in self.batches(rows):
            results[batch] = self.run([rows[index] for index in batch], adapter)
        return results

    def _read(self, items: list[Texts], prompt: str, limit: int | None) -> list[Encoded]:
        if not items:
            return []
        if not self._reader:
            raise InputError("The bundle has no tokenizer, so each input must be token ids.")
        skipped = 0 if self._task.include_prompt else self._reader.prompt_length(prompt)
        prompted: Any = [(prompt + first, *rest) for first, *rest in items]
        return [
            Encoded(ids=x.ids, type_ids=x.type_ids * self._task.token_types, prompt_length=skipped)
            for x in self._reader.read(prompted, limit)
        ]

    def _given(self, item: Item) -> Encoded:
        ids = as_array("An input", item)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("An input is a string, a pair of strings or a list of token ids.")
        return Encoded(ids=ids.tolist())

    def _checked(self, index: int, row: Encoded, limit: int | None) -> Encoded:
        if not row.ids:
            raise InputError(f"Input {index} has no tokens. Give it at least one.")
        if limit and len(row.ids) > limit:
            raise InputError(f"Input {index} is longer than {limit} tokens. Shorten it.")
        check_input(self._ids, [row.ids], {})
        if refusal := self._manifest.refusal({str(self._ids.shape[1]): len(row.ids)}):
            raise InputError(f"Input {index}: {refusal}")
        return row


def _listed(items: Any) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError("Give a list of texts; for one text, a list of one.")
    return list(items)


def _texts(item: Any) -> Texts | None:
    match item:
        case str():
            return (item,)
        case [str(first), str(second)] | {"text": str(first), "text_pair": str(second)}:
            return first, second
    return None


def _prompt(task: Task, name: str | None) -> str:
    if name is not None and name not in task.prompts:
        raise InputError(
            f"The model has no prompt {name!r}; it has {', '.join(task.prompts) or 'none'}."
        )
    return task.prompts.get(name or task.default_prompt or "", "")


def _activated(logits: np.ndarray, activation: Activation) -> np.ndarray:
    match activation:
        case "softmax":
            weights = np.exp(logits - logits.max(1, keepdims=True))
            return weights / weights.sum(1, keepdims=True)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        case "tanh":
            return np.tanh(logits)
    return logits


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
