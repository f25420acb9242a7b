"""When a rank dies, hangs or fails, end all ranks with an error that names it."""

import atexit
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from lora_graph.errors import InputError

TIMEOUT_VARIABLE = "LORA_GRAPH_RANK_TIMEOUT"
_BEAT = 0.5  # seconds
_ALIVE, _LEAVING, _GONE = range(3)  # A beat's tag tells how far its rank has come.

# Reads a message, and prints it if its input then ends without a goodbye.
_WITNESS = """trap '' INT TERM HUP USR1; exec 3<&0
{ read -r message <&3; read -r goodbye <&3 || printf '%s\\n' "$message" >&2; } &"""


class Watch:
    """Each rank sends a heartbeat to the next, for faults that mpiexec cannot see: a lost host, a
    cut link, a frozen process, a rank that left early.

    A thread beats if MPI lets threads call it. If not, the calls that wait for other ranks do.
    """

    def __init__(self, ranks: MPI.Intracomm) -> None:
        self.waiting = 0  # Silence is a fault only while this rank depends on the others.
        self._ranks = ranks
        self._next, self._previous = ((ranks.rank + step) % ranks.size for step in (1, -1))
        seconds = os.environ.get(TIMEOUT_VARIABLE) or "30"
        if not seconds.isdecimal() or int(seconds) < 2:
            raise InputError(f"{TIMEOUT_VARIABLE} is {seconds!r}. Give whole seconds, at least 2.")
        self._timeout = int(seconds)
        self._state = self._previous_state = _ALIVE
        self._silence, self._due, self._sent = 0.0, 0.0, MPI.REQUEST_NULL
        self._witness = _start_witness(ranks.rank)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if self._threaded:
            self._thread.start()

        self._print_exception, sys.excepthook = sys.excepthook, self._uncaught
        # MPI deletes this attribute first when it is finalised, by us or by the application.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), 0)
        atexit.register(self._leave)

    def pulse(self) -> None:
        """Call often while waiting for other ranks."""
        if not self._threaded and (now := time.monotonic()) >= self._due:
            self._due = now + _BEAT
            self._beat()

    def end_all(self, reason: str) -> NoReturn:
        print(f"lora-graph: {reason} Ending all ranks.", file=sys.stderr, flush=True)
        # MPICH's mpiexec ends all ranks when one exits. Its Abort would have each exit by itself,
        # and be reported as dead. Other launchers, such as Slurm's srun, need the Abort.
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

    def _keep_beating(self) -> None:
        while not self._leaving.wait(_BEAT):
            self._beat()

    def _beat(self) -> None:
        if self._state != _GONE and self._sent.Test():
            self._sent = self._ranks.Isend(b"", self._next, self._state)
        heard = self._listen()
        deserted = self._state == _ALIVE and self._previous_state != _ALIVE
        # With no thread, a rank that goes on with its own work after ours has ended cannot beat.
        expected = self.waiting or (self._state != _ALIVE and self._previous_beats)
        # Counted in beats, not by the clock, so that pausing the whole job is no fault.
        self._silence = self._silence + _BEAT if expected and (deserted or not heard) else 0
        if self._silence >= self._timeout:
            fault = "has exited" if deserted else f"was silent for {self._silence:.0f} s"
            self.end_all(f"rank {self._previous} {fault} while the others waited for it.")

    @property
    def _previous_beats(self) -> bool:
        return self._thread.ident is not None or self._previous_state != _ALIVE

    def _listen(self) -> bool:
        heard, status = False, MPI.Status()
        # A probe that finds nothing may itself bring a message in.
        for _ in range(4):
            while message := self._ranks.Improbe(self._previous, MPI.ANY_TAG, status):
                message.Recv(bytearray())
                heard, self._previous_state = True, status.tag
        return heard

    def _leave(self) -> None:
        """Finalising waits for every rank with no timeout, so they meet here first, under watch.

        MPI must be finalised with no thread inside it, and no message unread.
        """
        if self._leaving.is_set():
            return
        self._leaving.set()
        if self._threaded:
            self._thread.join()
        self._threaded, self._state, self._due = False, _LEAVING, 0
        self._wait_until(self._ranks.Ibarrier().Test)
        self._state, self._previous_state = _GONE, max(self._previous_state, _LEAVING)
        last = [self._sent, self._ranks.Isend(b"", self._next, _GONE)]
        self._wait_until(lambda: self._has_heard_all() and MPI.Request.Testall(last))
        self._dismiss_witness()

    def _has_heard_all(self) -> bool:
        if self._listen():
            self._silence = 0
        return self._previous_state == _GONE

    def _wait_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self.pulse()
            time.sleep(0.002)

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
    # Slurm's srun sets PMI_FD too, but only MPICH's mpiexec sets both.
    if not {"PMI_FD", "MPI_LOCALRANKID"} <= os.environ.keys():
        return None
    heard, told = os.pipe()
    pmi = int(os.environ["PMI_FD"])
    subprocess.run(["/bin/sh", "-c", _WITNESS], stdin=heard, pass_fds=[pmi], env={}, check=True)
    os.close(heard)
    place = f"process {os.getpid()} on {socket.gethostname()}"
    os.write(told, f"lora-graph: rank {rank} died ({place}). Ending all ranks.\n".encode())
    return told
