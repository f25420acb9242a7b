"""Runs probes through the user's model in eager torch."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from lora_graph.graph.capture import name_outputs
from lora_graph.manifest import Manifest
from lora_graph.models.source import Source
from lora_graph.progress import progress
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.verify.reference.ties import Ties
from lora_graph.weights.lazy import recipe_of
from lora_graph.weights.read import read


class Eager:
    """A source's reference. Each call of it reads all the weights, so probes share calls."""

    def __init__(self, source: Source, manifest: Manifest) -> None:
        self.source, self.manifest = source, manifest
        self.reference = source.build_reference()
        self._takes = inspect.signature(source.module.forward).parameters
        self.closest_ties: dict[str, float] = {}  # in each probe's last run, by its name

    def run(self, probes: Sequence[Probe]) -> list[Outputs]:
        batches = defaultdict(list)
        for index, probe in enumerate(probes):
            # Only a decoder's rows are known not to affect each other.
            widths = tuple(array.shape[1:] for array in probe.inputs.values())
            batches[(widths, probe.first) if self.manifest.decoder else index].append(index)
        results: dict[int, Outputs] = {}
        for indices in batches.values():
            together = self._takes_together([probes[index] for index in indices])
            for group in [indices] if together else [[index] for index in indices]:
                batch = [probes[index] for index in group]
                with Ties() as ties:
                    results |= zip(group, self._run_batch(batch), strict=True)
                self.closest_ties |= {probe.name: ties.closest for probe in batch}
        return [results[index] for index in range(len(probes))]

    def call(self, inputs: Mapping[str, np.ndarray], first: int = 0) -> tuple[Outputs, int]:
        """The outputs by name, and the position that they begin at, which is at most `first`."""
        arguments: dict[str, Any] = {name: torch.tensor(array) for name, array in inputs.items()}
        if decoder := self.manifest.decoder:
            ids = arguments[decoder.ids]
            for name in self.source.examples.keys() - arguments.keys():
                fill = self.source.defaults.get(name, 1)
                arguments[name] = torch.full(
                    ids.shape, fill, dtype=self.source.examples[name].dtype
                )
            if self.source.causal_lm and "attention_mask" in self._takes:
                arguments["attention_mask"] = torch.ones_like(ids)  # Or a pad id draws a warning.
        first = first if "logits_to_keep" in self._takes else 0
        if first:
            arguments["logits_to_keep"] = ids.shape[1] - first
        with torch.no_grad(), _progress_through(self.reference.module):
            result = self.reference.module(**self.source.constants | arguments)
        named = name_outputs(result)
        return {o.name: as_array(named[o.name]) for o in self.manifest.outputs}, first

    def _takes_together(self, probes: list[Probe]) -> bool:
        """The model may take another path at a batch size that the bundle refuses."""
        if len(probes) == 1 or self.manifest.decoder is None:
            return True
        ids = np.concatenate([probe.inputs[self.manifest.decoder.ids] for probe in probes])
        axes = map(str, self.manifest.inputs[0].shape)
        return self.manifest.refusal(dict(zip(axes, ids.shape, strict=True))) is None

    def _run_batch(self, probes: list[Probe]) -> Iterator[Outputs]:
        if self.manifest.decoder is None:
            outputs, _ = self.call(probes[0].inputs)
            yield {name: probes[0].compared(value) for name, value in outputs.items()}
            return
        name = self.manifest.decoder.ids
        inputs = {key: np.concatenate([x.inputs[key] for x in probes]) for key in probes[0].inputs}
        outputs, start = self.call(inputs, probes[0].first)
        row = 0
        for probe in probes:
            yield {name: probe.compared(value[row:], start) for name, value in outputs.items()}
            row += len(probe.inputs[name])


def as_array(value: torch.Tensor) -> np.ndarray:
    """A module may return a weight itself, which has not been read yet."""
    return read(recipe_of(value)).numpy()


@contextmanager
def _progress_through(model: torch.nn.Module) -> Iterator[None]:
    layers = [
        m for owner in model.modules() if isinstance(owner, torch.nn.ModuleList) for m in owner
    ]
    with (
        progress("Running the model", total=len(layers), unit="layer") as bar,
        ExitStack() as hooks,
    ):

        def advance(*_: object) -> None:
            bar.update()

        for layer in [] if bar.disable else layers:
            hooks.enter_context(layer.register_forward_hook(advance))
        yield
