"""From a model with lazy parameters and its adapter's layers, a Source and its reference."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lora_graph.adapters import load_adapter
from lora_graph.models.source import Reference
from lora_graph.nn import LoRALinear
from lora_graph.weights.lazy import Lazy, Missing, lazy_parameter, recipe_of, replace_parameters
from lora_graph.weights.recipes import Folded, Recipe, Update, Values


@dataclass
class Unmerged:
    """`model` is the reference: its lazy parameters are read as it runs, and freed after."""

    model: Any
    # The base's own recipes. An adapter's loader overwrites trained biases and saved tables.
    before: list[tuple[Lazy, Recipe]] = field(init=False)
    # Our own LoRA layers that become updates, so that refit can swap their ranks and scales. Any
    # other is the caller's code, and is traced as it stands.
    adapted: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.before = [
            (parameter, parameter.recipe)
            for parameter in self.model.parameters()
            if isinstance(parameter, Lazy)
        ]

    @property
    def has_peft_layers(self) -> bool:
        return any(type(module).__module__.startswith("peft.") for module in self.model.modules())

    @property
    def lora_layers(self) -> dict[str, LoRALinear]:
        return {path: m for path, m in self.model.named_modules() if isinstance(m, LoRALinear)}

    def own_adapter(self) -> None:
        self.adapted = list(self.lora_layers)

    def load_json(self, folder: Path) -> None:
        old = self.lora_layers
        load_adapter(self.model, folder)
        self.adapted += [
            path
            for path, layer in self.lora_layers.items()
            if layer is not old.get(path) and path not in self.adapted
        ]
        replace_parameters(
            self.model, lambda _, p: p if isinstance(p, Lazy) else lazy_parameter(recipe_of(p))
        )

    def separate(self) -> tuple[nn.Module, dict[str, Recipe], dict[str, tuple[Update, ...]]]:
        """A Source's module, weights and updates."""
        if self.has_peft_layers:
            from lora_graph.adapters.peft_layers import unwrap

            module, owned = unwrap(self.model)
        else:
            module, owned = copy.deepcopy(self.model), {}
        for path in self.adapted:
            layer: Any = module.get_submodule(path)
            module.set_submodule(path, layer.base)
            update = Update(recipe_of(layer.lora_b), recipe_of(layer.lora_a), layer.scale)
            owned[layer.base, "weight"] = (update,)
        weights, updates = {}, {}
        for prefix, owner in module.named_modules(remove_duplicate=False):
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                path = f"{prefix}.{name}".removeprefix(".")
                weights[path] = recipe_of(parameter)
                if found := owned.get((owner, name)):
                    weights[path], updates[path] = _peel(weights[path], found)
        buffers = {buffer: recipe_of(buffer) for buffer in module.buffers()}
        weights |= {path: buffers[b] for path, b in module.named_buffers(remove_duplicate=False)}
        replace_parameters(
            module, lambda _, old: nn.Parameter(torch.empty(old.shape, dtype=old.dtype), False)
        )
        return module.eval(), weights, updates

    def reference(self) -> Reference:
        self.model.eval().requires_grad_(False)
        has_adapter = self.has_peft_layers or self.lora_layers
        return Reference(self.model, self._without_adapter if has_adapter else None)

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        factors: list[Any] = [layer.lora_b for layer in self.lora_layers.values()]
        zeros = [(b, Values(torch.zeros(b.shape))) for b in factors]
        with ExitStack() as restore:
            if self.has_peft_layers:
                from lora_graph.adapters.peft_layers import disabled

                restore.enter_context(disabled(self.model))
            for parameter, recipe in (*self.before, *zeros):
                if not isinstance(recipe, Missing):
                    restore.callback(setattr, parameter, "recipe", parameter.recipe)
                    parameter.recipe = recipe
            yield


def _peel(weight: Recipe, updates: tuple[Update, ...]) -> tuple[Recipe, tuple[Update, ...]]:
    """A residual, such as PiSSA's, is one more update to the base's own weight."""
    while isinstance(weight, Folded):
        updates = (weight.update, *updates)
        weight = weight.source
    return weight, updates
