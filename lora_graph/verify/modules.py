"""Compares a bundle's all-reduces with the reference's modules, to say where it goes wrong."""

from functools import partial
from typing import Any

import numpy as np
import torch

from lora_graph.verify.blame import differs
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.reference import Eager, hooked
from lora_graph.verify.sketch import sketch
from lora_graph.verify.stagewise import TRAIL_BUCKETS
from lora_graph.weights.read import read


def differing_sums(eager: Eager, probe: Probe, trail: Outputs) -> dict[str, bool]:
    """Whether each all-reduce of a linear or a table differs, by the all-reduce's output."""
    manifest = eager.manifest
    sums = [c for c in manifest.collectives if c.output in trail and c.shape]
    seen = _module_outputs(eager, probe, {c.shape[-1] for c in sums})
    differing = {}
    for collective in sums:
        actual, own = trail[collective.output], seen.get(collective.module)
        if own is None or own.shape != actual.shape or not _is_matrix(eager, collective.module):
            continue
        # One all-reduce may serve two branches that the model adds up.
        others = [value for value in seen.values() if value.shape == own.shape]
        explanations = [own, *others, *(own + other for other in others if other is not own)]
        differing[collective.output] = all(differs(manifest, actual, e) for e in explanations)
    return differing


def _module_outputs(eager: Eager, probe: Probe, widths: set[int | str]) -> Outputs:
    """A sketch of each module's output less its bias, where that has one of the `widths`."""
    seen: Outputs = {}
    tokens = next(iter(probe.inputs.values())).shape

    def note(path: str, module: Any, inputs: Any, output: Any) -> None:
        if not torch.is_tensor(output) or not output.ndim or output.shape[-1] not in widths:
            return
        value = output.detach().float().numpy()
        if probe.new_lengths:
            if value.size != np.prod(tokens) * value.shape[-1]:
                return
            value = value.reshape(*tokens, -1)
        rows = probe.compared(value)
        seen.setdefault(path, sketch(rows - _bias(eager, path, rows.shape[1]), TRAIL_BUCKETS))

    modules = eager.reference.module.named_modules()
    with hooked({module: partial(note, path) for path, module in modules}):
        eager.run([probe])
    return seen


def _own(eager: Eager, path: str, name: str) -> Any:
    """The recipe of a module's parameter, which a LoRA layer keeps in its base."""
    weights = eager.source.weights
    return weights.get(f"{path}.{name}") or weights.get(f"{path}.base.{name}")


def _is_matrix(eager: Eager, path: str) -> bool:
    weight = _own(eager, path, "weight")
    return weight is not None and len(weight.shape) == 2


def _bias(eager: Eager, path: str, width: int) -> np.ndarray | float:
    bias = _own(eager, path, "bias")
    return read(bias).numpy() if bias is not None and bias.shape == (width,) else 0.0
