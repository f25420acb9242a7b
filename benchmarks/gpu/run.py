"""Prefill and decode on a GPU, in turns with transformers' `generate` on the same device.

    python benchmarks/gpu/run.py [--provider cuda] [--precision fp16] [--model NAME]

Both are greedy, with the same random adapter merged in, and neither drafts. transformers runs in
fp16, or in fp32 beside an fp32 bundle. The target is twice its speed in decode.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import lora_graph
from lora_graph.manifest.bundle import PRECISIONS
from lora_graph.runtime import load

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import hub
import tiny

Generate = Callable[[int], object]  # that many new tokens, complete when it returns


def speeds(engines: dict[str, Generate], tokens: int, turns: int) -> dict[str, tuple[float, float]]:
    """The seconds to a first token, and those for each later one. A first turn warms up."""
    times = {(name, count): [] for name in engines for count in (1, 1 + tokens)}
    for _ in range(1 + turns):
        for (name, count), taken in times.items():
            start = time.perf_counter()
            engines[name](count)
            taken.append(time.perf_counter() - start)
    median = {key: statistics.median(taken[1:]) for key, taken in times.items()}
    return {x: (median[x, 1], (median[x, 1 + tokens] - median[x, 1]) / tokens) for x in engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=hub.GENERATORS[0])
    add("--provider", choices=["cuda", "webgpu"], default="cuda")
    add("--precision", choices=PRECISIONS, default="fp16", help="WebGPU takes any but fp16")
    add("--device", help="torch's name for the same device (default: its first accelerator)")
    add("--batches", type=int, nargs="+", default=[1, 8])
    add("--prompt", type=int, default=128, help="tokens in each prompt")
    add("--tokens", type=int, default=128, help="new tokens to time")
    add("--turns", type=int, default=5)
    args = parser.parse_args()
    device = args.device or torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("This torch finds no GPU. Install a build for yours, or give --device cpu.")

    with tempfile.TemporaryDirectory() as folder:
        adapter, out = Path(folder, "adapter"), Path(folder, "bundle")
        peer = hub.adapted(args.model, adapter).merge_and_unload()
        options = {"ranks": 1, "precision": args.precision, "target": "gpu"}
        lora_graph.compile(args.model, adapter=adapter, out=out, **options)
        ours = load(out, provider=args.provider, max_batch=max(args.batches))
    peer.to(device, torch.float32 if args.precision == "fp32" else torch.float16)

    name = torch.cuda.get_device_name(device) if peer.device.type == "cuda" else device
    print(
        f"{args.model}, {args.precision}: lora-graph on {args.provider}, transformers on {name}\n"
    )
    print("| Batch | Engine | First token, ms | Decode, tokens/s | Decode against transformers |")
    print("|---|---|---|---|---|")
    for batch in args.batches:
        ids = tiny.ids(batch, args.prompt, peer.config.vocab_size)
        on_device = torch.tensor(ids, device=device)

        def generate(count: int, ids: list = ids.tolist()) -> object:  # noqa: B008
            return ours.generate(ids, count, temperature=0, ignore_eos=True, speculate=False)

        def peer_generate(count: int, ids: torch.Tensor = on_device) -> object:
            exactly = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            return peer.generate(ids, attention_mask=torch.ones_like(ids), **exactly).tolist()

        engines = {"lora-graph": generate, "transformers": peer_generate}
        found = speeds(engines, args.tokens, args.turns)
        for engine, (first, later) in found.items():
            ratio = found["transformers"][1] / later
            print(
                f"| {batch} | {engine} | {1000 * first:.1f} | {batch / later:.1f} | {ratio:.2f}× |"
            )


if __name__ == "__main__":
    main()
