"""What all parallel layers have in common, and how a module's parameters are cut."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.nn.slices import Slice

ModuleT = TypeVar("ModuleT", bound=nn.Module)
Cut = tuple[int, Slice] | None  # an axis and the part of it to keep; None keeps everything


class ParallelLayer(nn.Module):
    """A layer that is built whole, and may then hold one rank's `slice` of its weight."""

    split_dim: ClassVar[int]  # of the weight
    weight: Tensor
    slice: Slice

    def even_widths(self, world_size: int) -> tuple[int, ...]:
        """How the layer is split when nobody says otherwise."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.slice.whole else f", {self.slice}")

    def _refuse_export(self) -> None:
        if torch.compiler.is_exporting():
            refuse_slices(self)


class Adapted(nn.Module):
    """A layer whose low-rank factors are split as its base's weight is."""

    base: nn.Linear
    lora_a: nn.Parameter
    lora_b: nn.Parameter


def refuse_slices(model: nn.Module) -> None:
    """Raise unless every parallel layer of `model` is whole, as the compiler needs them."""
    for path, layer in model.named_modules():
        if isinstance(layer, ParallelLayer) and not layer.slice.whole:
            raise InputError(
                f"{path or type(layer).__name__} holds only a slice (rank {layer.slice.rank} of "
                f"{len(layer.slice.widths)}), and compile takes whole layers. Save the adapter, "
                "load it onto a model that was not sharded, and compile that with ranks=."
            )


def require_whole(layer: nn.Module, parallel: type, plain: type[nn.Module]) -> None:
    """A subclass of `plain` with its own forward computes something that we would drop."""
    if not isinstance(layer, parallel) and type(layer).forward is not plain.forward:
        raise InputError(
            f"{parallel.__name__} cannot be made from a {type(layer).__name__}. "
            f"Give it an nn.{plain.__name__} or a whole {parallel.__name__}."
        )
    if isinstance(layer, ParallelLayer) and not layer.slice.whole:
        raise InputError(
            f"The layer is already rank {layer.slice.rank}'s slice of "
            f"{list(layer.slice.widths)}. Start from the whole layer."
        )


def require_matrix(weight: Tensor, part: Slice | None = None, dim: int = 0) -> Tensor:
    if weight.ndim != 2:
        raise InputError(f"The weight has shape {list(weight.shape)}; it must have 2 axes.")
    if part and weight.shape[dim] != part.width:
        raise InputError(
            f"The weight has {weight.shape[dim]} {('rows', 'columns')[dim]}, but rank {part.rank} "
            f"of {list(part.widths)} holds {part.width}. Give each rank its own slice."
        )
    return weight


def parameter(values: Tensor, like: Tensor | None = None) -> nn.Parameter:
    """`values` as a Parameter, with no copy, trainable if `like` (by default, itself) is."""
    if like is None and isinstance(values, nn.Parameter):
        return values
    return nn.Parameter(values.detach(), (values if like is None else like).requires_grad)


def copy_structure(module: ModuleT) -> ModuleT:
    """New modules around the same Parameters."""
    return copy.deepcopy(module, {id(p): p for p in module.parameters()})


def cut_copy(module: ModuleT, slice_of: Callable[[Any], Slice]) -> ModuleT:
    """Like `cut`, but on a copy that shares no memory with `module`."""
    return copy.deepcopy(cut(copy_structure(module), slice_of))


def cut(model: ModuleT, slice_of: Callable[[Any], Slice]) -> ModuleT:
    """Leave each whole parallel layer only its slice, in place. Tied Parameters stay tied."""
    slices = {
        layer: slice_of(layer)
        for layer in model.modules()
        if isinstance(layer, ParallelLayer) and layer.slice.whole
    }
    cuts = _plan(model, slices)
    pieces = {whole: _piece(whole, *how) for whole, how in cuts.items() if how}
    for module in model.modules():
        for name, whole in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if whole in pieces:
                setattr(module, name, pieces[whole])
    for layer, part in slices.items():
        layer.slice = part
    return model


def held_slice(module: nn.Module) -> Slice | None:
    """The slice that a parallel layer, or an adapter's base, holds. None if it is whole."""
    layer = _layer(module)
    return layer.slice if isinstance(layer, ParallelLayer) and not layer.slice.whole else None


def split_dims(module: nn.Module) -> dict[str, int]:
    """The axis that a cut divides, for those of the module's own parameters that it divides."""
    layer = _layer(module)
    if not isinstance(layer, ParallelLayer):
        return {}
    if layer is module:
        return {"weight": 0, "bias": 0} if layer.split_dim == 0 else {"weight": 1}
    return {"lora_b": 0} if layer.split_dim == 0 else {"lora_a": 1}


def _layer(module: nn.Module) -> nn.Module:
    return module.base if isinstance(module, Adapted) else module


def _plan(model: nn.Module, slices: Mapping[Any, Slice]) -> dict[nn.Parameter, Cut]:
    cuts: dict[nn.Parameter, Cut] = {}
    paths: dict[nn.Parameter, str] = {}
    for prefix, module in model.named_modules():
        own: dict[str, Cut] = {}
        if (part := slices.get(_layer(module))) and not part.whole:
            own = {name: (dim, part) for name, dim in split_dims(module).items()}
            if isinstance(module, Adapted):
                _require_distinct(module, prefix)
        for path, whole in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
            how = own.get(path.rpartition(".")[2])
            if cuts.setdefault(whole, how) != how:
                raise InputError(
                    f"{paths[whole]} and {path} share one Parameter of shape {list(whole.shape)}, "
                    "but would be cut differently. Untie them, or make both the same kind of "
                    "parallel layer."
                )
            paths[whole] = path
    return cuts


def _require_distinct(adapter: Adapted, path: str) -> None:
    if len({adapter.lora_a, adapter.lora_b, adapter.base.weight}) < 3:
        raise InputError(
            f"{path or 'The adapter'} cannot be cut: A, B and the base must be 3 Parameters, "
            "but some share one. Give each its own."
        )


def _piece(whole: nn.Parameter, dim: int, part: Slice) -> nn.Parameter:
    # A view would keep the whole tensor alive.
    values = part.take(whole.detach(), dim).clone(memory_format=torch.contiguous_format)
    return parameter(values, like=whole)
