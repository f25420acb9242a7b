"""The running requests of one adapter, each on its row of one cache."""

from lora_graph.runtime.cache.prefixes import Prefixes
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.steps import Stepper

_LEAST_CAPACITY = 512


class Batch:
    """Request i has row i. Rows have no gaps, since a step runs on a slice of them."""

    def __init__(self, stepper: Stepper, prefixes: Prefixes) -> None:
        self._stepper, self._prefixes = stepper, prefixes
        self.requests: list[Request] = []
        self.cache = stepper.new_cache(1, _LEAST_CAPACITY)

    def add(self, request: Request) -> None:
        row = len(self.requests)
        self.reserve(row + 1, len(request.tokens))
        request.seen = request.reused = self._prefixes.restore(request, self.cache, row)
        self.requests.append(request)

    def drop_finished(self) -> None:
        """The last row moves into each gap."""
        for row in reversed(range(len(self.requests))):
            if not (request := self.requests[row]).finish_reason:
                continue
            if not request.error:
                self._prefixes.keep(request, self.cache, row)
            last = self.requests.pop()
            if last is not request:
                self.requests[row] = last
                self.cache.fill(row, last.seen, self.cache.row(len(self.requests), last.seen))
            longest = max((len(other.tokens) for other in self.requests), default=0)
            if self.cache.capacity > max(_LEAST_CAPACITY, 4 * longest):
                self._resize(self.cache.rows, longest)

    def reserve(self, rows: int, capacity: int) -> None:
        if rows > self.cache.rows or capacity > self.cache.capacity:
            self._resize(max(rows, self.cache.rows), max(capacity, self.cache.capacity))

    def _resize(self, rows: int, capacity: int) -> None:
        """Sizes double, so that copying stays linear in the tokens."""
        rows, capacity = (1 << (n - 1).bit_length() for n in (rows, max(capacity, _LEAST_CAPACITY)))
        old, self.cache = self.cache, self._stepper.new_cache(rows, capacity)
        for row, request in enumerate(self.requests):
            self.cache.fill(row, request.seen, old.row(row, request.seen))
