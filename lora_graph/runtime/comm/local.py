"""The transport of a process that runs every rank, and the calls that every transport has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from lora_graph.manifest.graphs import Collective
from lora_graph.runtime.execute.sessions import usable_cores


class Transport:
    """The local transport: one process runs every rank, so it has nobody to talk to."""

    process = 0
    processes = 1
    place: int | None = None  # among the processes of its host

    def default_threads(self) -> int:
        return usable_cores()

    def held_ranks(self, count: int) -> list[int]:
        """Those of a bundle's ranks that this process runs."""
        return [self.process] if self.processes > 1 else list(range(count))

    def bind(self, collective: Collective, pieces: list[np.ndarray]) -> tuple[Callable, np.ndarray]:
        """A call that joins in `collective` with what the held ranks' `pieces` then hold, and
        where it writes. Sums go in rank order, so that every transport rounds alike.
        """
        if collective.kind == "all_gather":
            result = np.concatenate(pieces, collective.axis)
            return lambda: np.concatenate(pieces, collective.axis, result), result
        result = np.empty_like(pieces[0])
        return lambda: add_up(pieces, result), result

    def gather(self, piece: np.ndarray, *, patient: bool = False) -> np.ndarray:
        """Every process's piece, on a new first axis. A `patient` caller sleeps while it waits."""
        return piece[None]

    def share(self, number: int) -> int:
        """The first process's number."""
        return number

    def announce(self, message: bytes) -> bytes:
        """The first process's message."""
        return message

    @contextmanager
    def together(self) -> Iterator[None]:
        """If one process refuses its input in this block, all do."""
        yield

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that others wait for, so that a failure here does not leave them waiting."""
        yield


def add_up(terms: list[np.ndarray], result: np.ndarray) -> None:
    np.add(terms[0], terms[1], result)
    for term in terms[2:]:
        result += term
