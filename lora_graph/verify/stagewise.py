"""Runs a bundle's files as written, holding one stage of one rank in memory at a time.

Every step's tokens are known in advance, so a stage can do all steps of all probes before the
next stage is opened.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lora_graph.errors import VerificationError
from lora_graph.manifest.bundle import rank_folder
from lora_graph.manifest.graphs import WANTED, Collective
from lora_graph.progress import progress
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.cache.pool import Pool
from lora_graph.runtime.engine.runner import Row, step_feeds
from lora_graph.runtime.execute.sessions import input_names, open_session
from lora_graph.runtime.inputs import check_inputs
from lora_graph.verify.agreement import Values, alike, carries_a_difference, pieces
from lora_graph.verify.probe import Outputs, Probe, Step, as_matrix
from lora_graph.verify.sketch import sketch

TRAIL_BUCKETS = 16


@dataclass
class Result:
    outputs: Outputs = field(default_factory=dict)
    trail: Outputs = field(default_factory=dict)  # a sketch of each all-reduce, by its output
    apart_from: str | None = None  # the module from which on the ranks' hidden states differ


def run_stagewise(bundle: Bundle, runs: Sequence[tuple[Probe, str | None]]) -> list[Result]:
    """Run each probe, with the kept adapter named beside it."""
    manifest = bundle.manifest
    active = [_Run(bundle, probe, adapter) for probe, adapter in runs]
    ranks, schedule = range(manifest.ranks), manifest.schedule
    factors: dict[tuple[str | None, int], Values] = {
        (name, rank): {
            slot: x[None] if manifest.slots_by_row else x
            for slot, x in load_file(
                bundle.path / rank_folder(rank) / manifest.kept_adapters[name].file
            ).items()
        }
        for name in {run.adapter for run in active}
        for rank in ranks
        if name is not None
    }
    paths = [[bundle.path / rank_folder(r) / bundle.file_of(x) for r in ranks] for x in schedule]
    last_reads = {
        name: index
        for index, files in enumerate(paths)
        for file in files
        for name in input_names(open_session(file, pack=False))
    }
    pack = manifest.precision in ("int8", "int4")  # Integer kernels crawl without it.
    for index, stage in enumerate(progress("Running the bundle", schedule, unit="stage")):
        for rank in ranks:
            try:
                session = open_session(paths[index][rank], pack=pack)
                for run in active:
                    run.advance(session, rank, factors.get((run.adapter, rank), {}))
                del session
            except MemoryError:
                raise
            except Exception as error:  # ONNX Runtime's errors share no other base.
                raise VerificationError(
                    f"{stage.file} of rank {rank} does not run: {error}"
                ) from error
        live = {name for name, last in last_reads.items() if last > index}
        for run in active:
            if stage.collective:
                run.exchange(stage.collective, live)
            run.keep(live)
    return [run.finish() for run in active]


class _Run:
    """A probe on its way through the stages: the live values of each step, on each rank."""

    def __init__(self, bundle: Bundle, probe: Probe, adapter: str | None) -> None:
        manifest = self.manifest = bundle.manifest
        self.probe, self.adapter, self.result = probe, adapter, Result()
        self.steps: Sequence[Step | None]
        if decoder := manifest.decoder:
            ids = probe.inputs[decoder.ids]
            self.steps = list(probe.steps())
            feeds = [
                step_feeds(
                    manifest.inputs[0], list(map(Row, step.past, step.tokens(ids), step.wanted))
                )
                for step in probe.steps()
            ]
        else:
            self.steps, feeds = [None], [check_inputs(manifest, probe.inputs)]
        self.outputs = [spec.name for spec in manifest.outputs]
        self.values: list[list[Values]] = [[dict(f) for f in feeds] for _ in manifest.shards]
        if decoder:
            for values, shard in zip(self.values, manifest.shards, strict=True):
                values[0] |= Pool(shard.states, *ids.shape).bind(0, len(ids))[0]
        self.final = {*self.outputs, *(c.input for c in manifest.collectives[-1:])}

    def advance(self, session: Any, rank: int, factors: Values) -> None:
        reads = input_names(session)
        writes = [output.name for output in session.get_outputs()]
        states = [state for state in self.manifest.shards[rank].states if state.past in reads]
        before: Values = {}
        for values in self.values[rank]:
            values |= {s.past: before[s.present] for s in states if s.present in before}
            known = values | factors
            feeds = {name: known[name] for name in reads if name in known}
            values |= zip(writes, session.run(writes, feeds), strict=True)
            before = values

    def exchange(self, collective: Collective, live: set[str]) -> None:
        sums, apart = [], False
        for step, ranks in zip(self.steps, zip(*self.values, strict=True), strict=True):
            terms = pieces(ranks, collective.input)
            if collective.kind == "all_gather":
                joined = np.concatenate(terms, collective.axis)
            else:
                joined = np.asarray(sum(terms[1:], terms[0]))
                places = (
                    self._output_places if collective.shape[1:2] == [WANTED] else self._input_places
                )
                sums.append(places(step, joined))
            for values in ranks:
                values[collective.output] = joined
            apart = apart or (bool(sums) and carries_a_difference(collective, ranks, live))
        if sums:
            self.result.apart_from = (
                (self.result.apart_from or collective.module) if apart else None
            )
        if sums and len({rows.shape[1] for rows in sums}) == 1:
            self.result.trail[collective.output] = sketch(np.concatenate(sums), TRAIL_BUCKETS)

    def keep(self, names: set[str]) -> None:
        """Drop every other value, but for those that `finish` reads."""
        for values in chain(*self.values):
            for name in values.keys() - names - self.final:
                del values[name]

    def finish(self) -> Result:
        decoder = self.manifest.decoder
        for name in self.outputs:
            rows = []
            for step, ranks in zip(self.steps, zip(*self.values, strict=True), strict=True):
                value, *others = (self._output_places(step, v) for v in pieces(ranks, name))
                self._check_agreement(name, value, others)
                if step and decoder and decoder.split_logits and name == decoder.logits:
                    self._check_local_logits(step, ranks, value)
                rows.append(value)
            self.result.outputs[name] = np.concatenate(rows)
        self.values.clear()
        return self.result

    def _output_places(self, step: Step | None, value: np.ndarray) -> np.ndarray:
        if step is None:
            return self.probe.compared(value)
        rows = [value[row, : len(places)] for row, places in enumerate(step.wanted)]
        return as_matrix(np.concatenate(rows))

    def _input_places(self, step: Step | None, value: np.ndarray) -> np.ndarray:
        if step is None:
            return self.probe.compared(value)
        tokens = (len(step.new), max(step.new))
        if value.size % np.prod(tokens):
            return as_matrix(value[:0])
        value = value.reshape(*tokens, -1)
        return as_matrix(np.concatenate([value[row, w] for row, w in enumerate(step.wanted)]))

    def _check_agreement(self, name: str, value: np.ndarray, others: list[np.ndarray]) -> None:
        """Under MPI each rank answers for itself, and only rank 0 is held to the reference."""
        for rank, other in enumerate(others, 1):
            if not alike(value, other):
                since = self.result.apart_from
                raise VerificationError(
                    f"Ranks 0 and {rank} end with different {name} on {self.probe.name}: a "
                    "collective is missing, or a weight that both hold differs."
                    + (f" The first module that differs is {since}." if since else "")
                )

    def _check_local_logits(self, step: Step, ranks: Sequence[Values], logits: np.ndarray) -> None:
        """Generation chooses tokens from what the ranks hold before the last gather."""
        layout = self.manifest.vocab_layout
        assert layout is not None
        for rank, piece in enumerate(pieces(ranks, self.manifest.collectives[-1].input)):
            ids = layout.tokens(rank)
            local = self._output_places(step, piece)[:, : len(ids)]
            if not alike(logits[:, ids.start : ids.stop], local):
                raise VerificationError(
                    f"Rank {rank}'s logits change after the last gather, though the manifest says "
                    "that they are finished before it."
                )
