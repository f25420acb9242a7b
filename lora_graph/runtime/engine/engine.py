"""Continuous batching: each turn schedules, runs and chooses. Requests come and go in between."""

from collections.abc import Callable, Hashable
from typing import cast

import numpy as np

from lora_graph.errors import InputError
from lora_graph.runtime.cache.prefixes import Prefixes
from lora_graph.runtime.engine.drafters import Drafter
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.drafters.lookup import Lookup
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.sampling import Vocabulary
from lora_graph.runtime.engine.scheduler import Limits, Scheduler, Work
from lora_graph.runtime.engine.step import Step
from lora_graph.runtime.execute.buffers import Arrays


class Engine:
    def __init__(self, runner: Runner, limits: Limits, prefix_cache: int) -> None:
        manifest, decoder = runner.manifest, runner.decoder
        self.runner, self._decoder = runner, decoder
        self.context = decoder.reach(None)  # the model's own limit on a sequence
        # Each makes a drafter for a prompt. The costliest goes last.
        self.drafters: list[Callable[[list[int]], Drafter]] = [Lookup]
        self.scheduler = Scheduler(limits, StepCosts.assumed(manifest.precision))
        self._vocabulary = Vocabulary.of(manifest, runner.transport)
        # An encoder-decoder's states follow from its source too, so no two requests share any.
        prefix_cache *= decoder.cached and not manifest.encoder_decoder
        self._prefixes = Prefixes(limits.footprint, limits.rewinds, prefix_cache)
        self._pool = runner.new_pool(0, 0)

    @property
    def limits(self) -> Limits:
        return self.scheduler.limits

    @property
    def longest(self) -> int:
        """The most tokens in a sequence, by the model's context and by the memory budget."""
        return min(self.context, self.limits.longest)

    @property
    def running(self) -> int:
        return len(self.scheduler.rows)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.rows or self.scheduler.waiting)

    def check_fit(self, request: Request) -> None:
        """Refuse a request that no wait would make room for."""
        if request.max_length > self.longest:
            raise InputError(
                f"The prompt and its answer may take {request.max_length} tokens, but the memory "
                f"budget of {self.limits.budget >> 20} MB holds {self.longest}. Shorten the "
                "prompt, ask for fewer tokens, or raise --kv-cache-mb (kv_cache_mb in Python)."
            )
        if not self.limits.holds(1, request.max_length, request.source_length):
            raise InputError(
                f"What the encoder makes of {request.source_length} tokens does not fit the memory "
                f"budget of {self.limits.budget >> 20} MB. Shorten the prompt, or raise "
                "--kv-cache-mb (kv_cache_mb in Python)."
            )

    def add(self, request: Request) -> None:
        self.check_fit(request)
        if not self.limits.rewinds:  # Such states can be copied only as a step leaves them.
            request.pauses = {at for at in request.reuse.marks if self._prefixes.room(at)}
            request.pauses |= set() if request.family is None else {request.prompt_length - 1}
        self.scheduler.waiting.append(request)

    def advance(self) -> None:
        """One turn. To cancel a request, finish it."""
        try:
            self._place()
            for step in self.scheduler.steps():
                self._run(step)
            if any(request.finish_reason for request in self.scheduler.rows):
                self._place()
        except BaseException as error:
            # A turn that stopped halfway leaves states that cannot be trusted.
            for request in self.scheduler.rows:
                request.fail(error)
            self.scheduler.reset()
            self._pool = self.runner.new_pool(0, 0)
            raise

    def _place(self) -> None:
        placement, pool = self.scheduler.place(), self._pool
        for row, request in placement.retired:
            request.drafters, request.memory = (), None
            if not request.error:
                self._keep(row, request)
        for source, target, length in placement.copies:
            pool.fill(target, length, pool.row(source, length))
        if placement.shape != (pool.rows, pool.capacity):
            staying = self.scheduler.rows[: self.running - len(placement.admitted)]
            pool = self._pool = self.runner.resize(
                pool, *placement.shape, [request.seen for request in staying]
            )
        for row, request in placement.admitted:
            if request.options.speculate and self._decoder.cached:
                request.drafters = [*request.drafters, *(x(request.tokens) for x in self.drafters)]
            if not request.scores_prompt:
                group, anywhere = self._group(request, len(request.tokens)), request.reuse.anywhere
                request.seen, states = self._prefixes.find(group, request.tokens, anywhere)
                request.reused = request.seen
                pool.fill(row, request.seen, states)

    def _keep(self, row: int, request: Request) -> None:
        if length := self._prefixes.room(request.seen):
            marks = {*request.reuse.marks, request.prompt_length}
            if request.seen > request.prompt_length:
                marks.add(request.seen)
            group, states = self._group(request, request.seen), self._pool.row(row, length)
            tokens, anywhere = request.tokens[:length], request.reuse.anywhere
            self._prefixes.keep(group, tokens, marks, anywhere, states)

    def _group(self, request: Request, length: int) -> Hashable:
        version = request.adapter and request.adapter.version
        reuse = request.reuse
        return reuse.scope, reuse.anywhere, version, self._decoder.refill_point(length)

    def _run(self, step: Step) -> None:
        works, pool, name = cast(list[Work], step.rows), self._pool, self._vocabulary.output
        rows = list(enumerate(works, step.first_row))
        before = {row: pool.checkpoint(row) for row, work in rows if work.guesses}
        extra = self._preferences(works)
        best_of = len(self._vocabulary.own) * all(work.request.needs_only_best for work in works)
        try:
            logits = self.runner.run(pool, step, (name,), extra, best_of)[name]
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if self.runner.transport.processes > 1:
                raise  # The other ranks may be waiting in a collective.
            for work in works:  # Each starts again alone, so that only the culprit fails.
                work.request.seen, work.request.alone = 0, True
            if len(works) == 1:
                works[0].request.fail(error)
            return
        for (row, work), own in zip(rows, logits, strict=True):
            request = work.request
            try:
                right = self._accept(work, own)
            except Exception as error:
                request.fail(error)
                continue
            if right < work.guesses and before[row]:
                pool.fill(row, work.past, before[row])
            elif self._decoder.cached:
                request.seen = work.past + len(work.tokens) - work.guesses + right
            if request.seen in request.pauses and request.seen in request.reuse.marks:
                self._keep(row, request)

    def _accept(self, work: Work, logits: np.ndarray) -> int:
        """Choose the request's next tokens. Returns how many of its guesses were right."""
        request, known = work.request, len(work.tokens) - work.guesses
        if request.scores_prompt:
            request.score_prompt(work.past, logits[:known], self._vocabulary)
        if work.past + known < len(request.tokens):
            return 0
        # Each guess that the model confirms makes the logits after it valid too.
        places = logits[work.wanted.index(known - 1) :]
        for right, guess in enumerate([*work.tokens[known:], -1]):
            self._check_length(len(request.tokens))
            if request.finish_reason or request.choose(places[right], self._vocabulary) != guess:
                break
        return right

    def _check_length(self, length: int) -> None:
        batch, seq = map(str, self.runner.manifest.inputs[0].shape)
        if refusal := self.runner.manifest.refusal({batch: 1, seq: length}):
            raise InputError(refusal)

    def _preferences(self, works: list[Work]) -> Arrays:
        """A head in two steps must know of masks and biases before it picks what to score well."""
        name = self._decoder.preference
        if name is None or not any(work.request.processors for work in works):
            return {}
        places = max(len(work.wanted) for work in works)
        shifts = np.zeros((len(works), places, self._vocabulary.width), np.float32)
        for work, own in zip(works, shifts, strict=True):
            request, known = work.request, len(work.tokens) - work.guesses
            try:
                for count in range(work.guesses + 1):
                    place = own[work.wanted.index(known - 1) + count]
                    request.process(work.tokens[known:][:count], place, range(len(place)))
            except Exception as error:
                request.fail(error)
        return {name: shifts}
