"""What a module's code reads besides tensors, in a form that compares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lora_graph.graph.builder import signature

_PLAIN = (bool, int, float, str, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_DEEPEST = 4


class _Same:
    """Equal for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def outline(value: Any, depth: int = 0) -> Any:
    """Hashable, and equal for two values only if no code can tell them apart but by a tensor.

    A module is only its class: `noting_reads` sees what is read from it.
    """
    if isinstance(value, (*_PLAIN, Tensor)):
        return signature(value)
    if isinstance(value, nn.Module):
        return type(value)
    if depth < _DEEPEST:
        inner = partial(outline, depth=depth + 1)
        match value:
            case list() | tuple() | set() | frozenset():
                return type(value), *map(inner, value)
            case dict():
                return type(value), *map(inner, value), *map(inner, value.values())
            case MethodType():
                return value.__func__, inner(value.__self__)
            case FunctionType():
                parts = value.__closure__, value.__defaults__, value.__kwdefaults__
                return _Same(value.__code__), *map(inner, parts)
            case CellType() if value != CellType():
                return inner(value.cell_contents)
            case partial():
                return inner(value.func), inner(value.args), inner(value.keywords)
    if isinstance(value, torch.dtype | torch.device | range):
        return value
    # An object that blocks share may count them as they run.
    fields = getattr(value, "__dict__", {}).values()
    return _Same(value), *(signature(field) for field in fields if isinstance(field, _PLAIN))


@contextmanager
def noting_reads(note: Callable[[nn.Module, str, Any], None]) -> Iterator[None]:
    """Call `note(module, name, value)` for each attribute that is read from any module."""

    def read(module: nn.Module, name: str) -> Any:
        value = object.__getattribute__(module, name)
        if name != "__dict__":  # nn.Module looks up its children and weights there
            note(module, name, value)
        return value

    with patch.object(nn.Module, "__getattribute__", read):
        yield
