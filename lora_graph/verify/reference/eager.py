"""Runs probes through the user's model in eager torch."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from lora_graph.graph.capture import name_outputs
from lora_graph.manifest import Manifest
from lora_graph.models.source import Source
from lora_graph.progress import progress
from lora_graph.runtime.record.probe import Outputs, Probe
from lora_graph.verify.reference.lockstep import in_lockstep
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
        self._is_copy = False

    def run(self, probes: Sequence[Probe], side_by_side: bool = False) -> list[Outputs]:
        """Calls that run `side_by_side` read each weight once, but see no mode of the caller's."""
        batches = list(self._batches(probes))
        if side_by_side and len(batches) > 1:
            models = [self, *(self.copy() for _ in batches[1:])]
            pairs = zip(models, batches, strict=True)
            found = in_lockstep([partial(model._run_noting_ties, x) for model, x in pairs])
            for model in models[1:]:
                self.closest_ties |= model.closest_ties
        else:
            found = [self._run_noting_ties(batch) for batch in batches]
        results = dict(zip(map(id, chain(*batches)), chain(*found), strict=True))
        return [results[id(probe)] for probe in probes]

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
        with torch.no_grad(), _progress_through(self.reference.module, self._is_copy):
            result = self.reference.module(**self.source.constants | arguments)
        named = name_outputs(result)
        return {o.name: as_array(named[o.name]) for o in self.manifest.outputs}, first

    def copy(self) -> "Eager":
        """For another thread, since a forward may keep state in its modules."""
        other = copy.copy(self)
        other.reference = replace(self.reference, module=copy.deepcopy(self.reference.module))
        other.closest_ties, other._is_copy = {}, True
        return other

    def _batches(self, probes: Sequence[Probe]) -> Iterator[list[Probe]]:
        alike = defaultdict(list)
        for index, probe in enumerate(probes):
            # Only a decoder's rows are known not to affect each other.
            widths = tuple(array.shape[1:] for array in probe.inputs.values())
            alike[(widths, probe.first) if self.manifest.decoder else index].append(probe)
        for batch in alike.values():
            yield from [batch] if self._takes_together(batch) else ([probe] for probe in batch)

    def _run_noting_ties(self, probes: list[Probe]) -> list[Outputs]:
        with Ties() as ties:
            results = list(self._run_batch(probes))
        self.closest_ties |= {probe.name: ties.closest for probe in probes}
        return results

    def _takes_together(self, probes: list[Probe]) -> bool:
        """The model may take another path at a batch size that the bundle refuses."""
        if len(probes) == 1 or self.manifest.decoder is None:
            return True
        ids = _joined(probes)[0][self.manifest.decoder.ids]
        axes = map(str, self.manifest.inputs[0].shape)
        return self.manifest.refusal(dict(zip(axes, ids.shape, strict=True))) is None

    def _run_batch(self, probes: list[Probe]) -> Iterator[Outputs]:
        if self.manifest.decoder is None:
            outputs, _ = self.call(probes[0].inputs)
            yield {name: probes[0].compared(value) for name, value in outputs.items()}
            return
        inputs, rows = _joined(probes)
        outputs, start = self.call(inputs, probes[0].first)
        for probe in probes:
            own, rows = np.split(rows, [len(probe.new_lengths[0])])
            yield {name: probe.compared(value[own], start) for name, value in outputs.items()}


def _joined(probes: list[Probe]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """One batch, in which probes share the rows that they have in common, and each row's place."""
    inputs = {key: np.concatenate([x.inputs[key] for x in probes]) for key in probes[0].inputs}
    ids, *sources = inputs.values()
    if sources or len(probes) == 1:
        return inputs, np.arange(len(ids))
    distinct, places = np.unique(ids, axis=0, return_inverse=True)
    return dict.fromkeys(inputs, distinct), places


def as_array(value: torch.Tensor) -> np.ndarray:
    """A module may return a weight itself, which has not been read yet."""
    return read(recipe_of(value)).numpy()


@contextmanager
def _progress_through(model: torch.nn.Module, hidden: bool) -> Iterator[None]:
    layers = [
        m for owner in model.modules() if isinstance(owner, torch.nn.ModuleList) for m in owner
    ]
    with (
        progress(
            "Running the model", total=len(layers), unit="layer", disable=hidden or None
        ) as bar,
        ExitStack() as hooks,
    ):

        def advance(*_: object) -> None:
            bar.update()

        for layer in [] if bar.disable else layers:
            hooks.enter_context(layer.register_forward_hook(advance))
        yield
