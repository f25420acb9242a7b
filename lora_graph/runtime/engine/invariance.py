"""Whether this host gives a token the same bits alone, in a batch and with speculation."""

import numpy as np

from lora_graph.errors import InputError
from lora_graph.runtime.engine.runner import Runner
from lora_graph.runtime.engine.step import Row, Step
from lora_graph.runtime.execute.factors import Adapter

_LENGTH = 14
# Each case's row count, and the tokens that its last row takes in each step.
_CASES = [(1, [5] + [1] * 9), (1, [5, 2, 3, 4]), (2, [5] + [1] * 9), (3, [5, 1, 3, 1, 4])]


def check_invariance(runner: Runner, adapter: Adapter | None, max_batch: int) -> None:
    decoder = runner.decoder
    if not decoder.cached or decoder.reach(0) <= _LENGTH:
        raise _refusal("the model has no cache that steps of several shapes could share")
    count = runner.manifest.inputs[0].bound or 2
    tokens = np.random.default_rng(0).integers(count, size=(3, _LENGTH)).tolist()
    results = []
    for rows, widths in _CASES:
        rows = min(rows, max_batch)
        pool, past, logits = runner.new_pool(rows, _LENGTH + 1), 0, []
        for width in widths:
            step = [Row(past, x[past:][:width], range(width), adapter) for x in tokens[-rows:]]
            outputs = runner.run(pool, Step(step), (decoder.logits,))
            logits.append(outputs[decoder.logits][-1, :width].copy())
            past += width
        results.append(np.concatenate(logits))
    if not all(np.array_equal(results[0], other) for other in results[1:]):
        raise _refusal("this host's kernels round a token otherwise in another batch")


def _refusal(cause: str) -> InputError:
    return InputError(
        f"Cannot promise the same bits in any batch: {cause}. Leave batch_invariant off; for "
        "results that do not depend on the load, use a batch size of 1 and no speculation."
    )
