"""Read what PEFT's layers compute, as plain modules and updates to their weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn

from lora_graph.adapters.peft_options import MERGE, check_layers
from lora_graph.errors import InputError
from lora_graph.private.peft import set_disabled
from lora_graph.private.transformers import forget_adapter
from lora_graph.weights.lazy import lazy_parameter, recipe_of, replace_parameters
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Update, folded

# By the module that owns a parameter, and its name there.
OwnedUpdates = dict[tuple[nn.Module, str], tuple[Update, ...]]


def unwrap(model: nn.Module) -> tuple[nn.Module, OwnedUpdates]:
    """A copy of `model` without PEFT's layers, and what they add to the copy's parameters."""
    check_configs(model)
    copies: dict[int, Any] = {id(getattr(model, "peft_config", ...)): None}
    updates: OwnedUpdates = {}
    # Inner layers first, so that copying an outer one finds them replaced.
    for path, layer in reversed(list(model.named_modules())):
        if isinstance(layer, ModulesToSaveWrapper):
            active = [] if layer.disable_adapters else layer.active_adapters
            inner = layer.modules_to_save[active[0]] if active else layer.original_module
            copies[id(layer)] = copy.deepcopy(inner, copies)
        elif isinstance(layer, TrainableTokensWrapper):
            plain = copies[id(layer)] = copy.deepcopy(layer.original_module, copies)
            tokens = layer.token_adapter
            rows = tokens.get_merged_weights(_acting(tokens, path))
            plain.weight = lazy_parameter(recipe_of(rows))
        elif isinstance(layer, lora.LoraLayer):
            plain = copies[id(layer)] = copy.deepcopy(layer.base_layer, copies)
            _read_layer(layer, path, plain, updates)
    module = copy.deepcopy(model, copies)
    vars(module).pop("peft_config", None)
    forget_adapter(module)
    for layer in model.modules():
        if isinstance(layer, lora.MultiheadAttention):
            # It merges and unmerges in place as it runs, so it needs values of its own.
            replace_parameters(layer, lambda _, p: nn.Parameter(read(recipe_of(p)).clone(), False))
    return module, {owner: found for owner, found in updates.items() if found}


@contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    """Run `model` without its adapter. A merged one stays: it is part of the weights."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
        and not (layer.disable_adapters or layer.merged_adapters)
    ]
    try:
        for layer in layers:
            set_disabled(layer, True)
        yield
    finally:
        for layer in layers:
            set_disabled(layer, False)


def check_configs(model: nn.Module) -> None:
    for module in model.modules():
        for name, config in getattr(module, "peft_config", {}).items():
            options = vars(config) | {"peft_type": config.peft_type.value}
            check_layers(options, f"The model's adapter {name!r}")


def _acting(layer: Any, path: str) -> list[str]:
    """The adapters that a layer's forward applies."""
    if layer.disable_adapters and layer.merged:
        raise InputError(
            f"The adapter of {path} is both merged and disabled, so the model's next call would "
            "change its weights. Call unmerge_adapter() first."
        )
    return [] if layer.disable_adapters or layer.merged else layer.active_adapters


def _read_layer(layer: Any, path: str, plain: Any, updates: OwnedUpdates) -> None:
    if not type(layer).__module__.startswith("peft."):
        raise InputError(f"{path} is a custom LoRA layer, {type(layer).__name__}. {MERGE}")
    names = [n for n in _acting(layer, path) if n in layer.lora_A or n in layer.lora_embedding_A]
    if any(layer.use_dora[name] for name in names[1:]):
        raise InputError(
            f"{path} applies DoRA after another adapter, which PEFT itself computes in two ways, "
            "merged and unmerged. Activate one adapter with set_adapter."
        )
    if names and getattr(plain, "groups", 1) > 1:
        raise InputError(
            f"The adapter of {path} mixes the groups of a grouped convolution, which its weight "
            "cannot hold. Train the adapter without that layer."
        )
    found = tuple(_update(layer, name) for name in names)
    if isinstance(layer, lora.MultiheadAttention):
        # Attention reads its projections' weights without calling them.
        for owner, name, changes in (
            (plain, "in_proj_weight", found),
            (plain.out_proj, "weight", updates.pop((plain.out_proj, "weight"), ())),
        ):
            setattr(owner, name, lazy_parameter(folded(recipe_of(getattr(owner, name)), changes)))
        return
    updates[plain, getattr(layer, "parameter_name", "weight")] = found
    for name in names:
        if layer.lora_bias[name]:
            bias = layer.scaling[name] * layer.lora_B[name].bias
            plain.bias = lazy_parameter(
                recipe_of(bias if plain.bias is None else plain.bias + bias)
            )


def _update(layer: Any, name: str) -> Update:
    flip = isinstance(layer, lora.Embedding) or getattr(layer, "fan_in_fan_out", False)
    if isinstance(layer, lora.Embedding):
        left, right = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
    elif isinstance(layer, lora.ParamWrapper) and layer.get_param().ndim == 3:
        left, right, _ = layer.get_delta_factors(name)
    else:
        left, right = _matrix(layer.lora_B[name]), _matrix(layer.lora_A[name])
    if name in getattr(layer, "lora_diag", ()):
        left = left * layer.lora_diag[name]
    if flip:
        left, right = right.T, left.T
    magnitude = None
    if layer.use_dora[name]:
        shape = (1, -1) if flip else (-1, *[1] * (layer.weight.ndim - 1))
        magnitude = recipe_of(layer.lora_magnitude_vector[name].weight.reshape(shape))
    return Update(recipe_of(left), recipe_of(right), float(layer.scaling[name]), magnitude)


def _matrix(factor: Any) -> torch.Tensor:
    if hasattr(factor, "weight_as_blockdiagonal_matrix"):
        return factor.weight_as_blockdiagonal_matrix()
    return factor.weight.flatten(1)
