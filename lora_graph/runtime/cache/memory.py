"""Write-once states: what `encode` makes of a request's source, for all its steps to read."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lora_graph.runtime.execute.buffers import Arrays
from lora_graph.runtime.execute.device import Device

_serials = count()


@dataclass(eq=False)
class Stack:
    """The states of a step's rows, padded with zeros to the longest source."""

    members: tuple[int, ...]
    arrays: dict[str, Any]  # on the host, or on a GPU
    # The runs that are bound to `arrays`, by pool. They are here so as to be freed with them.
    runs: WeakKeyDictionary[Any, dict[tuple[Hashable, ...], Any]] = field(
        default_factory=WeakKeyDictionary
    )


class Memory:
    """One row's source and, once it is encoded, its states. They lie in its latest stack."""

    def __init__(self, source: np.ndarray) -> None:
        self.source, self.serial = source, next(_serials)
        self.states: Arrays = {}  # [1, ...], by the names of their pasts
        self.stack: Stack | None = None

    def write(self, states: Arrays) -> None:
        self.states, self.stack = states, Stack((self.serial,), states)


def stacked(memories: Sequence[Memory], device: Device | None) -> Stack:
    """Copied only when a step's rows change, which costs about what a step reads of them."""
    members = tuple(memory.serial for memory in memories)
    if (stack := memories[0].stack) and stack.members == members:
        return stack
    stack = Stack(members, {})
    for memory in memories:
        memory.stack, memory.states = stack, dict(memory.states)
    for name, first in memories[0].states.items():
        shape = np.max([memory.states[name].shape[1:] for memory in memories], axis=0)
        if device:  # It has no views, so each row keeps its own too.
            rows = [device.placed(memory.states[name]) for memory in memories]
            stack.arrays[name] = device.stack([device.cut(x, [0], [1], [1, *shape]) for x in rows])
            continue
        array = stack.arrays[name] = np.zeros((len(memories), *shape), first.dtype)
        for row, memory in enumerate(memories):
            own = array[row : row + 1, *map(slice, memory.states[name].shape[1:])]
            own[...], memory.states[name] = memory.states[name], own
    return stack
