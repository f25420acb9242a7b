"""What a wider step costs, and so how many guesses are worth running."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lora_graph.manifest.bundle import Precision
from lora_graph.runtime.engine.drafters import Draft
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.step import Row, Step

# What one more token adds to a step, as a share of reading the weights.
_TOKEN_COST: dict[Precision, float] = {"fp32": 0.1, "fp16": 0.1, "int8": 0.12, "int4": 0.25}
_TIMED_WIDTHS = (1, 2, 6, 16)
_TIMED_PAST, _TRIES = 32, 4


@dataclass
class StepCosts:
    widths: Sequence[int]  # tokens in a step
    times: Sequence[float]

    @classmethod
    def assumed(cls, precision: Precision) -> "StepCosts":
        """With no clock, so that every run makes the same steps. A second token takes a step out
        of the one-token kernels.
        """
        token = _TOKEN_COST[precision]
        return cls((1, 2, 3), (1 + token, 1.1 + 2 * token, 1.1 + 3 * token))

    @classmethod
    def measured(cls, runner: Runner) -> "StepCosts":
        """In seconds, on the slowest rank, so that all ranks draft alike."""
        decoder, longest = runner.decoder, _TIMED_PAST + _TIMED_WIDTHS[-1]
        if not decoder.cached or decoder.reach(0) <= longest:
            return cls.assumed(runner.manifest.precision)
        pool, ids = runner.new_pool(1, longest + 1), runner.manifest.inputs[0].bound or 2
        times = np.empty((_TRIES, len(_TIMED_WIDTHS)))
        for attempt, index in np.ndindex(times.shape):
            tokens = [7 * at % ids for at in range(_TIMED_WIDTHS[index])]
            step, start = Step([Row(_TIMED_PAST, tokens, range(len(tokens)))]), time.perf_counter()
            runner.run(pool, step, (decoder.logits,))
            times[attempt, index] = time.perf_counter() - start
        slowest = runner.transport.gather(times.min(0)).max(0)
        return cls(_TIMED_WIDTHS, np.maximum.accumulate(slowest).tolist())

    def of(self, tokens: int) -> float:
        """On the line between the nearest two widths."""
        widths, times = self.widths, self.times
        at = next((at for at in range(1, len(widths)) if tokens <= widths[at]), len(widths) - 1)
        slope = (times[at] - times[at - 1]) / (widths[at] - widths[at - 1])
        return times[at] + slope * (tokens - widths[at])

    def lengths(self, drafts: Sequence[Draft]) -> list[int]:
        """How much of each draft to run, for the most tokens in the time. All rows pay alike."""
        rows = len(drafts)
        tokens, best, best_rate = float(rows), 0, rows / self.of(rows)
        for length in range(1, max(len(draft.tokens) for draft in drafts) + 1):
            tokens += sum(d.chances[length - 1] for d in drafts if len(d.chances) >= length)
            if (rate := tokens / self.of(rows * (1 + length))) > best_rate:
                best, best_rate = length, rate
        return [min(best, len(draft.tokens)) for draft in drafts]
