"""Exports real models with a random adapter, and compares each with the unmerged PEFT model.

Generators go at 1 to 4 ranks, and must give transformers' greedy tokens. Others go at 2.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import hub

print("| Model | Ranks | Largest error | Largest rank's share |\n|---|---|---|---|")
for name in [*hub.GENERATORS, *hub.ENCODERS]:
    with tempfile.TemporaryDirectory() as folder:
        adapter, out = Path(folder, "adapter"), Path(folder, "bundle")
        model = hub.adapted(name, adapter)
        whole = sum(p.nbytes for key, p in model.named_parameters() if "lora_" not in key)
        check = hub.check_encoder if name in hub.ENCODERS else hub.check_generator
        for ranks in [2] if name in hub.ENCODERS else [1, 2, 3, 4]:
            manifest, error, *_ = check(name, model, adapter, ranks, out)
            share = max(shard.weights_size for shard in manifest.shards) / whole
            print(f"| {name} | {ranks} | {error:.1e} | {share:.0%} |", flush=True)
