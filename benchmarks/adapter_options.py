"""Export an adapter with each of LoraConfig's options at 1, 2 and 4 ranks, and compare with PEFT.

python benchmarks/adapter_options.py [CASE...]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import lora_graph
from lora_graph.runtime import load

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
from opened import CASES, EVERY_ID

RANK_COUNTS = (1, 2, 4)
VERIFIED_AT = 2
LIMIT = 1e-4


def errors(name: str, folder: Path) -> list[float]:
    """At each rank count, against the largest logit of the unmerged model."""
    _, adapted = CASES[name].save(folder)
    expected, bundle, found = tiny.logits(adapted, EVERY_ID), folder / "bundle", []
    for ranks in RANK_COUNTS:
        verify = ranks == VERIFIED_AT
        lora_graph.compile(adapter=folder / "adapter", ranks=ranks, out=bundle, verify=verify)
        with load(bundle, threads=1) as model:
            logits = model.run({"input_ids": EVERY_ID})["logits"]
        found.append(np.abs(logits - expected).max() / np.abs(expected).max())
    return found


def main() -> int:
    names, failed = sys.argv[1:] or list(CASES), 0
    for name in names:
        with TemporaryDirectory() as folder:
            try:
                found = errors(name, Path(folder))
                result, passed = "  ".join(f"{e:.1e}" for e in found), np.max(found) <= LIMIT
            except lora_graph.LoraGraphError as error:
                result, passed = str(error), False
        failed += not passed
        print(f"{name:20} {result}", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
