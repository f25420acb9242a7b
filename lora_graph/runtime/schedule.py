"""Run this process's stages and collectives, on buffers that are bound once for each shape."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnxruntime as ort

from lora_graph.errors import InputError
from lora_graph.manifest import Collective, State
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.join import join_stages, joined_name
from lora_graph.runtime.sessions import input_names, open_session
from lora_graph.runtime.transport import Transport

Arrays = dict[str, np.ndarray]

_view = ort.OrtValue.ortvalue_from_numpy  # It shares the memory of a contiguous array.


@dataclass
class Plan:
    """A run that can be repeated: refill the arrays that it was fed, and `replay`."""

    outputs: Arrays = field(default_factory=dict)
    calls: list[Callable[[], object]] = field(default_factory=list)

    def replay(self) -> None:
        for call in self.calls:
            call()


class _Stage:
    def __init__(self, session: ort.InferenceSession, collective: Collective | None = None) -> None:
        self.session, self.collective = session, collective
        self.inputs = input_names(session)
        self.outputs = [output.name for output in session.get_outputs()]

    def run(self, values: Arrays, into: Arrays) -> Callable[[], object]:
        """Add the outputs to `values`. Returns a call that computes them again, in place."""
        binding = self.session.io_binding()
        for name in self.inputs:
            if name in values:  # An adapter's slot may stay empty.
                binding.bind_ortvalue_input(name, _view(values[name]))
        for name in self.outputs:
            if name in into:
                binding.bind_ortvalue_output(name, _view(into[name]))
            else:
                binding.bind_output(name)
        run = partial(self.session.run_with_iobinding, binding)
        run()
        results = binding.get_outputs_as_ortvaluevector()
        for index, name in enumerate(self.outputs):
            values[name] = into[name] if name in into else results[index].numpy()
        return run


class Schedule:
    """The sessions of the ranks that this process runs: all of them, or under MPI its own."""

    def __init__(
        self, bundle: Bundle, transport: Transport, threads: int | None, provider: str | None
    ) -> None:
        manifest = bundle.manifest
        self.manifest, self.transport = manifest, transport
        ranks = [transport.process] if transport.processes > 1 else range(manifest.ranks)
        bundle.check(ranks)

        opened = partial(open_session, threads=threads, provider=provider)
        if len(ranks) > 1:
            name_of = joined_name
            self._stages = [_Stage(opened(join_stages(bundle), folder=bundle.path, alone=True))]
        else:
            name_of = lambda rank, name: name  # noqa: E731
            alone = len(manifest.schedule) == 1
            self._stages = [
                _Stage(opened(bundle.stage_path(ranks[0], index), alone=alone), stage.collective)
                for index, stage in enumerate(manifest.schedule)
            ]
        self._last_reader = {name: stage for stage in self._stages for name in stage.inputs}

        self.states: list[State] = [
            state.model_copy(
                update={"past": name_of(rank, state.past), "present": name_of(rank, state.present)}
            )
            for rank in ranks
            for state in manifest.shards[rank].states
        ]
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
        for stage in self._stages:
            calls = [stage.run(values, into)]
            missing.difference_update(stage.outputs)
            if not missing:
                plan.calls += calls * repeatable
                break
            spent = list(stage.inputs)
            if collective := stage.collective:
                join, values[collective.output] = self.transport.bind(
                    collective, values[collective.input]
                )
                join()
                calls.append(join)
                missing.discard(collective.output)
                spent.append(collective.input)
            plan.calls += calls * repeatable
            for name in spent:
                if self._last_reader.get(name, stage) is stage and name not in outputs:
                    values.pop(name, None)
        plan.outputs = {name: values[name] for name in outputs}
        return plan

    def close(self) -> None:
        self._stages, self._last_reader = [], {}
