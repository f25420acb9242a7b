"""What signals have asked of this process. The handlers only take note."""

import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class Signals:
    def __init__(self) -> None:
        self.stop = self.stop_at_once = False
        self._reloads_asked = self._reloads_taken = 0

    def catching_reloads(self) -> AbstractContextManager[None]:
        """SIGHUP would end MPICH's mpiexec, which does pass SIGUSR1 on."""
        return _catching([signal.SIGHUP, signal.SIGUSR1], self._on_reload)

    def catching_stops(self) -> AbstractContextManager[None]:
        return _catching([signal.SIGINT, signal.SIGTERM], self._on_stop)

    def take_reload(self) -> bool:
        taken, self._reloads_taken = self._reloads_taken, self._reloads_asked
        return taken != self._reloads_taken

    def _on_reload(self, number: int, frame: object) -> None:
        self._reloads_asked += 1

    def _on_stop(self, number: int, frame: object) -> None:
        self.stop_at_once |= self.stop and number == signal.SIGINT  # a second Ctrl-C
        self.stop = True


@contextmanager
def _catching(numbers: list[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)
