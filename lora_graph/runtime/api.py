"""A loaded bundle: the calls that users make."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from lora_graph.errors import InputError, LoraGraphError, RankError
from lora_graph.manifest.graphs import Entry
from lora_graph.manifest.text import GenerationSettings
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.cache.prefixes import Reuse
from lora_graph.runtime.engine.engine import Engine
from lora_graph.runtime.engine.forward import check_batch, forward
from lora_graph.runtime.engine.options import Options
from lora_graph.runtime.engine.request import Completion, Request
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.execute.ranks import Ranks
from lora_graph.runtime.inputs import check_inputs
from lora_graph.runtime.prompts import ContextError, Prepared, Prompt, Prompts
from lora_graph.runtime.tasks.encoder import Encoder, Item
from lora_graph.runtime.tasks.sources import take_sources
from lora_graph.runtime.tasks.transcription import Transcription
from lora_graph.runtime.text.tokenizer import Tokenizer

__all__ = ["ContextError", "Model", "Prompt"]


class Model:
    """A loaded bundle. Threads may share it; their prompts then run as one batch."""

    def __init__(
        self,
        bundle: Bundle,
        runner: Runner,
        engine: Engine | None,
        open_ranks: Callable[[Bundle, Entry], Ranks],
        trust_special_tokens: bool = False,
    ) -> None:
        self.bundle, self.manifest, self.transport = bundle, bundle.manifest, runner.transport
        self._runner: Runner | None = runner
        self._engine, self._open_ranks = engine, open_ranks
        self._lock, self._turnstile = threading.RLock(), threading.Lock()
        self.tokenizer = Tokenizer.of(bundle, trust_special_tokens)
        self._prompts = engine and Prompts(self.manifest, self.tokenizer, engine)
        self.adapters = _open_adapters(bundle, runner)
        self._encoder = Encoder(bundle, self._forward) if self.manifest.task else None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise InputError("The model is closed. Load the bundle again.")
        return self._runner

    @property
    def engine(self) -> Engine:
        if self.runner and self._engine is None:
            raise InputError(
                f"{self.bundle.path} does not map token ids to next-token logits, so it cannot "
                "generate. Call it with `lora_graph.runtime.load(bundle).run(inputs)`."
            )
        assert self._engine is not None
        return self._engine

    @property
    def prompts(self) -> Prompts:
        assert self.engine and self._prompts
        return self._prompts

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Options that sample as the model's generation_config.json says."""
        return (self.manifest.generation or GenerationSettings()).sampling

    @property
    def encoder(self) -> Encoder:
        if self._encoder is None:
            raise InputError(
                f"{self.bundle.path} does not embed, rank or classify text. Export a "
                "sentence-transformers model or a sequence classifier."
            )
        return self._encoder

    def embed(
        self, texts: Iterable[Item], adapter: str | None = None, **options: Any
    ) -> np.ndarray:
        """[texts, width], as sentence-transformers' `encode`. See `Encoder` for the options."""
        return self.encoder.embed(texts, self.adapter(adapter), **options)

    def rerank(
        self, query: str, documents: Iterable[str], adapter: str | None = None, **options: Any
    ) -> np.ndarray:
        """Each document's score, as sentence-transformers' CrossEncoder gives it."""
        return self.encoder.rerank(query, documents, self.adapter(adapter), **options)

    def classify(
        self, texts: Iterable[Item], adapter: str | None = None, **options: Any
    ) -> list[dict[str, float]]:
        """For each text or pair, its labels' probabilities, as transformers' pipeline has them."""
        return self.encoder.classify(texts, self.adapter(adapter), **options)

    def transcribe(self, samples: ArrayLike, **options: Any) -> str:
        """The text of one channel of 16 kHz float samples. See `Transcription` for the options."""
        return self.transcript(samples, **options).text

    def transcript(self, samples: ArrayLike, **options: Any) -> Transcription:
        """As `transcribe`, with the language, the tokens and the segments."""
        job = self.transcription(samples, **options)
        try:
            while not job.done:
                with self._running():
                    job.poll()
                    self.engine.advance()
        finally:
            with self._lock:
                job.cancel()
        if job.error:
            raise job.error
        return job

    def transcription(
        self, samples: ArrayLike, adapter: str | None = None, **options: Any
    ) -> Transcription:
        """A checked job that has not started."""
        if self.manifest.speech is None:
            raise InputError(f"{self.bundle.path} does not hear speech. Export a Whisper model.")
        return Transcription(self.engine, self.tokenizer, samples, self.adapter(adapter), **options)

    def run(self, inputs: Mapping[str, ArrayLike], adapter: str | None = None) -> Arrays:
        """The model's `forward`: arrays by argument name in, arrays by field name out."""
        kept = self.adapter(adapter)
        if decoder := self.manifest.decoder:
            memories, inputs = take_sources(self.manifest, inputs)
            ids, real = check_batch(self.manifest, decoder.ids, inputs)
            with self._running():
                return forward(self.runner, ids, real, kept, memories)
        feeds = check_inputs(self.manifest, inputs)
        return self._forward(feeds, [x.name for x in self.manifest.outputs], kept)

    def generate(
        self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, **options: Any
    ) -> list[list[int]]:
        """The new ids of each prompt, with the stop token if one ended it. See `Options`."""
        checked = self.prompts.options(max_new_tokens=max_new_tokens, **options)
        return [completion.tokens for completion in self._complete(prompts, checked, text=False)]

    def complete(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """As `generate`, with the text, the log-probabilities and the reason for stopping."""
        return self._complete(prompts, self.prompts.options(**options), text=True)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """One prompt's completion in pieces, as it grows. Closing the iterator ends the work."""
        return self._pieces(self.request(prompt, self.prompts.options(**options)))

    def logits(self, tokens: Sequence[int], prefill: int, adapter: str | None = None) -> np.ndarray:
        """[tokens, vocab] as generation computes them: `prefill` at once, then one at a time."""
        ids, kept = self.encode(tokens, 0), self.adapter(adapter)
        with self._running():
            return self.runner.logits(ids, prefill, kept)

    def adapter(self, name: str | None) -> Adapter | None:
        if name is not None and name not in self.adapters:
            raise InputError(
                f"The bundle keeps no adapter {name!r}; it has "
                f"{', '.join(self.adapters) or 'none'}. Export it with "
                "--keep-adapter NAME=SOURCE to choose an adapter per call."
            )
        return None if name is None else self.adapters[name]

    def reload_adapters(self) -> None:
        """Take the kept adapters that the bundle now has. Running requests keep theirs.

        If the bundle is damaged, or is another export, nothing changes.
        """
        runner, link = self.runner, self.transport
        with self._turn():
            with link.together():
                bundle = Bundle(self.bundle.origin)
            with link.together():
                bundle.check_identity(link.announce(bundle.manifest.identity.encode()).decode())
                if bundle.manifest.export_id != self.manifest.export_id:
                    raise InputError(
                        f"{bundle.path} is now another export, and only kept adapters can change "
                        "under a loaded model. Load it again, or restart the server."
                    )
                bundle.check(runner.ranks.held)
                adapters, ranks = _open_adapters(bundle, runner), runner.ranks
                if adapters and not ranks.slotted:
                    ranks = self._open_ranks(bundle, bundle.manifest)
                bundle.check_unchanged()
            runner.use(ranks)
            self.bundle, self.manifest, self.adapters = bundle, bundle.manifest, adapters

    def encode(
        self, prompt: Prompt, new_tokens: int = 1, options: Options | None = None
    ) -> list[int]:
        """A prompt's ids, checked against the vocabulary, and for room in the context."""
        return self.prompts.encode(prompt, options or Options(), new_tokens).ids

    def prepare(self, prompt: Prompt, options: Options) -> Prepared:
        """All the work on a prompt that can end in a refusal. One rank may do it for the others."""
        self.adapter(options.adapter)
        return self.prompts.prepare(prompt, options)

    def request(
        self,
        prompt: Prompt | Prepared,
        options: Options,
        text: bool = True,
        *,
        reuse: Reuse | None = None,
        family: Hashable = None,
    ) -> Request:
        """A checked request, ready for the engine."""
        prepared = prompt if isinstance(prompt, Prepared) else self.prepare(prompt, options)
        adapter = self.adapter(options.adapter)
        return self.prompts.request(prepared, options, adapter, text, reuse, family)

    def advance(self) -> None:
        """Give the engine one turn."""
        with self._running():
            self.engine.advance()

    def close(self) -> None:
        with self._turn():
            self._runner, self._engine, self._prompts, self.adapters = None, None, None, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forward(self, feeds: Arrays, outputs: Sequence[str], adapter: Adapter | None) -> Arrays:
        with self._running():
            return self.runner.forward(feeds, outputs, adapter)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A lock alone would let a thread that loops on it starve the others."""
        with self._turnstile:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._turn(), self.runner.transport.in_step():
            try:
                yield
            except LoraGraphError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                raise RankError(f"The model failed while running: {error}") from error

    def _complete(
        self, prompts: Iterable[Prompt], options: Options, text: bool
    ) -> list[Completion]:
        if isinstance(prompts, str):
            raise InputError("Give a list of prompts; for one prompt, a list of one.")
        requests = [self.request(prompt, options, text) for prompt in prompts]
        call, counts = object(), Counter(tuple(request.tokens) for request in requests)
        for request in requests:
            if counts[tokens := tuple(request.tokens)] > 1:
                request.family = call, tokens
        with self._submitted(requests):
            for request in requests:
                while not request.finish_reason:
                    self.advance()
            return [self._news(request) for request in requests]

    def _pieces(self, request: Request) -> Iterator[Completion]:
        with self._submitted([request]):
            while True:
                while not request.has_news:
                    self.advance()
                yield (piece := self._news(request))
                if piece.finish_reason:
                    return

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[None]:
        for request in requests:
            self.engine.add(request)
        try:
            yield
        finally:
            for request in requests:
                if not request.finish_reason:
                    with self._lock:  # The garbage collector may bring us here during a turn.
                        request.finish("cancelled")

    def _news(self, request: Request) -> Completion:
        with self._turn():
            if request.error:
                raise request.error
            return request.take_news()


def _open_adapters(bundle: Bundle, runner: Runner) -> dict[str, Adapter]:
    return {x: Adapter(bundle, x, runner.ranks.held) for x in bundle.manifest.kept_adapters}
