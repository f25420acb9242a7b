"""Does a split pay over this link? Run on the hosts in question:

mpiexec -n 2 python benchmarks/links.py BUNDLE
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from lora_graph.runtime import Model, load

PREFILL = 256


def median_seconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def link_seconds(model: Model, tokens: int) -> float:
    """The collectives of one step, with no work between them."""
    assert model.manifest.decoder
    joins: list[Callable[[], object]] = []
    for collective in model.manifest.collectives:
        sizes = [tokens if size == "seq" else size for size in collective.shape]
        piece = np.zeros([size if isinstance(size, int) else 1 for size in sizes], collective.dtype)
        joins.append(model.transport.bind(collective, piece)[0])
    if model.manifest.decoder.split_logits:  # Only candidates cross, not the logits.
        joins[-1] = lambda: model.transport.gather(np.zeros(3, np.float32))
    return median_seconds(lambda: [join() for join in joins], rounds=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with load(args.bundle, "mpi", args.threads) as model:
        ranks, count = model.manifest.ranks, len(model.manifest.collectives)
        if not count:
            parser.error("The bundle has no collectives. Export it with two ranks or more.")
        prompt = [1] * min(PREFILL, model.engine.context // 2)
        prefill = median_seconds(lambda: model.generate([prompt], 1), rounds=3)
        stream = model.stream(prompt, max_new_tokens=50, ignore_eos=True, speculate=False)
        decode = median_seconds(lambda: next(stream), rounds=40)
        lines = [
            f"{ranks} ranks, {model.manifest.precision}, {count} collectives a step\n",
            "| Step | Time | In collectives | One collective | A split pays below |",
            "|---|---|---|---|---|",
        ]
        for name, tokens, step in [("Decode", 1, decode), ("Prefill", len(prompt), prefill)]:
            link = link_seconds(model, tokens)
            # One rank alone would do all the ranks' work, and no collective.
            saved = (step - link) * (ranks - 1)
            lines.append(
                f"| {name}, {tokens} | {step * 1e3:.1f} ms | {link * 1e3:.2f} ms "
                f"| {link / count * 1e6:,.0f} µs | {saved / count * 1e6:,.0f} µs |"
            )
        if model.transport.process == 0:
            print("\n".join(lines))


if __name__ == "__main__":
    main()
