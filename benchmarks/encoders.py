"""Real encoders with an adapter, beside sentence-transformers and transformers' pipeline.

python benchmarks/encoders.py [--calls embed rerank classify] [--precisions fp32 int8]

The peer runs the merged model in fp32, in batches of 32 sorted by length. The sides take turns.
The target is 1.5 times the peer's throughput, with int8 embeddings at a cosine of 0.99 or more.
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import peft
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import lora_graph
from lora_graph.runtime import Model, load

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
QUERY = "How does a function return a value?"


def paragraphs(count: int) -> list[str]:
    """Of Python's reference manual, from a line to a few hundred words."""
    found = [" ".join(x.split()) for text in topics.values() for x in text.split("\n\n")]
    prose = sorted({x for x in found if re.match(r"[A-Z][a-z]* .*\.$", x)})
    return np.random.default_rng(0).permutation(prose)[:count].tolist()


def adapted(call: str, folder: Path) -> Any:
    """The merged model. Its adapter, of rank 8 on every linear layer, is saved in `folder`."""
    torch.manual_seed(0)
    auto, task = transformers.AutoModelForSequenceClassification, "SEQ_CLS"
    if call == "embed":
        auto, task = transformers.AutoModel, "FEATURE_EXTRACTION"
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear", task_type=task)
    model = peft.get_peft_model(auto.from_pretrained(MODELS[call]), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def peer(call: str, merged: Any) -> Callable[[list[str]], np.ndarray]:
    if call == "classify":
        pipeline = transformers.pipeline("text-classification", merged, tokenizer=MODELS[call])

        def classify(texts: list[str]) -> np.ndarray:
            order = np.argsort(list(map(len, texts)))
            rows = pipeline([texts[i] for i in order], top_k=None, truncation=True, batch_size=32)
            scores = [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in rows]
            return np.array(scores)[order.argsort()]

        return classify
    library = (SentenceTransformer if call == "embed" else CrossEncoder)(MODELS[call], device="cpu")
    library[0].model = merged
    if call == "embed":
        return library.encode
    return lambda texts: library.predict([(QUERY, text) for text in texts])


def ours(call: str, model: Model, texts: list[str]) -> np.ndarray:
    if call == "classify":
        return np.array([[row[label] for label in sorted(row)] for row in model.classify(texts)])
    return model.embed(texts) if call == "embed" else model.rerank(QUERY, texts)


def race(sides: list[Callable], texts: list[str], rounds: int) -> tuple[list[Any], np.ndarray]:
    """Each side's results, and its best seconds for all the texts at once and for one alone."""
    results, seconds = [], np.full((len(sides), 2), np.inf)
    for _ in range(rounds):
        results.clear()
        for side, best in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            results.append(side(texts))
            middle = time.perf_counter()
            for text in texts[:8]:
                side([text])
            np.minimum(best, [middle - start, (time.perf_counter() - middle) / 8], out=best)
    return results, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark/encoders"))
    parser.add_argument("--calls", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3, help="0 only exports")
    args = parser.parse_args()
    texts = paragraphs(args.texts)

    print("| Call | Precision | Texts a second | Peer's | Ratio | Ratio, one text | Agreement |")
    print("|---" * 7 + "|")
    for call in args.calls:
        folder = args.work / call
        sides = [peer(call, adapted(call, folder / "adapter"))]
        for precision in args.precisions:
            if not (out := folder / precision).exists():
                options = {"adapter": folder / "adapter", "precision": precision, "out": out}
                lora_graph.compile(MODELS[call], ranks=1, **options)
            sides.append(partial(ours, call, load(out)))
        results, seconds = race(sides, texts, args.rounds)
        for precision, result, own in zip(args.precisions, results[1:], seconds[1:], strict=False):
            agreement = f"largest error {np.abs(result - results[0]).max():.1g}"
            if call == "embed":
                agreement = f"least cosine {(result * results[0]).sum(1).min():.6f}"
            rates = f"{len(texts) / own[0]:.0f} | {len(texts) / seconds[0, 0]:.0f}"
            ratios = " | ".join(f"{ratio:.2f}×" for ratio in seconds[0] / own)
            print(f"| {call} | {precision} | {rates} | {ratios} | {agreement} |", flush=True)


if __name__ == "__main__":
    main()
