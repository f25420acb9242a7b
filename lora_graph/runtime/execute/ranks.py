"""Runs an entry point on the ranks that this process holds: all of them, or under MPI its own."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from lora_graph.manifest.bundle import rank_folder, rank_name
from lora_graph.manifest.graphs import WANTED, Collective, Entry
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.device import Device, DeviceArray
from lora_graph.runtime.execute.gpus import Gpu
from lora_graph.runtime.execute.providers import CPU, Provider
from lora_graph.runtime.execute.resident import DeviceStage
from lora_graph.runtime.execute.sessions import Packing, open_session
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
        threads: int | None = None,
        provider: Provider | None = None,
        packing: Packing | None = None,
    ) -> None:
        """Ranks in one process run as the bundle's joined graph, unless `staged`.

        If it `takes_turns` with another model, its threads do not wait actively between runs.
        """
        manifest = bundle.manifest
        self.transport, self.held = transport, transport.held_ranks(manifest.ranks)
        provider = provider or Provider()
        packing = packing or ("parallel" if manifest.packs_in_parallel else "serial")
        provider.check_bundle(manifest)
        self.device, self.widest_step = None, provider.widest_step
        if isinstance(provider, Gpu):
            provider.check_room(sum(manifest.shards[rank].weights_size for rank in self.held))
            self.device = Device(bundle, provider, threads)
        self.repeats = provider.name == CPU  # Any other may copy an input as it is bound.
        self.slotted = bool(manifest.kept_adapters)
        self._shared = manifest.shared_inputs(entry) | {x.output for x in entry.collectives}
        joined = entry.joined if len(self.held) > 1 and not staged else None
        alone = not takes_turns and (bool(joined) or len(self.held) == len(entry.schedule) == 1)

        def opened(file: Path, key: Callable[[str], str]) -> OpenStage:
            session = open_session(file, threads, provider, alone=alone, packing=packing)
            return (
                DeviceStage(session, key, self.device) if self.device else OpenStage(session, key)
            )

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
        self._is_joined = bool(joined)
        stages = [stage for stages, _ in self._schedule for stage in stages]
        self._last_reader = {key: stage for stage in stages for key in stage.inputs}
        axes = {WANTED, *(str(size) for spec in entry.inputs for size in spec.shape)}
        self._changing = {key for stage in stages for key in stage.changing_outputs(axes)}
        self._changing &= self._last_reader.keys()
        self._made = {key for stage in stages for key in stage.outputs}
        self.encoder: Ranks | None = None
        if entry.entry == "step" and (encode := manifest.entries.get("encode")):
            self.encoder = Ranks(
                bundle,
                encode,
                transport,
                staged=staged,
                takes_turns=True,
                threads=threads,
                provider=provider,
                packing=packing,
            )

    def run(
        self,
        feeds: Arrays,
        outputs: Collection[str],
        *,
        into: Arrays | None = None,
        repeatable: bool = False,
        best_of: int = 0,
        resident: bool = False,
    ) -> Run:
        """Run until `outputs` are known and the arrays of `into` are written.

        An output is the first rank's, unless it is named by its `rank_name`. A `repeatable` run
        holds every value between stages; otherwise each is freed after use. Given `best_of`, the
        caller reads only the largest of so many columns, and a GPU sends no other. Outputs
        that are `resident` stay on the GPU, if there is one.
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
                    collective, [np.asarray(values[key]) for key in pieces]
                )
                join()
                remember(join)
                missing.discard(collective.output)
            for key in spent:
                if self._last_reader.get(key, stages[0]) in stages and key not in asked:
                    values.pop(key, None)
        for name, key in keys.items():
            run.outputs[name] = values[key] if resident else _on_host(values[key], best_of)
        return run

    def makes(self, name: str) -> bool:
        """Whether `run` can give this value, which is a collective's or goes by its `rank_name`."""
        return name in self._made or any(x and x.output == name for _, x in self._schedule)

    def _first_key(self, name: str) -> str:
        return name if self._is_joined else self._key(self.held[0], name)

    def _key(self, rank: int, name: str) -> str:
        return name if name in self._shared else rank_name(rank, name)


def _on_host(value: np.ndarray | DeviceArray, best_of: int) -> np.ndarray:
    if best_of and isinstance(value, DeviceArray) and value.dtype == "float32":
        return value.device.best(value, best_of)
    return np.asarray(value)
