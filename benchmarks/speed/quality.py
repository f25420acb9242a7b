"""How far an engine's logits lie from the fp32 model's, on real text.

python quality.py prompts BASE FILE    writes the prompts' ids, and beside them the model's logits
python quality.py score FILE LOGITS    writes the KL divergence and top-1 agreement beside LOGITS

The text ships with Python, and no scheme was tuned on it: pages of the manual, and source code.
"""

import inspect
import json
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

PAGES = ["objects", "exceptions", "naming", "debugger", "formatstrings", "import"]
TOKENS = 192


def prompts(base, file):
    """Half are plain text, and half are put to the model as a chat."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    texts = [*(topics[page] for page in PAGES), *map(inspect.getsource, (textwrap, json))]
    for index in range(1, len(texts), 2):
        chat = [{"role": "user", "content": texts[index]}]
        texts[index] = tokenizer.apply_chat_template(chat, tokenize=False)
    ids = [tokenizer(text[: 16 * TOKENS]).input_ids[:TOKENS] for text in texts]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        np.save(file.with_suffix(".npy"), model(torch.tensor(ids)).logits.numpy())
    file.write_text(json.dumps(ids))


def _log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def score(file, logits):
    divergences, agreements = [], []
    for pair in zip(*(np.load(x, "r") for x in (file.with_suffix(".npy"), logits)), strict=True):
        expected, actual = map(_log_softmax, pair)
        divergences.append((np.exp(expected) * (expected - actual)).sum(-1))
        agreements.append(expected.argmax(-1) == actual.argmax(-1))
    figures = [float(np.mean(divergences)), float(np.mean(agreements))]
    logits.with_suffix(".json").write_text(json.dumps(figures))


if __name__ == "__main__":
    {"prompts": prompts, "score": score}[sys.argv[1]](*map(Path, sys.argv[2:]))
