"""The runtime's one primitive: advance some rows of a cache by some tokens each."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from lora_graph.manifest.graphs import NEW_LENGTHS, PAST_LENGTHS, WANTED, Decoder, TensorSpec
from lora_graph.runtime.cache.pool import Cache
from lora_graph.runtime.filler import filler_feeds
from lora_graph.runtime.schedule import Plan, Schedule
from lora_graph.runtime.stage import Arrays

Rows = Sequence[Sequence[int]]

# Binding is felt only in small steps, and a plan holds on to all its buffers.
_PLANNED_TOKENS = 32
_PLANS_PER_CACHE = 32


def step_feeds(ids: TensorSpec, tokens: Rows, past_lengths: Sequence[int], wanted: Rows) -> Arrays:
    """A step's inputs, but for the states. `wanted` counts from each row's first new token."""
    return {
        ids.name: _padded(tokens).astype(ids.dtype, copy=False),
        PAST_LENGTHS: np.array(past_lengths, np.int64),
        NEW_LENGTHS: np.array([len(row) for row in tokens], np.int64),
        WANTED: _padded(wanted),
    }


def refill_point(decoder: Decoder, length: int) -> int:
    """States made on no more tokens than this are stale in a sequence of `length`."""
    return max((point for point in decoder.refill_at if point < length), default=0)


def _padded(rows: Rows) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int64)


class Stepper:
    def __init__(self, schedule: Schedule, decoder: Decoder) -> None:
        self.schedule, self.decoder = schedule, decoder
        (self.ids,) = schedule.manifest.inputs
        self._plans: WeakKeyDictionary[Cache, dict[tuple, tuple[Arrays, Plan]]]
        self._plans = WeakKeyDictionary()

    def new_cache(self, rows: int, capacity: int) -> Cache:
        return Cache(self.schedule.states, rows, capacity)

    def step(
        self,
        cache: Cache,
        first_row: int,
        feeds: Arrays,
        outputs: tuple[str, ...],
        adapter: str | None,
    ) -> Arrays:
        """Run `step_feeds` on adjacent rows. The next step may overwrite the arrays returned."""
        ids = feeds[self.ids.name]
        plans = self._plans.setdefault(cache, {})
        longest = max(ids.shape[1], *feeds[NEW_LENGTHS].tolist())
        key = (first_row, ids.shape, longest, feeds[WANTED].shape, outputs, adapter)
        if key in plans:
            bound, plan = plans[key] = plans.pop(key)  # The most recently used goes last.
            for name, array in feeds.items():
                bound[name][...] = array
            plan.replay()
            return plan.outputs

        pasts, presents, carries = {}, {}, []
        for state in cache.states:
            past = present = cache.arrays[state.past][first_row : first_row + len(ids)]
            if state.kind == "replaced":
                present = np.empty_like(past)
                carries.append(partial(np.copyto, past, present))
            pasts[state.past], presents[state.present] = past, present
        repeatable = ids.size <= _PLANNED_TOKENS
        inputs = feeds | pasts | filler_feeds(ids.shape[1], longest)
        plan = self.schedule.run(inputs, outputs, adapter, into=presents, repeatable=repeatable)
        for carry in carries:
            carry()
        if repeatable:
            plan.calls += carries
            plans[key] = feeds, plan
            if len(plans) > _PLANS_PER_CACHE:
                del plans[next(iter(plans))]
        return plan.outputs
