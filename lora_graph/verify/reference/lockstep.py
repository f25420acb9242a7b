"""Runs several calls of a lazy model side by side, so that they share each read of a weight.

Each call has a thread, which stops at every product. When all have stopped, the rows that wait for
the same weight are multiplied together.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lora_graph.weights.lazy import Lazy
from lora_graph.weights.recipes import Recipe

Result = TypeVar("Result")


@dataclass
class _Product:
    rows: Tensor
    weight: Lazy
    result: Future[Tensor] = field(default_factory=Future)


class _Stopping(TorchFunctionMode):
    def __init__(self, stop: Callable[[_Product], Tensor]) -> None:
        super().__init__()
        self._stop = stop

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if op is F.linear else op)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
        if not isinstance(weight, Lazy) or weight.ndim != 2:
            return F.linear(input, weight, bias)
        rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
        output = self._stop(_Product(rows, weight)).view(*input.shape[:-1], len(weight))
        return output if bias is None else output + bias


def in_lockstep(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Their results. The calls must share no state."""
    arrivals: SimpleQueue[_Product | None] = SimpleQueue()  # None: a call has ended
    abandoned: Future[Tensor] = Future()
    turn = Lock()  # so that only one holds its attention's scores

    def stop(product: _Product) -> Tensor:
        turn.release()
        arrivals.put(product)
        done, _ = wait([product.result, abandoned], return_when=FIRST_COMPLETED)
        turn.acquire()
        return done.pop().result()

    def run(call: Callable[[], Result]) -> Result:
        try:
            with turn, _Stopping(stop):
                return call()
        finally:
            arrivals.put(None)

    with ThreadPoolExecutor(len(calls)) as pool:
        try:
            results, running = [pool.submit(run, call) for call in calls], len(calls)
            while waiting := [product for _ in range(running) if (product := arrivals.get())]:
                _multiply(waiting)
                running = len(waiting)
        finally:
            abandoned.set_exception(InterruptedError())
    return [result.result() for result in results]


def _multiply(waiting: Sequence[_Product]) -> None:
    by_weight: dict[Recipe, list[_Product]] = defaultdict(list)
    for product in waiting:
        by_weight[product.weight.recipe].append(product)
    for group in by_weight.values():
        outputs = F.linear(torch.cat([product.rows for product in group]), group[0].weight)
        for product, output in zip(group, outputs.split([len(x.rows) for x in group]), strict=True):
            product.result.set_result(output)
