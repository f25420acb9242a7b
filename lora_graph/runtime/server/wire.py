"""JSON that is written a little at a time, so that a large reply holds up nobody else."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import to_json

Json = dict[str, Any]

_PLACEHOLDER = secrets.token_hex(16)  # It never leaves the process, so no client can spell it.
_WRITTEN = to_json(_PLACEHOLDER)


class Lazy:
    """A JSON array whose items are made only as they are written: `map(function, *columns)`."""

    def __init__(self, function: Callable[..., Any], *columns: Iterable[Any]) -> None:
        self._function, self._columns = function, columns

    def fragments(self) -> Iterator[bytes]:
        yield b"["
        for index, item in enumerate(map(self._function, *self._columns)):
            yield b"," * (index > 0) + to_json(item)
        yield b"]"


def fragments(value: Any) -> Iterator[bytes]:
    """The JSON of a value that may hold `Lazy` arrays."""
    arrays: list[Lazy] = []

    def hold_place(array: Lazy) -> str:
        arrays.append(array)
        return _PLACEHOLDER

    first, *others = to_json(value, fallback=hold_place).split(_WRITTEN)
    yield first
    for array, after in zip(arrays, others, strict=True):
        yield from array.fragments()
        yield after
