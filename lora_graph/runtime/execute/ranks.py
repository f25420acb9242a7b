"""Runs an entry point on the ranks that this process holds: all of them, or under MPI its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lora_graph.manifest.bundle import rank_folder, rank_name
from lora_graph.manifest.graphs import WANTED, Collective, Entry
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.sessions import open_session
from lora_graph.runtime.execute.stage import OpenStage


@dataclass
class Run:
    """A run's outputs. To repeat it, refill the arrays that it was fed, and `replay`."""

    outputs: Arrays = field(default_factory=dict)
    calls: list[Callable[[], object]] = field(default_factory=list)

    def replay(self) -> None:
        for call in self.calls:
            call()


class Ranks:
    """A value that ranks do not share, such as a state, goes by its `rank_name`."""

    def __init__(
        self,
        bundle: Bundle,
        entry: Entry,
        transport: Transport,
        *,
        staged: bool = False,
        takes_turns: bool = False,
        **session_options: Any,
    ) -> None:
        """Ranks in one process run as the bundle's joined graph, unless `staged`.

        If it `takes_turns` with another model, its threads do not wait actively between runs.
        """
        manifest = bundle.manifest
        self.transport, self.held = transport, transport.held_ranks(manifest.ranks)
        self.slotted = bool(manifest.kept_adapters)
        self._shared = manifest.shared_inputs(entry) | {x.output for x in entry.collectives}
        joined = entry.joined if len(self.held) > 1 and not staged else None
        alone = not takes_turns and (bool(joined) or len(self.held) == len(entry.schedule) == 1)

        def opened(file: Path, key: Callable[[str], str]) -> OpenStage:
            return OpenStage(open_session(file, alone=alone, **session_options), key)

        self._schedule: list[tuple[list[OpenStage], Collective | None]] = []
        if joined:
            self._schedule.append(([opened(bundle.path / bundle.file_of(joined), str)], None))
        for stage in () if joined else entry.schedule:
            file = bundle.file_of(stage)
            stages = [
                opened(bundle.path / rank_folder(rank) / file, partial(self._key, rank))
                for rank in self.held
            ]
            self._schedule.append((stages, stage.collective))
        self._first_key = str if joined else partial(self._key, self.held[0])
        stages = [stage for stages, _ in self._schedule for stage in stages]
        self._last_reader = {key: stage for stage in stages for key in stage.inputs}
        axes = {WANTED, *(str(size) for spec in entry.inputs for size in spec.shape)}
        self._changing = {key for stage in stages for key in stage.changing_outputs(axes)}
        self._changing &= self._last_reader.keys()
        self._made = {key for stage in stages for key in stage.outputs}

    def run(
        self,
        feeds: Arrays,
        outputs: Collection[str],
        *,
        into: Arrays | None = None,
        repeatable: bool = False,
    ) -> Run:
        """Run until `outputs` are known and the arrays of `into` are written.

        An output is the first rank's, unless it is named by its `rank_name`. A `repeatable` run
        holds every value between stages; otherwise each is freed after use.
        """
        keys = {name: name if name in self._made else self._first_key(name) for name in outputs}
        into, values, run, latest = into or {}, dict(feeds), Run(), {}  # type: ignore[var-annotated]
        asked = set(keys.values())
        missing = asked | into.keys()
        remember = run.calls.append if repeatable else lambda call: None
        for stages, collective in self._schedule:
            for stage in stages:
                if stage.outputs:  # Nothing need lie between two collectives.
                    remember(stage.run(values, into, self._changing, latest))
                    missing.difference_update(stage.outputs)
            if not missing:
                break
            spent = [key for stage in stages for key in stage.inputs]
            if collective:
                spent += (pieces := [self._key(rank, collective.input) for rank in self.held])
                join, values[collective.output] = self.transport.bind(
                    collective, [values[key] for key in pieces]
                )
                join()
                remember(join)
                missing.discard(collective.output)
            for key in spent:
                if self._last_reader.get(key, stages[0]) in stages and key not in asked:
                    values.pop(key, None)
        run.outputs = {name: values[key] for name, key in keys.items()}
        return run

    def _key(self, rank: int, name: str) -> str:
        return name if name in self._shared else rank_name(rank, name)
