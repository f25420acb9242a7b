"""Compares a bundle's all-reduces with the reference's modules, to say where it goes wrong."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from lora_graph.verify.blame import distance
from lora_graph.verify.limits import LIMITS
from lora_graph.verify.probe import Outputs, Probe
from lora_graph.verify.reference import Eager, as_array
from lora_graph.verify.sketch import sketch
from lora_graph.verify.stagewise import TRAIL_BUCKETS
from lora_graph.weights.read import read


def module_outputs(eager: Eager, probe: Probe) -> Outputs:
    """A sketch of each module's output less its bias, where it is as wide as an all-reduce."""
    seen: Outputs = {}
    widths = {c.shape[-1] for c in eager.manifest.collectives if c.shape}
    tokens = next(iter(probe.inputs.values())).shape

    def note(path: str, module: Any, inputs: Any, output: Any) -> None:
        if not torch.is_tensor(output) or not output.ndim or output.shape[-1] not in widths:
            return
        value = as_array(output)
        if probe.new_lengths:
            if value.size != np.prod(tokens) * value.shape[-1]:
                return
            value = value.reshape(*tokens, -1)
        rows = probe.compared(value)
        seen.setdefault(path, sketch(rows - _bias(eager, path, rows.shape[1]), TRAIL_BUCKETS))

    with ExitStack() as hooks:
        for path, module in eager.reference.module.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, path)))
        eager.run([probe])
    return seen


def differing_sums(
    eager: Eager, trail: Outputs, seen: Outputs, noise: dict[str, float]
) -> dict[str, bool]:
    """Whether each all-reduce of a linear or a table is further off than its module's `noise`."""
    floor = LIMITS[eager.manifest.precision].floor / 3
    differing = {}
    for collective in eager.manifest.collectives:
        actual, own = trail.get(collective.output), seen.get(collective.module)
        if actual is None or own is None or not _is_matrix(eager, collective.module):
            continue
        if own.shape == actual.shape:
            limit = max(floor, 2 * noise.get(collective.module, 0))
            # One all-reduce may serve two branches that the model adds up.
            others = [value for value in seen.values() if value.shape == own.shape]
            explanations = [own, *others, *(own + other for other in others if other is not own)]
            differing[collective.output] = all(distance(actual, e) > limit for e in explanations)
    return differing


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
