"""KL divergence from the fp32 model on real text: our precisions beside onnxruntime-genai's.

python benchmarks/accuracy.py [--models ID ...] [--ranks 2] [--tokens 192]

The text ships with Python: pages of its reference manual, and source code. Prints a Markdown
table, and exits 1 if a target is missed.
"""

import argparse
import inspect
import json
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_graph
from lora_graph.runtime import load

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
PAGES = ["objects", "exceptions", "naming", "debugger", "formatstrings", "import"]
TARGETS = {"int8": 1.25, "int4": 0.5}  # our KL over the peer's, at most


def passages(model: str, tokens: int) -> np.ndarray:
    """Half are plain text, and half are put to the model as a chat."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [*(topics[page] for page in PAGES), *map(inspect.getsource, (textwrap, json))]
    for index in range(1, len(texts), 2) if tokenizer.chat_template else ():
        chat = [{"role": "user", "content": texts[index]}]
        texts[index] = tokenizer.apply_chat_template(chat, tokenize=False)
    return np.array([tokenizer(text[: 16 * tokens]).input_ids[:tokens] for text in texts])


def our_logits(model: str, precision: str, ranks: int, ids: np.ndarray, out: Path) -> np.ndarray:
    lora_graph.compile(model, precision=precision, ranks=ranks, out=out, verify=False)
    with load(out) as bundle:
        return np.concatenate([bundle.run({"input_ids": row[None]})["logits"] for row in ids])


def peer_logits(model: str, precision: str, ids: np.ndarray, out: Path) -> np.ndarray:
    folder = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    options = ["-i", folder, "-o", out, "-c", out / "cache", "-p", precision]
    subprocess.run([*builder, *options], check=True, capture_output=True)
    peer, rows = genai.Model(str(out)), []
    for row in ids:
        generator = genai.Generator(peer, genai.GeneratorParams(peer))
        generator.append_tokens(row)
        rows.append(generator.get_output("logits"))
    return np.concatenate(rows)


def score(logits: np.ndarray, expected: torch.Tensor) -> tuple[float, float]:
    """The mean KL from the `expected` log-probabilities, and the top-1 agreement."""
    actual = torch.from_numpy(logits).log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    return float(kl), float((actual.argmax(-1) == expected.argmax(-1)).float().mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=192, help="of each passage")
    args = parser.parse_args()

    print("| Model | Precision | KL | Peer's KL | Ratio | Top-1 | Peer's top-1 |")
    print("|---" * 7 + "|")
    missed = False
    for model in args.models:
        ids = passages(model, args.tokens)
        with torch.no_grad():
            reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            expected = reference(torch.from_numpy(ids)).logits.log_softmax(-1)
        for precision in ("fp16", *TARGETS):
            with tempfile.TemporaryDirectory() as work:
                logits = our_logits(model, precision, args.ranks, ids, Path(work, "ours"))
                kl, top1 = score(logits, expected)
                cells = [f"{abs(kl):.4f}", "", "", f"{top1:.3f}", ""]
                if precision in TARGETS:  # the peer has no fp16 on a CPU
                    logits = peer_logits(model, precision, ids, Path(work, "peer"))
                    peer_kl, peer_top1 = score(logits, expected)
                    cells[1:3], cells[4] = (
                        [f"{peer_kl:.4f}", f"{kl / peer_kl:.2f}"],
                        f"{peer_top1:.3f}",
                    )
                    missed |= kl / peer_kl > TARGETS[precision]
            print("|", " | ".join([model.split("/")[-1], precision, *cells]), "|", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
