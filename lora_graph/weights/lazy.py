"""Tensors that hold a recipe in place of values.

transformers' and PEFT's own loaders run on them unchanged: an op that only rearranges values gives
a new recipe. Any other op reads its arguments and lets go of them, so a model whose parameters are
lazy runs in eager torch with one weight in memory at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lora_graph.errors import InputError
from lora_graph.private.torch import (
    DisableTorchFunctionSubclass,
    make_wrapper_subclass,
    own_parameters,
    pytree,
    schema_of,
)
from lora_graph.weights.read import (
    BLOCK_VALUES,
    Block,
    blocks,
    read,
    read_block,
    read_rows,
    sharing,
)
from lora_graph.weights.recipes import (
    Concat,
    Recipe,
    Reshape,
    Select,
    Shape,
    Values,
    permute,
    select,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Missing(Recipe):
    """A weight that no file has supplied so far."""

    name: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    fewer_rows: Recipe | None = None  # the base's table, where tokens were added to it


@read_block.register
def _missing(recipe: Missing, block: Block) -> torch.Tensor:
    raise InputError(f"No file holds {recipe.name}. Name the model that the adapter was made for.")


class Lazy(torch.Tensor):
    recipe: Recipe
    view_of: tuple[Any, tuple[Any, ...]] | None = None  # the op and arguments that made a view

    @staticmethod
    def __new__(cls, recipe: Recipe) -> "Lazy":
        # A view of an ordinary tensor must not be an inference tensor.
        with torch.inference_mode(False):
            lazy = make_wrapper_subclass(cls, recipe.shape, dtype=recipe.dtype)
        lazy.recipe = recipe
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({self.recipe})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lazy":
        copy = Lazy(self.recipe)
        vars(copy).update(vars(self), view_of=None)
        return copy

    @classmethod
    def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            return (_linear if op is F.linear else op)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _RULES and (result := _RULES[op](*args, **kwargs)) is not None:
            if isinstance(result, Recipe):
                result = Lazy(result)
                result.view_of = (op, args) if op.is_view else None
            return result
        if schema_of(op).is_mutable and isinstance(args[0], Lazy):
            op(_writable(args[0]), *args[1:], **kwargs)
            return args[0]
        if op in _NEED_NO_VALUES:
            return op(torch.empty(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if any(isinstance(x, torch.Tensor) and x.is_meta for x in pytree.tree_leaves(args)):
            return op(
                *pytree.tree_map_only(Lazy, lambda lazy: _cast(lazy, device=_META), args), **kwargs
            )
        args, kwargs = pytree.tree_map_only(Lazy, lambda lazy: read(lazy.recipe), (args, kwargs))
        return op(*args, **kwargs)


_META = torch.device("meta")
_NEED_NO_VALUES = {aten.new_empty.default, aten.new_zeros.default, aten.empty_like.default}


def lazy_parameter(recipe: Recipe) -> Any:
    return nn.Parameter(Lazy(recipe), requires_grad=False)


def recipe_of(tensor: torch.Tensor) -> Recipe:
    return tensor.recipe if isinstance(tensor, Lazy) else Values(tensor.detach())


def replace_parameters(module: nn.Module, change: Callable[[str, Any], Any]) -> None:
    """Set each parameter to `change(path, parameter)`."""
    for prefix, owner in list(module.named_modules()):
        for name, parameter in list(own_parameters(owner).items()):
            if parameter is None:
                continue
            changed = change(f"{prefix}.{name}".removeprefix("."), parameter)
            if changed is not parameter:
                setattr(owner, name, changed)


def fill_meta_parameters(module: nn.Module) -> None:
    """Make each parameter that has no values a lazy one that is missing. Ties are kept."""
    made: dict[torch.Tensor, Any] = {}

    def fill(path: str, old: torch.Tensor) -> torch.Tensor:
        if old.is_meta and old not in made:
            made[old] = lazy_parameter(Missing(path, tuple(old.shape)))
        return made.get(old, old)

    replace_parameters(module, fill)


def _is_view(tensor: Lazy) -> bool:
    return tensor.view_of is not None and not isinstance(tensor, nn.Parameter)


def _writable(tensor: Any) -> torch.Tensor:
    """A fresh copy in memory, which `tensor` and whatever it is a view of hold from now on."""
    if _is_view(tensor):
        op, (base, *args) = tensor.view_of
        values = op(_writable(base), *args)
    else:
        values = read(tensor.recipe).clone(memory_format=torch.contiguous_format)
    tensor.recipe = Values(values)
    return values


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """A block of rows at a time, since a vocabulary table alone can be gigabytes."""
    if not isinstance(weight, Lazy) or weight.ndim != 2:
        return F.linear(input, weight, bias)
    rows = max(1, BLOCK_VALUES // weight.shape[1])
    output = input.new_empty(*input.shape[:-1], len(weight))
    with sharing():
        for start in range(0, len(weight), rows):
            block = read_rows(weight.recipe, start, start + rows)
            output[..., start : start + rows] = F.linear(input, block)
    return output if bias is None else output.add_(bias)


def _same(tensor: Lazy, **_: Any) -> Recipe:
    return tensor.recipe


def _cast(tensor: Lazy, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if device == _META:
        return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    return tensor.recipe if dtype in (None, tensor.dtype) else None


def _assign(target: torch.Tensor, source: torch.Tensor, *_: Any) -> Lazy | None:
    if not isinstance(target, Lazy) or _is_view(target) or target.shape != source.shape:
        return None
    target.recipe = recipe_of(source)
    return target


def _view(tensor: Lazy, sizes: Sequence[int]) -> Recipe:
    shape = tuple(tensor.numel() // -math.prod(sizes) if size < 0 else size for size in sizes)
    source = tensor.recipe.source if isinstance(tensor.recipe, Reshape) else tensor.recipe
    return source if source.shape == shape else Reshape(source, shape)


def _permute(tensor: Lazy, dims: Sequence[int]) -> Recipe:
    return permute(tensor.recipe, tuple(dim % tensor.ndim for dim in dims))


def _transpose(tensor: Lazy, first: int = 0, second: int = -1) -> Recipe:
    dims = list(range(tensor.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(tensor, dims)


def _slice(tensor: Lazy, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Recipe:
    return select(tensor.recipe, dim, torch.arange(tensor.shape[dim])[start:end:step])


def _select(tensor: Lazy, dim: int, index: int) -> Recipe:
    dim, shape = dim % tensor.ndim, tuple(tensor.shape)
    one = Select(tensor.recipe, dim, ((range(shape[dim])[index], 1),))
    return Reshape(one, shape[:dim] + shape[dim + 1 :])


def _split(tensor: Lazy, sizes: int | list[int], dim: int = 0) -> list[torch.Tensor]:
    lengths = map(len, torch.arange(tensor.shape[dim]).split(sizes))
    return [aten.slice(tensor, dim, *span) for span in pairwise(accumulate(lengths, initial=0))]


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Recipe | None:
    dim %= tensors[0].ndim
    if len({(t.shape[:dim], t.shape[dim + 1 :], t.dtype) for t in tensors}) > 1:
        return None  # torch promotes them, or says what is wrong
    return Concat(tuple(map(recipe_of, tensors)), dim)


def _stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> Recipe | None:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def _unsqueeze(tensor: Lazy, dim: int) -> Recipe:
    dim %= tensor.ndim + 1
    return _view(tensor, (*tensor.shape[:dim], 1, *tensor.shape[dim:]))


def _rows(table: torch.Tensor, indices: Sequence[Any]) -> Recipe | None:
    if len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    rows = torch.arange(len(table))[indices[0].flatten()]
    return _view(Lazy(select(recipe_of(table), 0, rows)), (*indices[0].shape, *table.shape[1:]))


def _replace_rows(table: torch.Tensor, dim: int, places: Any, rows: torch.Tensor) -> Recipe | None:
    if dim != 0 or (joined := _cat([table, rows])) is None:
        return None
    order = torch.arange(len(table)).index_copy(0, places, len(table) + torch.arange(len(rows)))
    return select(joined, 0, order)


def _lookup(table: torch.Tensor, ids: torch.Tensor, *_: Any) -> torch.Tensor:
    """Reads only the rows that are asked for."""
    rows, places = F.embedding(ids, torch.arange(len(table))[:, None]).unique(return_inverse=True)
    with sharing():
        return read(select(recipe_of(table), 0, rows))[places[..., 0]]


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    one, other = recipe_of(first), recipe_of(second)
    return one.shape == other.shape and all(
        torch.equal(read_block(one, block), read_block(other, block)) for block in blocks(one.shape)
    )


# A rule that returns None leaves the op to torch, on values.
_RULES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _same,
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten._to_copy.default: _cast,
    aten.copy_.default: _assign,
    aten.set_.source_Tensor: _assign,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.unsqueeze.default: _unsqueeze,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: _transpose,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.index.Tensor: _rows,
    aten.index_copy.default: _replace_rows,
    aten.embedding.default: _lookup,
    aten.equal.default: _equal,
}
