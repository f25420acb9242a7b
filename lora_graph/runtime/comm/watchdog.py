"""When a rank dies, hangs or fails, end all ranks with an error that names it."""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from lora_graph.errors import InputError

TIMEOUT_VARIABLE = "LORA_GRAPH_RANK_TIMEOUT"
_BEAT = 0.5  # seconds
_ALIVE, _LEAVING = 0, 1  # message tags

# Reads a message, and prints it if its input then ends without a goodbye.
_WITNESS = """trap '' INT TERM HUP; exec 3<&0
{ read -r message <&3; read -r goodbye <&3 || printf '%s\\n' "$message" >&2; } &"""


class Watch:
    """Each rank sends a heartbeat to the next, for faults that mpiexec cannot see: a lost host, a
    cut link, a frozen process, a rank that left early.
    """

    def __init__(self, ranks: MPI.Intracomm) -> None:
        self.waiting = 0  # Silence is a fault only while this rank depends on the others.
        self._ranks = ranks
        self._next, self._previous = ((ranks.rank + step) % ranks.size for step in (1, -1))
        seconds = os.environ.get(TIMEOUT_VARIABLE) or "30"
        if not seconds.isdecimal() or int(seconds) < 2:
            raise InputError(f"{TIMEOUT_VARIABLE} is {seconds!r}. Give whole seconds, at least 2.")
        self._timeout = int(seconds)
        self._previous_left = False
        self._witness = _start_witness(ranks.rank)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._thread.start()

        self._print_exception, sys.excepthook = sys.excepthook, self._uncaught
        # MPI deletes this attribute first when it is finalised, by us or by the application.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), 0)
        atexit.register(self._leave)

    def end_all(self, reason: str) -> NoReturn:
        print(f"lora-graph: {reason} Ending all ranks.", file=sys.stderr, flush=True)
        # MPICH's mpiexec ends all ranks when one exits. Its Abort would have each exit by itself,
        # and be reported as dead.
        if self._witness is None:
            self._ranks.Abort(1)
        self._dismiss_witness()
        os._exit(1)

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._print_exception(kind, error, traceback)
        if not MPI.Is_finalized():
            self.end_all(f"rank {self._ranks.rank} raised {kind.__name__}.")

    def _beat(self) -> None:
        # Counted in beats, not by the clock, so that pausing the whole job is no fault.
        silence, beat = 0.0, MPI.REQUEST_NULL
        while not self._leaving.wait(_BEAT):
            if beat.Test():
                beat = self._ranks.Isend(b"", self._next, _ALIVE)
            silence = silence + _BEAT if not self._listen() and self.waiting else 0
            if silence >= self._timeout:
                fault = "has exited" if self._previous_left else f"was silent for {silence:.0f} s"
                self.end_all(f"rank {self._previous} {fault} while the others waited for it.")

    def _listen(self) -> bool:
        heard, status = False, MPI.Status()
        # A probe that finds nothing may itself bring a message in.
        for _ in range(4):
            while message := self._ranks.Improbe(self._previous, MPI.ANY_TAG, status):
                message.Recv(bytearray())
                heard = True
                self._previous_left |= status.tag == _LEAVING
        return heard

    def _leave(self) -> None:
        """MPI must be finalised with no thread inside it, and no message unread."""
        if self._thread.is_alive():
            self._leaving.set()
            self._thread.join()
            self._ranks.Send(b"", self._next, _LEAVING)
            while not self._previous_left:
                self._listen()
                time.sleep(0.005)
        self._dismiss_witness()

    def _dismiss_witness(self) -> None:
        witness, self._witness = self._witness, None
        if witness is not None:
            os.write(witness, b"goodbye\n")
            os.close(witness)


def _start_witness(rank: int) -> int | None:
    """MPICH's mpiexec kills all ranks the moment that one's PMI socket closes, and names none.

    A shell that outlives this process holds that socket open just long enough to say who died.
    The other ranks' shells are killed with their process groups, and say nothing.
    """
    if "PMI_FD" not in os.environ:
        return None
    heard, told = os.pipe()
    pmi = int(os.environ["PMI_FD"])
    subprocess.run(["/bin/sh", "-c", _WITNESS], stdin=heard, pass_fds=[pmi], env={}, check=True)
    os.close(heard)
    place = f"process {os.getpid()} on {socket.gethostname()}"
    os.write(told, f"lora-graph: rank {rank} died ({place}). Ending all ranks.\n".encode())
    return told
