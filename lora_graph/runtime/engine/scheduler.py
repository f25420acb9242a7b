"""Decides which requests run, on which rows and with which tokens. It touches no model.

Nothing here reads a clock or a rank's own sizes, so under MPI all ranks make the same steps.
"""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from lora_graph.manifest.graphs import Decoder
from lora_graph.runtime.cache.kinds import Footprint
from lora_graph.runtime.engine.drafters import LONGEST_DRAFT, Draft
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.engine.step import Row, Step, runs_together

# Prompts go in by this many tokens a turn, which bounds both memory and the others' wait.
PREFILL_CHUNK = 256
_PADDING = 24  # Rows share a step while that wastes no more tokens than this.
_LEAST_CAPACITY = 512


@dataclass(frozen=True)
class Limits:
    decoder: Decoder
    footprint: Footprint
    budget: int  # bytes, for the pool
    max_batch: int
    rewinds: bool = True
    mixes_adapters: bool = True

    @cached_property
    def longest(self) -> int:
        """The most tokens that the budget holds for one request."""
        lengths = range(1, sys.maxsize)
        return bisect_right(lengths, self.budget, key=lambda n: self.footprint.size(1, n))

    def holds(self, rows: int, capacity: int, source: int = 0) -> bool:
        return self.footprint.size(rows, capacity, source) <= self.budget


@dataclass(kw_only=True)
class Work(Row):
    """A request's row of a step. Its tokens end with `guesses` that the model may reject."""

    request: Request
    guesses: int = 0


@dataclass
class Placement:
    """What to do to the pool before a turn's steps, in this order."""

    retired: list[tuple[int, Request]] = field(default_factory=list)  # by the rows that they had
    copies: list[tuple[int, int, int]] = field(default_factory=list)  # from a row, to one, tokens
    shape: tuple[int, int] = (0, 0)  # its rows and capacity
    admitted: list[tuple[int, Request]] = field(default_factory=list)


class Scheduler:
    """A request is admitted, in order of arrival, once the pool could hold it to its last token.
    So none is ever put back, and none starves.
    """

    def __init__(self, limits: Limits, costs: StepCosts) -> None:
        self.limits, self.costs = limits, costs
        self.waiting: deque[Request] = deque()
        self.rows: list[Request] = []  # with no gaps, since a step runs on a slice of the pool
        self._arrivals: list[Request] = []
        self._shape = (0, 0)

    def reset(self) -> None:
        """Forget the running requests and the pool."""
        self.rows, self._arrivals, self._shape = [], [], (0, 0)

    def place(self) -> Placement:
        placement = Placement()
        for row, request in enumerate(self.rows):
            if (twin := self._twin(request)) and twin.seen >= request.prompt_length - 1:
                request.seen = request.prompt_length - 1
                placement.copies.append((self.rows.index(twin), row, request.seen))
        for row in reversed(range(len(self.rows))):
            if (request := self.rows[row]).finish_reason:
                placement.retired.append((row, request))
                self._arrivals.remove(request)
                if (last := self.rows.pop()) is not request:
                    self.rows[row] = last
                    placement.copies.append((len(self.rows), row, last.seen))
        while self.waiting and (self.waiting[0].finish_reason or self._admits(self.waiting[0])):
            if not (request := self.waiting.popleft()).finish_reason:
                placement.admitted.append((len(self.rows), request))
                self.rows.append(request)
                self._arrivals.append(request)
        placement.shape = self._shape = self._next_shape()
        return placement

    def steps(self) -> Iterator[Step]:
        """A token or more for every request that has read its prompt, and a chunk of prompts."""
        shares, works, first = self._shares(), [], 0  # type: ignore[var-annotated]
        for row, request in enumerate(self.rows):
            work = self._work(request, shares[request]) if request in shares else None
            if works and not (work and self._can_join(works, work)):
                yield Step(self._with_drafts(works), first)
                works = []
            if work:
                first = first if works else row
                works.append(work)
        if works:
            yield Step(self._with_drafts(works), first)

    @property
    def _longest_source(self) -> int:
        return max((request.source_length for request in self.rows), default=0)

    def _admits(self, request: Request) -> bool:
        longest = max(other.max_length for other in (*self.rows, request))
        rows, source = len(self.rows) + 1, max(self._longest_source, request.source_length)
        return rows <= self.limits.max_batch and self.limits.holds(rows, longest, source)

    def _next_shape(self) -> tuple[int, int]:
        """Sizes double while the budget allows, so that copying stays linear in the tokens."""
        (rows, capacity), count = self._shape, len(self.rows)
        reserved = max((request.max_length for request in self.rows), default=0)
        longest = max((len(request.tokens) for request in self.rows), default=0)
        needed = min(longest + LONGEST_DRAFT + 1, reserved)
        source = self._longest_source
        suits = count <= rows and needed <= capacity <= max(_LEAST_CAPACITY, 4 * needed)
        if suits and self.limits.holds(rows, capacity, source):
            return self._shape
        rows, capacity = max(rows, _power_of_two(count)), _power_of_two(needed)
        roomy = rows, max(capacity, _LEAST_CAPACITY)
        return roomy if self.limits.holds(*roomy, source) else (count, min(capacity, reserved))

    def _twin(self, request: Request) -> Request | None:
        """An earlier request of the same call and prompt, whose states this one can wait for."""
        length, decoder = request.prompt_length - 1, self.limits.decoder
        if request.family is None or request.seen >= length or request.scores_prompt:
            return None
        if request.finish_reason or not decoder.cached:
            return None
        for other in self._arrivals[: self._arrivals.index(request)]:
            if (
                other.family == request.family
                and (self.limits.rewinds or other.seen <= length)
                and not other.error
                and decoder.refill_point(len(other.tokens)) == decoder.refill_point(length)
            ):
                return other
        return None

    def _shares(self) -> dict[Request, int]:
        """How many of its unseen tokens each request runs this turn.

        The oldest prompt always gets a chunk, and short ones pass it with what a second one holds.
        """
        decoder, shares, budget = self.limits.decoder, {}, 2 * PREFILL_CHUNK
        for request in self._arrivals:
            if request.seen <= (refill := decoder.refill_point(len(request.tokens))):
                request.seen = request.reused = 0
            if self._twin(request):
                continue
            unseen = len(request.tokens) - request.seen
            if unseen == 1 or not decoder.cached:
                shares[request] = unseen
            elif budget == 2 * PREFILL_CHUNK or unseen <= min(budget, PREFILL_CHUNK):
                pauses = [at - request.seen for at in request.pauses if at > request.seen]
                share = max(min([PREFILL_CHUNK, *pauses]), refill + 1 - request.seen)
                shares[request] = min(unseen, share)
                budget -= shares[request]
        return shares

    def _work(self, request: Request, count: int) -> Work:
        past = request.seen
        wanted = range(0 if request.scores_prompt else count - 1, count)
        tokens = request.tokens[past : past + count]
        return Work(past, tokens, wanted, request.adapter, request.memory, request=request)

    def _can_join(self, works: list[Work], work: Work) -> bool:
        last, joined = works[-1], [*works, work]
        if work.request.alone or last.request.alone:
            return False
        if work.adapter is not last.adapter and not self.limits.mixes_adapters:
            return False
        if not runs_together(self.limits.decoder, joined):
            return False
        if not self.limits.decoder.ragged:
            return (work.past, len(work.tokens)) == (last.past, len(last.tokens))
        widths = [len(other.tokens) for other in joined]
        padding = max(widths) * len(widths) - sum(widths)
        return max(widths) == 1 or (padding <= _PADDING and max(widths) <= self._room(joined))

    def _room(self, works: list[Work]) -> int:
        """The widest step in which neither padding nor a filler passes a limit."""
        reach = self.limits.decoder.reach
        return min(min(self._shape[1], reach(work.past)) - work.past - 1 for work in works)

    def _with_drafts(self, works: list[Work]) -> list[Work]:
        if not any(work.request.drafters or work.request.guide for work in works):
            return works
        width, lone = max(len(work.tokens) for work in works), len(works) == 1
        # A state that cannot be rewound is rolled back, and then reruns all of the step's tokens.
        if not self.limits.decoder.cached or (width > 1 and not (lone and self.limits.rewinds)):
            return works
        if not lone and not (self.limits.decoder.ragged and self.limits.decoder.chunks_together):
            return works
        room = min(self._room(works) - width, LONGEST_DRAFT)
        drafts = [_draft(work, room) for work in works]
        for work, length, draft in zip(works, self.costs.lengths(drafts), drafts, strict=True):
            work.tokens += draft.tokens[:length]
            work.wanted, work.guesses = range(work.wanted[0], len(work.tokens)), length
        return works


def _draft(work: Work, room: int) -> Draft:
    request = work.request
    limit = min(room, request.max_length - len(request.tokens) - 1)
    if limit < 1 or work.past + len(work.tokens) < len(request.tokens):
        return Draft()
    try:
        return request.draft(limit)
    except Exception as error:
        request.fail(error)
        return Draft()


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
