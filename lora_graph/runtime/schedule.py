"""Run this process's stages and collectives, on buffers that are bound once for each shape."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import onnxruntime as ort

from lora_graph.errors import InputError
from lora_graph.manifest.graphs import WANTED, State
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.execute.sessions import open_session
from lora_graph.runtime.join import joined_name
from lora_graph.runtime.prepare import prepare
from lora_graph.runtime.stage import Arrays, OpenStage


@dataclass
class Plan:
    """A run that can be repeated: refill the arrays that it was fed, and `replay`."""

    outputs: Arrays = field(default_factory=dict)
    calls: list[Callable[[], object]] = field(default_factory=list)

    def replay(self) -> None:
        for call in self.calls:
            call()


class Schedule:
    """The sessions of the ranks that this process runs: all of them, or under MPI its own."""

    def __init__(
        self,
        bundle: Bundle,
        transport: Transport,
        threads: int | None,
        provider: str | None,
        fillers: bool,
    ) -> None:
        manifest = bundle.manifest
        self.manifest, self.transport, self.fillers = manifest, transport, fillers
        ranks = [transport.process] if transport.processes > 1 else range(manifest.ranks)
        bundle.check(ranks)

        graphs = prepare(bundle, ranks, fillers)
        # All ranks have the same ops, and so agree on this.
        self.sensitivity = max(graph.sensitivity for graph in graphs)
        opened = partial(open_session, threads=threads, provider=provider, alone=len(graphs) == 1)
        self._stages = [
            OpenStage(opened(x.model.SerializeToString(), folder=x.folder), x.collective)
            for x in graphs
        ]
        self._last_reader = {name: stage for stage in self._stages for name in stage.inputs}
        axes = {WANTED, *(str(size) for spec in manifest.inputs for size in spec.shape)}
        self._changing = {
            name
            for stage in self._stages
            for name in stage.changing_outputs(axes)
            if name in self._last_reader
        }

        name_of = joined_name if len(ranks) > 1 else lambda rank, name: name
        # Where ranks were merged, one cache has all their heads, and the others are gone.
        shapes = {x.name: x.shape for stage in self._stages for x in stage.session.get_inputs()}
        self.states: list[State] = []
        for rank in ranks:
            for state in manifest.shards[rank].states:
                past, present = name_of(rank, state.past), name_of(rank, state.present)
                if past in shapes:
                    changes = {"past": past, "present": present, "shape": shapes[past]}
                    self.states.append(state.model_copy(update=changes))
        self._factors: dict[str | None, Arrays] = {None: {}}
        for adapter in manifest.kept_adapters:
            self._factors[adapter] = {
                name_of(rank, slot): factor
                for rank in ranks
                for slot, factor in bundle.factors(adapter, rank).items()
            }

    def check_adapter(self, adapter: str | None) -> None:
        if adapter not in self._factors:
            raise InputError(
                f"The bundle keeps no adapter {adapter!r}; it has "
                f"{', '.join(self.manifest.kept_adapters) or 'none'}. Export it with "
                "--keep-adapter NAME=SOURCE to choose an adapter per call."
            )

    def run(
        self,
        feeds: Arrays,
        outputs: Collection[str],
        adapter: str | None = None,
        *,
        into: Arrays | None = None,
        repeatable: bool = False,
    ) -> Plan:
        """Run until `outputs` are known and the arrays of `into` are written.

        A `repeatable` plan holds every value between stages; otherwise each is freed after use.
        """
        into = into or {}
        values, plan = feeds | self._factors[adapter], Plan()
        missing = {*outputs, *into}
        latest: dict[str, ort.OrtValue] = {}
        remember = plan.calls.append if repeatable else lambda call: None
        for stage in self._stages:
            spent = list(stage.inputs)
            if stage.outputs:  # Nothing need lie between two collectives.
                remember(stage.run(values, into, self._changing, latest))
                missing.difference_update(stage.outputs)
            if not missing:
                break
            if collective := stage.collective:
                join, values[collective.output] = self.transport.bind(
                    collective, values[collective.input]
                )
                join()
                remember(join)
                missing.discard(collective.output)
                spent.append(collective.input)
            for name in spent:
                if self._last_reader.get(name, stage) is stage and name not in outputs:
                    values.pop(name, None)
        plan.outputs = {name: values[name] for name in outputs}
        return plan

    def close(self) -> None:
        self._stages, self._last_reader = [], {}
