"""Executes every step: for generation, for `run`, for the server and for verification."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from lora_graph.errors import InputError
from lora_graph.manifest import Manifest
from lora_graph.manifest.bundle import rank_name
from lora_graph.manifest.graphs import NEW_LENGTHS, PAST_LENGTHS, WANTED, Decoder, TensorSpec
from lora_graph.runtime.cache.device_pool import DevicePool
from lora_graph.runtime.cache.kinds import rewinds
from lora_graph.runtime.cache.memory import Memory, Stack, stacked
from lora_graph.runtime.cache.pool import Pool
from lora_graph.runtime.engine.pieces import run_in_pieces
from lora_graph.runtime.engine.step import Row, Step, runs_together
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.factors import RESIDENT, Adapter, Factors
from lora_graph.runtime.execute.ranks import Ranks, Run
from lora_graph.runtime.execute.resident import DeviceFactors

# Binding is felt only in small steps, and a run that can be repeated holds all its buffers.
_REPEATED_TOKENS = 32
_RUNS_PER_POOL = 32


class Runner:
    def __init__(self, manifest: Manifest, ranks: Ranks, batch_invariant: bool = False) -> None:
        self.manifest, self.transport, self._invariant = manifest, ranks.transport, batch_invariant
        self.states = [state for rank in ranks.held for state in manifest.states_of(rank)]
        self.steps = 0
        self.use(ranks)

    def use(self, ranks: Ranks) -> None:
        """It lets go of all factors, since their adapters may have been replaced."""
        self.ranks, by_row, device = ranks, self.manifest.slots_by_row, ranks.device
        self._factors = DeviceFactors(by_row, device) if device else Factors(by_row)
        self._runs: WeakKeyDictionary[Pool, dict[tuple[Hashable, ...], tuple[Arrays, Run]]]
        self._runs = WeakKeyDictionary()

    @property
    def decoder(self) -> Decoder:
        assert self.manifest.decoder is not None
        return self.manifest.decoder

    def forward(self, feeds: Arrays, outputs: Sequence[str], adapter: Adapter | None) -> Arrays:
        """The one step of a model that is no decoder."""
        return self.ranks.run(feeds | self._factors.feeds(0, [adapter]), outputs).outputs

    def encode(
        self,
        source: np.ndarray,
        outputs: Collection[str],
        adapter: Adapter | None,
        resident: bool = False,
    ) -> Arrays:
        """An encoder-decoder's encoder, on one row."""
        assert self.ranks.encoder is not None
        feeds = {self.manifest.entries["encode"].inputs[0].name: source[None]}
        feeds |= self._factors.feeds(0, [adapter])
        return self.ranks.encoder.run(feeds, outputs, resident=resident).outputs

    def new_pool(self, rows: int, capacity: int) -> Pool:
        if device := self.ranks.device:
            return DevicePool(device, self.states, rows, capacity)
        return Pool(self.states, rows, capacity)

    def resize(self, pool: Pool, rows: int, capacity: int, lengths: Sequence[int]) -> Pool:
        self._runs.pop(pool, None)  # They would keep the old states in memory.
        return pool.resized(rows, capacity, lengths)

    def run(
        self,
        pool: Pool,
        step: Step,
        outputs: tuple[str, ...],
        extra: Arrays | None = None,
        best_of: int = 0,
    ) -> Arrays:
        """Outputs are [rows, wanted, ...], with padding. The next step may overwrite them.

        `extra` holds optional inputs of that form. For `best_of`, see `Ranks.run`.
        """
        if not runs_together(self.decoder, step.rows, self.ranks.widest_step):

            def run_row(index: int, row: Row, extra: Arrays) -> Arrays:
                return self.run(pool, Step([row], step.first_row + index), outputs, extra, best_of)

            return run_in_pieces(run_row, step.rows, extra or {}, self.ranks.widest_step)
        feeds, count = self._feeds(step, pool.capacity, extra or {}), len(step.rows)
        for index, row in enumerate(step.rows, step.first_row):
            if not row.past:
                pool.clear(index)
        adapters = [row.adapter for row in step.rows]
        factors = self._factors.identify(step.first_row, adapters, pool.rows)
        key = step.first_row, outputs, factors, *(array.shape for array in feeds.values())
        stack = self._encoded(step.rows)
        runs = (stack.runs if stack else self._runs).setdefault(pool, {})
        if key in runs:
            bound, run = runs[key] = runs.pop(key)  # The most recently used goes last.
            for name, array in feeds.items():
                bound[name][...] = array
            run.replay()
        else:
            pasts, presents = pool.bind(step.first_row, count)
            inputs = feeds | pasts | self._factors.feeds(step.first_row, adapters)
            inputs |= stack.arrays if stack else {}
            repeatable = self.ranks.repeats and feeds[self.decoder.ids].size <= _REPEATED_TOKENS
            run = self.ranks.run(
                inputs, outputs, into=presents, repeatable=repeatable, best_of=best_of
            )
            if repeatable:
                runs[key] = feeds, run
                # A run holds its factors too.
                while len(runs) > _RUNS_PER_POOL or len({x[2] for x in runs}) > RESIDENT:
                    del runs[next(iter(runs))]
        pool.commit(step.first_row, count)
        self.steps += 1
        return run.outputs

    def logits(self, tokens: list[int], prefill: int, adapter: Adapter | None) -> np.ndarray:
        """[tokens, vocab] as generation computes them: `prefill` at once, then one at a time."""
        ends = range(min(max(prefill, 1), len(tokens)), len(tokens) + 1)
        return self.logits_in_steps(tokens, ends, adapter)

    def logits_in_steps(
        self,
        tokens: list[int],
        ends: Sequence[int],
        adapter: Adapter | None = None,
        memory: Memory | None = None,
    ) -> np.ndarray:
        """The same, in steps that stop at each of `ends`."""
        decoder, pool, rows, start = self.decoder, self.new_pool(1, len(tokens) + 1), [], 0
        for end in ends:
            past = start if decoder.cached and start > decoder.refill_point(end) else 0
            row = Row(past, tokens[past:end], range(start - past, end - past), adapter, memory)
            logits = self.run(pool, Step([row]), (decoder.logits,))[decoder.logits]
            rows.append(logits[0, : end - start].copy())
            start = end
        return np.concatenate(rows)

    def _encoded(self, rows: Sequence[Row]) -> Stack | None:
        """An encoder-decoder's write-once states. A row's first step runs the encoder."""
        if self.ranks.encoder is None:
            return None
        for row in rows:
            if row.memory is None:
                raise InputError(
                    "An encoder-decoder's steps need a source, so it takes no batch_invariant, "
                    "draft_examples or draft_model, and gives logits only through `run`."
                )
            if not row.memory.states:
                pasts = {
                    rank_name(rank, str(state.present)): rank_name(rank, state.past)
                    for rank in self.ranks.held
                    for state in self.manifest.shards[rank].written_once
                }
                written = self.encode(row.memory.source, pasts, row.adapter, resident=True)
                row.memory.write({pasts[present]: array for present, array in written.items()})
        return stacked([row.memory for row in rows if row.memory], self.ranks.device)

    def _feeds(self, step: Step, capacity: int, extra: Arrays) -> Arrays:
        rows, width, places = step.rows, 1, 1
        if self._invariant:
            # ONNX Runtime has other kernels for a lone token, and for the last of an odd number.
            # They round otherwise, so a filler keeps every real token out of them.
            past, longest, places = max(x.past for x in rows), max(len(x.tokens) for x in rows), 2
            if self.decoder.cached and past + longest < min(capacity, self.decoder.reach(past)):
                if rewinds(self.states):  # Attention passes over mere padding.
                    rows = [
                        replace(x, tokens=x.tokens + x.tokens[: len(x.tokens) % 2]) for x in rows
                    ]
                elif any(x.past + len(x.tokens) > longest for x in rows):
                    width = 2  # It also takes no step that is wider than every sequence.
        feeds = step_feeds(self.manifest.inputs[0], rows, width, places)
        for name, values in extra.items():
            padding = feeds[WANTED].shape[1] - values.shape[1]
            feeds[name] = np.pad(values, [(0, 0), (0, padding), (0, 0)]) if padding else values
        return feeds


def step_feeds(ids: TensorSpec, rows: Sequence[Row], width: int = 1, places: int = 1) -> Arrays:
    """A step's inputs but for states and slots, padded to multiples of `width` and `places`."""
    return {
        ids.name: _padded([row.tokens for row in rows], width, ids.dtype),
        PAST_LENGTHS: np.array([row.past for row in rows], np.int64),
        NEW_LENGTHS: np.array([len(row.tokens) for row in rows], np.int64),
        WANTED: _padded([row.wanted for row in rows], places, "int64"),
    }


def _padded(rows: Sequence[Sequence[int]], multiple: int, dtype: str) -> np.ndarray:
    width = -(-max(1, *map(len, rows)) // multiple) * multiple
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], dtype)
