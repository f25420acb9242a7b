"""Continuous batching: requests join and leave between steps.

Nothing here reads a clock or a rank's own sizes, so under MPI all ranks make the same steps.
"""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lora_graph.runtime.batch import Batch
from lora_graph.runtime.cache.pool import rewinds
from lora_graph.runtime.cache.prefixes import Prefixes
from lora_graph.runtime.engine.drafters import TOKEN_COST, Lookup, draft_length
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.engine.sampling import Vocabulary
from lora_graph.runtime.filler import Sensitivity
from lora_graph.runtime.steps import Stepper, refill_point, step_feeds

MAX_BATCH = 16
# Prompts go in by this many tokens a turn, which bounds both memory and the others' wait.
PREFILL_CHUNK = 256
# Rows share a step while that wastes no more tokens on padding than this.
_PADDING = 24


@dataclass
class _Work:
    """What one row does in a step."""

    row: int
    request: Request
    tokens: list[int]
    draft: list[int] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.tokens) + len(self.draft)


class Engine:
    def __init__(self, stepper: Stepper, max_batch: int, prefix_cache: int) -> None:
        self.stepper, self._decoder = stepper, stepper.decoder
        self._transport = stepper.schedule.transport
        manifest, decoder = stepper.schedule.manifest, stepper.decoder

        self.ids = stepper.ids
        most_rows, most_tokens = (manifest.max_sizes.get(str(axis)) for axis in self.ids.shape)
        self.max_batch = min(max_batch, most_rows or max_batch)
        self.context = min(decoder.context or sys.maxsize, most_tokens or sys.maxsize)

        logits = next(spec for spec in manifest.outputs if spec.name == decoder.logits)
        count = min(decoder.token_count or sys.maxsize, int(logits.shape[-1]))
        processes, layout = self._transport.processes, manifest.vocab_layout
        if processes > 1 and decoder.split_logits and layout:
            self._logits = manifest.collectives[-1].input
            owned = [layout.tokens(rank) for rank in range(processes)]
            parts = [range(part.start, min(part.stop, count)) for part in owned]
        else:  # Hosts may round differently, so only the first one's logits count.
            self._logits, parts = decoder.logits, [range(count)] + [range(0)] * (processes - 1)
        self._vocabulary = Vocabulary(self._transport, parts)

        self._speculates = rewinds(manifest)
        self._token_cost = TOKEN_COST[manifest.precision]
        self._prefixes = Prefixes(manifest, decoder, prefix_cache)
        self._batches: dict[str | None, Batch] = {}
        self._running: list[Request] = []  # in order of arrival
        self.waiting: deque[Request] = deque()
        self.steps = 0

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self._running or self.waiting)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def advance(self) -> None:
        """One turn: a token or more for every request that has read its prompt, and a chunk of
        the prompts. To cancel a request, finish it.
        """
        try:
            self._drop_finished()
            self._admit()
            shares = self._shares()
            for adapter, batch in self._batches.items():
                for works in self._steps(batch, shares):
                    self._run(batch, works, adapter)
        except BaseException as error:
            # A step that stopped halfway leaves states that cannot be trusted.
            for request in self._running:
                request.fail(f"A step failed: {error!r}")
            raise
        finally:
            self._drop_finished()

    def _drop_finished(self) -> None:
        if any(request.finish_reason for request in self._running):
            self._running = [request for request in self._running if not request.finish_reason]
            for batch in self._batches.values():
                batch.drop_finished()

    def _admit(self) -> None:
        while self.waiting and self.running < self.max_batch:
            request = self.waiting.popleft()
            if request.finish_reason:
                continue
            adapter = request.options.adapter
            if adapter not in self._batches:
                self._batches[adapter] = Batch(self.stepper, self._prefixes)
            self._running.append(request)
            self._batches[adapter].add(request)
            if self._speculates and request.options.speculate:
                request.lookup = Lookup(request.tokens)

    def _shares(self) -> dict[Request, int]:
        """How many of its unseen tokens each request runs this turn.

        The oldest prompt always gets a chunk, and short ones pass it with what a second one holds.
        """
        shares, budget = {}, 2 * PREFILL_CHUNK
        for request in self._running:
            refill = refill_point(self._decoder, len(request.tokens))
            if request.seen <= refill:
                request.seen = request.reused = 0
            unseen = len(request.tokens) - request.seen
            if unseen == 1 or not self._decoder.cached:
                shares[request] = unseen
            elif budget == 2 * PREFILL_CHUNK or unseen <= min(budget, PREFILL_CHUNK):
                shares[request] = min(unseen, max(PREFILL_CHUNK, refill + 1 - request.seen))
                budget -= shares[request]
        return shares

    def _steps(self, batch: Batch, shares: dict[Request, int]) -> Iterator[list[_Work]]:
        works: list[_Work] = []
        for row, request in enumerate(batch.requests):
            if request in shares:
                work = _Work(row, request, request.tokens[request.seen :][: shares[request]])
                if works and not self._can_join(works, work):
                    yield works
                    works = []
                works.append(work)
        if works:
            yield works

    def _can_join(self, works: list[_Work], work: _Work) -> bool:
        last, joined = works[-1], [*works, work]
        if work.row != last.row + 1:
            return False
        if not self._decoder.ragged:
            return (work.request.seen, work.width) == (last.request.seen, last.width)
        if work.width == 1 and works[0].width == last.width == 1:
            return True
        width = max(other.width for other in joined)
        padding = sum(width - other.width for other in joined)
        return padding <= _PADDING and width <= self._room(joined)

    def _room(self, works: list[_Work]) -> int:
        """The widest step in which not even padding passes the context or a refill point."""
        seen = max(work.request.seen for work in works)
        return min([self.context, *(at for at in self._decoder.refill_at if at > seen)]) - seen

    def _add_drafts(self, works: list[_Work]) -> None:
        if any(work.width > 1 for work in works) or (len(works) > 1 and not self._decoder.ragged):
            return
        room = self._room(works) - 1
        chances = [
            request.lookup.chances(min(room, request.max_length - len(request.tokens) - 1))
            if request.lookup
            else []
            for request in (work.request for work in works)
        ]
        if length := draft_length(chances, self._token_cost, self._fills_whole_step(works)):
            for work, own in zip(works, chances, strict=True):
                if work.request.lookup:
                    work.draft = work.request.lookup.draft(min(length, len(own)))

    def _fills_whole_step(self, works: list[_Work]) -> bool:
        """Whether rows of one token need their fillers in every op, and not just in attention."""
        schedule = self.stepper.schedule
        least = Sensitivity.STEP if len(works) == 1 else Sensitivity.ROW
        return schedule.fillers and schedule.sensitivity >= least

    def _run(self, batch: Batch, works: list[_Work], adapter: str | None) -> None:
        self._add_drafts(works)
        pasts = [work.request.seen for work in works]
        # A lone token takes other kernels than several do, and they round otherwise. With a filler
        # after it, it gets the very logits that it would get in any other step. The filler
        # repeats the token, which tends to keep a mixture from reading other experts for it.
        fills = self.stepper.schedule.fillers and self._room(works) > 1
        rows = [w.tokens + (w.tokens if fills and w.width == 1 else w.draft) for w in works]
        wanted = [[*range(len(work.tokens) - 1, work.width)] for work in works]
        whole = self._fills_whole_step(works)
        if fills and whole and len(wanted[0]) == 1:
            wanted[0] *= 2  # The last layers run only on the wanted tokens.
        feeds = step_feeds(self.ids, rows, pasts, wanted)
        if not whole:
            width = max(work.width for work in works)
            feeds[self.ids.name] = np.ascontiguousarray(feeds[self.ids.name][:, :width])
        batch.reserve(0, max(pasts) + max(map(len, rows)))
        for work in works:
            if not work.request.seen:
                batch.cache.clear(work.row)
        outputs = self.stepper.step(batch.cache, works[0].row, feeds, (self._logits,), adapter)
        self.steps += 1

        logits = outputs[self._logits]
        counts = [work.request.options.candidates for work in works]
        candidates = self._vocabulary.candidates(
            logits.reshape(-1, logits.shape[-1]),
            None if None in counts else max(count or 0 for count in counts),
            any(work.request.options.logprobs is not None for work in works),
        )
        for index, work in enumerate(works):
            request = work.request
            read = request.seen + len(work.tokens)
            if read == len(request.tokens):
                # Each guess that the model confirms makes the logits after it valid too.
                for place, guess in enumerate([*work.draft, -1], index * logits.shape[1]):
                    if request.choose(candidates[place], self._transport) != guess:
                        break
                    read += 1
            request.seen = read if self._decoder.cached else 0
