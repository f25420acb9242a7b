"""What a grammar adds to each step: its mask, its draft, and the test for its end.

    python benchmarks/masks.py [TOKENIZER] [--vocabulary 128256]

A smaller tokenizer is grown to that size, with tokens made by joining its own.
"""

import argparse
import json
import random
import time

import numpy as np
import tokenizers

from lora_graph.manifest.text import Text
from lora_graph.runtime.engine.drafters import Draft
from lora_graph.runtime.engine.grammar import Grammars
from lora_graph.runtime.text.codec import Codec
from lora_graph.runtime.text.lark import Lark

STEP_SECONDS = 0.025  # about that of a 1B model
TEXT = {"type": "string"}
ITEM = {"name": TEXT, "note": TEXT, "count": {"type": "integer"}, "kind": {"enum": ["new", "old"]}}
SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": ITEM,
        "required": list(ITEM),
        "additionalProperties": False,
    },
}
NOTE = "Left at the north gate on Monday, since nobody answered the bell."
ITEMS = [{"name": f"Crate {n}", "note": NOTE, "count": 17 * n, "kind": "old"} for n in range(8)]


def grown(name, size):
    definition = json.loads(tokenizers.Tokenizer.from_pretrained(name).to_str())
    vocabulary, draw = definition["model"]["vocab"], random.Random(0)
    pieces = list(vocabulary)[len(definition["added_tokens"]) : 8000]
    while len(vocabulary) + len(definition["added_tokens"]) < size:
        vocabulary.setdefault("".join(draw.choices(pieces, k=2)), len(vocabulary))
    return Codec(Text(), json.dumps(definition).encode())


def measure(grammars, grammar, tokens, size):
    guide, times, logits = grammars.guide(grammar, 0), [], np.zeros(size, np.float32)
    for at in range(len(tokens)):
        start = time.perf_counter()
        guide.draft(tokens[:at], 15, Draft())
        guide(tokens[:at], scores := logits.copy(), range(size))
        guide.is_complete(tokens[: at + 1])
        times.append(time.perf_counter() - start)
        assert scores[tokens[at]] == 0
    return np.array(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vocabulary", type=int, default=128256)
    args = parser.parse_args()
    codec, size, start = (
        grown(args.tokenizer, args.vocabulary),
        args.vocabulary,
        time.perf_counter(),
    )
    grammars, lark = Grammars(codec, codec.specials, [], size), Lark(codec.specials)
    print(f"Reading the vocabulary, once: {time.perf_counter() - start:.1f} s")
    cases = {
        "json_schema": (lark.json(SCHEMA), json.dumps(ITEMS)),
        "json_object": (lark.json({"type": "object"}), json.dumps({"items": ITEMS}, indent=2)),
        "regex": (lark.regex(r"([A-Z][a-zA-Z, ]+\. ?)+"), " ".join([NOTE] * 8)),
    }
    for name, (expression, answer) in cases.items():
        tokens = codec.encode(answer, add_special_tokens=False)
        times = measure(grammars, lark.grammar(expression), tokens, size)
        print(
            f"{name}: {len(times)} tokens, mean {times.mean() * 1e3:.2f} ms "
            f"({times.mean() / STEP_SECONDS:.1%} of a step), worst {times.max() * 1e3:.1f} ms"
        )
