"""What a kept adapter costs a decode step, in use and unused.

python benchmarks/kept.py [--model 1B] [--precisions int4 int8 fp32]

The target is for a rank-16 adapter on every linear layer of a 1B model: at most 15% in use.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import lora_graph
from lora_graph.runtime import Model, load

PROMPT, STEPS = list(range(3, 35)), 16


def step_seconds(model: Model, adapter: str | None) -> list[float]:
    pieces = model.stream(
        PROMPT, max_new_tokens=STEPS, ignore_eos=True, speculate=False, adapter=adapter
    )
    return [later - earlier for earlier, later in pairwise(time.perf_counter() for _ in pieces)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--model", choices=["135M", "1B"], default="1B")
    parser.add_argument("--precisions", nargs="+", default=["int4", "int8", "fp32"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = args.work.resolve() / args.model
    if not (folder / "adapter2").exists():
        workloads = Path(__file__).parent / "speed" / "workloads.py"
        subprocess.run([sys.executable, workloads, args.model, folder], check=True)

    print("| Precision | No kept adapter, ms | One unused | One in use |\n" + "|---" * 4 + "|")
    for precision in args.precisions:
        with tempfile.TemporaryDirectory(dir=folder) as work:
            plain, kept = Path(work, "plain"), Path(work, "kept")
            lora_graph.compile(folder / "base", precision=precision, out=plain, verify=False)
            lora_graph.refit(plain, keep_adapters={"a": folder / "adapter"}, out=kept, verify=False)
            with load(plain) as without, load(kept) as with_slots:
                cases = {(without, None): [], (with_slots, None): [], (with_slots, "a"): []}
                for _ in range(args.rounds):  # in turns, so that drift touches all alike
                    for case, times in cases.items():
                        times += step_seconds(*case)
        base, *others = map(statistics.median, cases.values())
        costs = " | ".join(f"{seconds / base - 1:+.1%}" for seconds in others)
        print(f"| {precision} | {base * 1e3:.1f} | {costs} |")


if __name__ == "__main__":
    main()
