"""Seeds one fault at a time in a real model's export, and counts those that verification catches.

    python benchmarks/faults.py [--model NAME] [--precisions int8 int4] [--blocks 0 15 29]

A custom pass zeroes one block's attention, or halves its MLP. A fault is caught if the export
fails, and named if the message gives that block. Results gather in build/faults.jsonl, and a fault
that has one there is not tried again.
"""

import argparse
import itertools
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import lora_graph
from lora_graph.graph.program import Weight, recipe_of
from lora_graph.passes import PASSES, fold_adapters
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Values

RESULTS = Path(__file__).parents[1] / "build" / "faults.jsonl"
FAULTS = {"attention zeroed": ("self_attn.o_proj", 0.0), "MLP halved": ("mlp.down_proj", 0.5)}


def seeded(block: int, fault: str) -> list:
    module, factor = FAULTS[fault]

    def scale_weight(program: torch.fx.GraphModule) -> torch.fx.GraphModule:
        name = f"model.layers.{block}.{module}.weight"
        (node,) = [x for x in program.graph.nodes if recipe_of(x) and x.target.name == name]
        node.target = Weight(Values(factor * read(recipe_of(node))), name)
        return program

    at = PASSES.index(fold_adapters) + 1
    return [*PASSES[:at], scale_weight, *PASSES[at:]]


def refusal(model: str, precision: str, passes: list | None) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            out = Path(folder, "bundle")
            lora_graph.compile(model, ranks=1, precision=precision, passes=passes, out=out)
        except lora_graph.VerificationError as error:
            return str(error)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", default=["int8", "int4"])
    parser.add_argument("--blocks", type=int, nargs="+", help="default: all")
    args = parser.parse_args()
    blocks = args.blocks or range(
        transformers.AutoConfig.from_pretrained(args.model).num_hidden_layers
    )
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.touch()
    known = {
        tuple(key): message for *key, message in map(json.loads, RESULTS.read_text().splitlines())
    }

    def outcome(precision: str, block: int | None = None, fault: str = "") -> str | None:
        if (key := (args.model, precision, block, fault)) not in known:
            known[key] = refusal(args.model, precision, seeded(block, fault) if fault else None)
            with RESULTS.open("a") as file:
                print(json.dumps([*key, known[key]]), file=file)
        return known[key]

    print("| Precision | Fault | Seeded | Caught | Named |\n" + "|---" * 5 + "|")
    sound = True
    for precision, fault in itertools.product(args.precisions, FAULTS):
        if message := outcome(precision):
            sys.exit(f"The sound export fails in {precision}: {message}")
        messages = {block: outcome(precision, block, fault) or "" for block in blocks}
        named = sum(
            bool(re.search(rf"differs is model\.layers\.{block}\b", x))
            for block, x in messages.items()
        )
        caught = sum(map(bool, messages.values()))
        print(f"| {precision} | {fault} | {len(blocks)} | {caught} | {named} |", flush=True)
        sound &= named == len(blocks)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
