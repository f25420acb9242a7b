"""Takes the probes through every form of a bundle, on a thread beside the reference's.

Opening a graph uses one core, and reading the reference's weights gains little from more. So the
stages get half of the cores meanwhile. The next form opens, and then waits to have them all.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lora_graph.manifest.verdict import Verdict
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.execute.sessions import usable_cores
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.verify.judging.compare import Comparison, Mismatch, preference
from lora_graph.verify.judging.rounding import judge_kernels, measure_loss
from lora_graph.verify.probes.forms import Form, Names, RanksDisagree
from lora_graph.verify.twin.build import Twin, twin_of
from lora_graph.verify.twin.floats import Floats
from lora_graph.weights.serial import Parameters
from lora_graph.weights.survival import Slope, stored_slope

BATCH = 1  # the probe that has several rows
KEPT_PROBES = BATCH + 1  # A kept adapter has no part in what the later ones test.
_MEASURED = 2  # probes, on which the whole loss is measured


@dataclass
class Results:
    """What one form gave on the probes."""

    by_adapter: dict[str | None, list[Outputs]] = field(default_factory=dict)
    mixed: list[Outputs] = field(default_factory=list)  # the batch, with each of the mixtures
    trails: dict[str | None, Outputs] = field(default_factory=dict)

    def __iter__(self) -> Iterator[np.ndarray]:
        for results in (*self.by_adapter.values(), self.mixed):
            for outputs in results:
                yield from outputs.values()


class Runs:
    """Each run is made once, and one at a time. Its error is raised only when it is asked for."""

    def __init__(
        self, bundle: Bundle, comparisons: Sequence[Comparison], floats: Sequence[Floats]
    ) -> None:
        """The first comparison is of the bundle with no kept adapter."""
        self.bundle, self.comparisons, self.floats = bundle, comparisons, floats
        self._rounds = bundle.manifest.precision != "fp32"
        # The main one is given the stored weights' errors.
        self._plain = comparisons[0].eager.copy() if self._rounds else comparisons[0].eager
        self._threads = max(1, usable_cores() // 2)
        self._probes: Sequence[Probe] = ()
        self._runs: dict[tuple[Any, ...], Future[Any]] = {}
        self._worker, self._stopped = ThreadPoolExecutor(1), threading.Event()
        self._alone = threading.Event()  # The reference is not running.

    def start(self, probes: Sequence[Probe]) -> None:
        """Begin the runs that a sound bundle needs, unless they have begun on these probes."""
        if list(map(id, probes)) == list(map(id, self._probes)):
            return
        self.close()
        self._probes, self._worker = probes, ThreadPoolExecutor(1)
        self._stopped.clear()
        self._begun(self._stages)
        if self._rounds:
            self._begun(self._loss)
            self._begun(self._slope)
            self._begun(self._twin, True, True)
        if self.bundle.manifest.joined:
            self._begun(self._joined)

    def close(self) -> None:
        """Waits for the probe that is running, and forgets all results."""
        self._stopped.set()
        self._worker.shutdown(cancel_futures=True)
        self._probes, self._runs = (), {}

    @contextmanager
    def beside(self, probes: Sequence[Probe]) -> Iterator[None]:
        """Start, and leave torch its share of the cores."""
        before = torch.get_num_threads()
        self.close()  # First, or it could wait for a form that waits for `_alone`.
        self._alone.clear()
        torch.set_num_threads(min(before, max(1, usable_cores() - self._threads)))
        try:
            self.start(probes)
            yield
        finally:
            torch.set_num_threads(before)
            self._alone.set()

    def stages(self) -> Results:
        return self._begun(self._stages).result()

    def joined(self) -> Results:
        return self._begun(self._joined).result()

    def twin(self, staged: bool, with_floats: bool) -> Results | None:
        """None if the twin would be the bundle itself."""
        return self._begun(self._twin, staged, with_floats).result()

    def loss(self) -> Verdict:
        """Of rounding, against the model with its own weights."""
        return self._begun(self._loss).result()

    def stored_slope(self) -> Slope | None:
        return self._begun(self._slope).result()

    def mixtures(self) -> list[Names]:
        """Adapters for the rows of one batch, so that each kept one runs beside the plain model."""
        kept = self.comparisons[1:]
        if not (kept and self.bundle.manifest.slots_by_row):
            return []
        room = len(self._probes[BATCH].new_lengths[0]) - 1
        starts = range(0, len(kept), room) if room else ()
        return [[None, *(each.adapter for each in kept[at : at + room])] for at in starts]

    def _begun(self, *call: Any) -> Future[Any]:
        if call not in self._runs:
            self._runs[call] = self._worker.submit(*call)
        return self._runs[call]

    def _stages(self) -> Results:
        results = self._results(form := Form(self.bundle, True, self._threads))
        for each in self.comparisons:
            results.trails[each.adapter] = form.trail(self._probes[0], [each.adapter])
        return results

    def _joined(self) -> Results:
        return self._results(self._on_all_cores(self.bundle, staged=False))

    def _loss(self) -> Verdict:
        actual = self.stages().by_adapter[None]  # They have run before this.
        return measure_loss(self.bundle.manifest, actual, self._plain.run(self._probes[:_MEASURED]))

    def _slope(self) -> Slope | None:
        source = self._plain.source
        return stored_slope(self.bundle.path, Parameters(source.weights, source.updates))

    def _twin(self, staged: bool, with_floats: bool) -> Results | None:
        with twin_of(self.bundle, staged, self.floats if with_floats else ()) as twin:
            if not twin.differs and not preference(self.bundle.manifest):
                return None
            return self._results(self._on_all_cores(twin.bundle, staged), twin)

    def _on_all_cores(self, bundle: Bundle, staged: bool) -> Form:
        form = Form(bundle, staged)
        self._alone.wait()
        return form

    def _results(self, form: Form, twin: Twin | None = None) -> Results:
        """A twin's kernels are tried on the first probe, which has no padding."""
        shifts, untried = (preference(form.manifest), twin.untried) if twin else ({}, {})
        totals = {name: np.zeros((1, 1), np.float32) for name in (twin.kernels if twin else ())}

        def outputs(probe: Probe, adapters: Names) -> Outputs:
            if self._stopped.is_set():
                raise CancelledError
            if probe is self._probes[0]:
                return form.outputs(probe, adapters, shifts, totals)
            return form.outputs(probe, adapters, shifts | untried)

        results = Results()
        for each in self.comparisons:
            found = results.by_adapter[each.adapter] = []
            for probe in self._probes[: None if each.adapter is None else KEPT_PROBES]:
                try:
                    found.append(outputs(probe, [each.adapter]))
                except RanksDisagree as error:
                    raise Mismatch(each, probe, error.problem) from None
        results.mixed = [outputs(self._probes[BATCH], names) for names in self.mixtures()]
        if twin:
            judge_kernels(twin, totals)
        return results
