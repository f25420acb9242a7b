"""The MPI transport: a process for each rank. Only arrays and bytes cross it, never a pickle."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

import numpy as np
import xxhash
from mpi4py import MPI

from lora_graph.errors import InputError, LoraGraphError, RankError, VerificationError
from lora_graph.layout import even_widths
from lora_graph.manifest.graphs import Collective
from lora_graph.runtime.comm.local import Transport, add_up
from lora_graph.runtime.comm.watchdog import Watch
from lora_graph.runtime.execute.sessions import usable_cores

_ERRORS = (InputError, VerificationError, RankError, LoraGraphError)
# Past this many bytes, a sum's traffic costs more than a second round of messages.
_LARGE = 1 << 16
_LONGEST_NAP = 0.004


@cache
def world() -> Transport:
    return MpiTransport() if MPI.COMM_WORLD.size > 1 else Transport()


class MpiTransport(Transport):
    def __init__(self) -> None:
        self._ranks = MPI.COMM_WORLD.Dup()  # The application's own messages stay apart.
        self.process, self.processes = self._ranks.rank, self._ranks.size
        self._watch = Watch(MPI.COMM_WORLD.Dup())
        cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        place = xxhash.xxh32_intdigest(f"{socket.gethostname()} {cpus}".encode())
        hosts = self.gather(np.array(xxhash.xxh32_intdigest(socket.gethostname().encode())))
        self.place = int((hosts[: self.process] == hosts[self.process]).sum())
        self._neighbours = int((self.gather(np.array(place)) == place).sum())

    def default_threads(self) -> int:
        return max(1, usable_cores() // self._neighbours)

    def bind(self, collective: Collective, pieces: list[np.ndarray]) -> tuple[Callable, np.ndarray]:
        (piece,) = pieces
        if collective.kind == "all_reduce" and self.processes > 2 and piece.nbytes > _LARGE:
            return self._bind_sum_by_parts(piece)
        gathered, start = (
            _scratch((self.processes, *piece.shape), piece.dtype),
            self._ranks.Iallgather,
        )
        sent, received = [piece, MPI.BYTE], [gathered, MPI.BYTE]
        combine, result = super().bind(
            collective, [gathered[r, ...] for r in range(self.processes)]
        )

        def join() -> None:
            self._wait(start(sent, received))
            combine()

        return join, result

    def _bind_sum_by_parts(self, piece: np.ndarray) -> tuple[Callable, np.ndarray]:
        """Each rank sums one part, and all gather the parts."""
        widths = even_widths(piece.size, self.processes)
        sizes = [width * piece.itemsize for width in widths]
        terms = _scratch((self.processes, widths[self.process]), piece.dtype)
        part, result = np.empty_like(terms[0]), np.empty_like(piece)

        def join() -> None:
            received = [terms, [part.nbytes] * self.processes, MPI.BYTE]
            self._wait(self._ranks.Ialltoallv([piece, sizes, MPI.BYTE], received))
            add_up(list(terms), part)
            self._wait(self._ranks.Iallgatherv([part, MPI.BYTE], [result, sizes, MPI.BYTE]))

        return join, result

    def gather(self, piece: np.ndarray, *, patient: bool = False) -> np.ndarray:
        gathered = np.empty((self.processes, *piece.shape), piece.dtype)
        self._wait(self._ranks.Iallgather([piece, MPI.BYTE], [gathered, MPI.BYTE]), patient)
        return gathered

    def share(self, number: int, source: int = 0) -> int:
        shared = np.array(number, np.int64)
        self._wait(self._ranks.Ibcast([shared, MPI.BYTE], source))
        return int(shared)

    def announce(self, message: bytes, source: int = 0) -> bytes:
        size = self.share(len(message), source)
        shared = bytearray(message if self.process == source else size)
        self._wait(self._ranks.Ibcast(shared, source))
        return bytes(shared)

    @contextmanager
    def together(self) -> Iterator[None]:
        kind, message = -1, ""
        with self.in_step():
            try:
                yield
            except LoraGraphError as error:
                kind = next(i for i, known in enumerate(_ERRORS) if isinstance(error, known))
                message = str(error)
            kinds = self.gather(np.array(kind), patient=True)
            if not (failed := np.flatnonzero(kinds >= 0).tolist()):
                return
            message = self.announce(message.encode(errors="replace"), failed[0]).decode()
        culprit = "" if len(failed) == self.processes else f"On rank {failed[0]}: "
        raise _ERRORS[kinds[failed[0]]](culprit + message)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self._watch.waiting += 1
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                self._watch.end_all(f"rank {self.process} was interrupted.")
            if isinstance(error.__cause__ or error, MPI.Exception):
                self._watch.end_all(f"rank {self.process} lost contact with another rank: {error}")
            self._watch.end_all(f"rank {self.process} failed: {str(error) or repr(error)}")
        finally:
            self._watch.waiting -= 1

    def _wait(self, request: MPI.Request, patient: bool = False) -> None:
        """MPI's own wait spins, even on a core that the awaited rank needs, and ignores signals."""
        nap, pulse = _LONGEST_NAP / 64, self._watch.pulse
        pulse()
        while not request.Test():
            if patient:
                time.sleep(nap := min(2 * nap, _LONGEST_NAP))
            else:
                os.sched_yield()
            pulse()


@lru_cache(maxsize=2)
def _scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Collectives run one at a time, so they share a buffer that stays in the processor's cache."""
    return np.empty(shape, dtype)
