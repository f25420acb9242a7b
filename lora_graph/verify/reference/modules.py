"""What the reference's blocks and matrices give, by which a fault is found in a bundle."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from lora_graph.runtime.record.probe import Probe, as_matrix
from lora_graph.runtime.record.sketch import sketch
from lora_graph.runtime.record.stored import TRAIL_BUCKETS
from lora_graph.verify.reference.eager import Eager, as_array
from lora_graph.weights.read import read


@dataclass
class ModuleOutput:
    path: str
    is_block: bool  # if not, it has a matrix
    in_encoder: bool  # of an encoder-decoder
    width: int
    sketches: list[np.ndarray]  # of the output, and of that less the module's bias


def module_outputs(eager: Eager, probe: Probe) -> list[ModuleOutput]:
    """In the order in which the modules end."""
    model: Any = eager.reference.module
    seen = {}
    tokens = next(iter(probe.inputs.values())).shape
    lists = (x for x in model.modules() if isinstance(x, nn.ModuleList | nn.Sequential))
    blocks = {block for owner in lists for block in owner if any(True for _ in block.children())}
    encoder = set(model.get_encoder().modules()) if eager.manifest.encoder_decoder else set()

    def note(path: str, module: Any, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if path in seen or not torch.is_tensor(output) or output.ndim < 2:
            return
        value = as_array(output)
        if not probe.new_lengths:
            rows = probe.compared(value)
        elif value.size == np.prod(tokens) * value.shape[-1]:
            rows = probe.compared(value.reshape(*tokens, -1))
        elif eager.manifest.encoder_decoder:  # The bundle encodes each row without its padding.
            real = probe.inputs.get("attention_mask", np.ones(0)) > 0
            rows = as_matrix(value[real] if value.shape[:2] == real.shape else value)
        else:
            return
        bias = _own(eager, path, "bias")
        forms = (
            [rows, rows - read(bias).numpy()] if bias and bias.shape == rows.shape[1:] else [rows]
        )
        sketches = [sketch(form, TRAIL_BUCKETS) for form in forms]
        seen[path] = ModuleOutput(
            path, module in blocks, module in encoder, rows.shape[1], sketches
        )

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            weight = _own(eager, path, "weight")
            if module in blocks or (weight and len(weight.shape) == 2):
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        eager.run([probe])
    return list(seen.values())


def _own(eager: Eager, path: str, name: str) -> Any:
    """The recipe of a module's parameter, which a LoRA layer keeps in its base."""
    weights = eager.source.weights
    return weights.get(f"{path}.{name}") or weights.get(f"{path}.base.{name}")
