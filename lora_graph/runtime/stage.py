"""One session's run, bound so that it can be repeated at almost no cost."""

import re
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnxruntime as ort

from lora_graph.manifest.graphs import Collective
from lora_graph.runtime.execute.sessions import input_names

Arrays = dict[str, np.ndarray]

_view = ort.OrtValue.ortvalue_from_numpy  # It shares the memory of a contiguous array.


class OpenStage:
    def __init__(self, session: ort.InferenceSession, collective: Collective | None = None) -> None:
        self.session, self.collective = session, collective
        self.inputs = input_names(session)
        self.outputs = [output.name for output in session.get_outputs()]

    def changing_outputs(self, axes: set[str]) -> set[str]:
        """Those whose shapes do not follow from the sizes of `axes`, such as a rope table's."""
        return {
            output.name
            for output in self.session.get_outputs()
            for size in output.shape
            if not axes.issuperset(re.findall(r"[A-Za-z_]\w*", str(size)))
        }

    def run(
        self,
        values: Arrays,
        into: Arrays,
        changing: Collection[str],
        latest: dict[str, ort.OrtValue],
    ) -> Callable[[], object]:
        """Add the outputs to `values`. Returns a call that computes them again, in place.

        `changing` values cannot stay in place, so those calls hand them on through `latest`.
        """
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

        taken = [name for name in self.inputs if name in changing]
        given = {name: index for index, name in enumerate(self.outputs) if name in changing}

        def rebind_and_run() -> None:
            for name in taken:
                binding.bind_ortvalue_input(name, latest[name])
            for name in given:
                binding.bind_output(name)
            run()
            for name, index in given.items():
                latest[name] = binding.get_outputs()[index]

        return rebind_and_run if taken or given else run
