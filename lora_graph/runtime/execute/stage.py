"""One session's run, bound so that it can be repeated at almost no cost."""

import re
from collections.abc import Callable, Collection
from functools import partial

import onnxruntime as ort

from lora_graph.runtime.execute.buffers import Arrays, view
from lora_graph.runtime.execute.sessions import input_names


class OpenStage:
    def __init__(self, session: ort.InferenceSession, key: Callable[[str], str]) -> None:
        """`key` gives what the process calls each of the session's inputs and outputs."""
        self.session = session
        self.inputs = {key(name): name for name in input_names(session)}
        self.outputs = {key(output.name): output.name for output in session.get_outputs()}

    def changing_outputs(self, axes: set[str]) -> set[str]:
        """Those whose shapes do not follow from the sizes of `axes`, such as a rope table's."""
        return {
            key
            for key, output in zip(self.outputs, self.session.get_outputs(), strict=True)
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
        for key, name in self.inputs.items():
            if key in values:  # An input with a default, such as a slot, may be left out.
                binding.bind_ortvalue_input(name, view(values[key]))
        for key, name in self.outputs.items():
            if key in into:
                binding.bind_ortvalue_output(name, view(into[key]))
            else:
                binding.bind_output(name)
        run = partial(self.session.run_with_iobinding, binding)
        run()
        results = binding.get_outputs_as_ortvaluevector()
        for index, key in enumerate(self.outputs):
            values[key] = into[key] if key in into else results[index].numpy()
        taken = [key for key in self.inputs if key in changing]
        given = {key: index for index, key in enumerate(self.outputs) if key in changing}

        def rebind_and_run() -> None:
            for key in taken:
                binding.bind_ortvalue_input(self.inputs[key], latest[key])
            for key in given:
                binding.bind_output(self.outputs[key])
            run()
            for key, index in given.items():
                latest[key] = binding.get_outputs()[index]

        return rebind_and_run if taken or given else run
