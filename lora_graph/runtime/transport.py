"""How a process reaches the ranks that it does not run itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from lora_graph.errors import InputError
from lora_graph.manifest import Collective
from lora_graph.runtime.sessions import usable_cores

TRANSPORTS = ("local", "mpi")


class Transport:
    """The local transport: one process runs every rank, so it has nobody to talk to."""

    process = 0
    processes = 1

    def default_threads(self) -> int:
        return usable_cores()

    def bind(self, collective: Collective, piece: np.ndarray) -> tuple[Callable, np.ndarray]:
        """A call that joins in `collective` with what `piece` then holds, and where it writes."""
        raise NotImplementedError("Ranks in one process are joined into one graph.")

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


def open_transport(name: str) -> Transport:
    if name not in TRANSPORTS:
        raise InputError(f"There is no transport {name!r}. Choose from {', '.join(TRANSPORTS)}.")
    if name == "local":
        return Transport()
    try:
        from lora_graph.runtime.mpi import world
    except (ImportError, RuntimeError) as error:  # The second, if mpi4py finds no MPI library.
        raise InputError(
            f"The MPI transport cannot start ({str(error).splitlines()[0]}). "
            "Install what it needs with `pip install mpi4py mpich`."
        ) from error
    return world()
