"""Save and load live layers: a file for one layer, a folder of `<module path>.json` for a model."""

import shutil
import tempfile
from pathlib import Path
from typing import overload

import torch.distributed as dist
from torch import nn

from lora_graph.adapters.json_format import AnyPath, LayerAdapter
from lora_graph.errors import InputError
from lora_graph.nn.lora import LoRALinear, VocabParallelLoRAProjection
from lora_graph.nn.parallel import ModuleT, held_slice
from lora_graph.nn.vocab import VocabParallelProjection


def save_adapter(layer: nn.Module, path: AnyPath) -> None:
    """Write a LoRALinear to a file, or every LoRALinear of a model to a folder.

    With slices, every rank of the group calls this. The first one writes, and all return or raise
    once it has finished.
    """
    layers = {
        name: module
        for name, module in layer.named_modules(remove_duplicate=False)
        if isinstance(module, LoRALinear)
    }
    if not layers:
        raise InputError(f"This {type(layer).__name__} has no LoRALinear, so no adapter to save.")
    adapters = {}
    for name, lora in layers.items():
        adapters[name] = adapter = LayerAdapter(*lora.whole_factors(), lora.alpha)
        shape = lora.out_features, lora.in_features
        adapter.require_fit(shape, adapter.lora_a.dtype, name or "The layer")

    part = next(filter(None, map(held_slice, layer.modules())), None)
    failure: list[InputError | None] = [None]
    if part is None or part.rank == 0:
        try:
            _write(adapters, Path(path))
        except InputError as error:
            failure[0] = error
    if part is not None:
        dist.broadcast_object_list(failure, group=part.running_group(), group_src=0)
    if failure[0]:
        raise failure[0]


@overload
def load_adapter(base: nn.Linear | LoRALinear, path: AnyPath) -> LoRALinear: ...
@overload
def load_adapter(base: ModuleT, path: AnyPath) -> ModuleT: ...
def load_adapter(base: nn.Module, path: AnyPath) -> nn.Module:
    """A new LoRALinear around a linear `base`; or a model, with a folder's layers put into it.

    A layer that the folder names loses any adapter it had. The others stay as they are.
    """
    if isinstance(base, nn.Linear | LoRALinear):
        adapter = LayerAdapter.read(path)
        _require_fit(base, adapter, path)
        return _adapted(base, adapter)
    adapters = read_adapter_folder(path)
    layers = find_adapted_layers(base, adapters, path)
    for name, layer in layers.items():
        base.set_submodule(name, _adapted(layer, adapters[name]))
    return base


def read_adapter_folder(folder: AnyPath) -> dict[str, LayerAdapter]:
    """A model's adapter, by module path. It needs no base."""
    try:
        files = [file for file in sorted(Path(folder).iterdir()) if _is_layer_file(file)]
    except OSError as error:
        raise InputError(
            f"Cannot read the adapter {folder} ({error.strerror}). "
            "A model's adapter is a folder of <module path>.json files."
        ) from error
    if not files:
        raise InputError(f"{folder} holds no <module path>.json file. Name a saved adapter.")
    return {file.stem: LayerAdapter.read(file) for file in files}


def find_adapted_layers(
    model: nn.Module, adapters: dict[str, LayerAdapter], folder: AnyPath
) -> dict[str, nn.Linear | LoRALinear]:
    """The layer of `model` that each adapter is for. Raises unless all of them fit."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {}
    for name, adapter in adapters.items():
        layer, parent = modules.get(name), modules.get(name.rpartition(".")[0])
        file = Path(folder, f"{name}.json")
        # These two parents read their layer's weight, and would not run its adapter.
        if isinstance(parent, LoRALinear | nn.MultiheadAttention) or not isinstance(
            layer, nn.Linear | LoRALinear
        ):
            raise InputError(
                f"{file} is for {name}, but the model has no linear layer there that can take an "
                "adapter. Use the model that the adapter was trained on."
            )
        _require_fit(layer, adapter, file)
        layers[name] = layer
    return layers


def _require_fit(layer: nn.Linear | LoRALinear, adapter: LayerAdapter, file: AnyPath) -> None:
    dtype = next(layer.parameters()).dtype
    adapter.require_fit((layer.out_features, layer.in_features), dtype, file)


def _adapted(layer: nn.Linear | LoRALinear, adapter: LayerAdapter) -> LoRALinear:
    base, dropout = (layer.base, layer.dropout.p) if isinstance(layer, LoRALinear) else (layer, 0.0)
    kind = VocabParallelLoRAProjection if isinstance(base, VocabParallelProjection) else LoRALinear
    adapted = kind.from_factors(base, adapter.lora_a, adapter.lora_b, adapter.alpha, dropout)
    return adapted.train(layer.training)


def _is_layer_file(file: Path) -> bool:
    return file.suffix.lower() == ".json" and not file.name.startswith(".")


def _write(adapters: dict[str, LayerAdapter], path: Path) -> None:
    """The old adapter goes only when the new one is whole. The name "" is a lone layer."""
    target = path.resolve()
    try:
        if "" not in adapters:
            _require_replaceable(target)
        elif target.exists() and not target.is_file():
            raise InputError(f"{path} is not a file, and one layer's adapter is. Name a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
            new = Path(scratch, "new")
            for name, adapter in adapters.items():
                if Path(name).name != name:
                    raise InputError(f"The module path {name!r} cannot name a file. Rename it.")
                file = new / f"{name}.json" if name else new
                file.parent.mkdir(exist_ok=True)
                file.write_text(adapter.dumps(), "utf-8")
            _replace(target, new, aside=Path(scratch, "old"))
    except OSError as error:
        raise InputError(
            f"Cannot save the adapter to {path} ({error.strerror}). Choose another place."
        ) from error


def _replace(target: Path, new: Path, aside: Path) -> None:
    if target.exists():
        shutil.copymode(target, new)
    try:
        if target.is_dir():
            target.rename(aside)
        new.replace(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)


def _require_replaceable(folder: Path) -> None:
    if folder == Path.cwd():
        raise InputError("An adapter cannot replace the current folder. Name a folder inside it.")
    for file in folder.iterdir() if folder.exists() else ():
        try:
            if not _is_layer_file(file):
                raise InputError(f"{file} is not a layer's file.")
            LayerAdapter.read(file)
        except InputError as error:
            raise InputError(
                f"{folder} holds {file.name}, which is no part of an adapter, and saving would "
                "delete it. Choose a new or empty folder."
            ) from error
