"""Exports a tiny random model of every causal-LM type in transformers, and writes the docs' table.

    python benchmarks/sweep.py                 # every type; rewrites docs/models.md's table
    python benchmarks/sweep.py llama mixtral   # some types; prints only

Each model gets LoRA on all its linear layers, and is exported at 2 and 3 ranks. Besides the
export's verification, its prefill and its greedy decoding are compared with the PEFT model's.
"""

import argparse
import gc
import json
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from tiny_configs import tiny_configs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lora_graph
from lora_graph.phrases import summary
from lora_graph.runtime import load

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MOST_PARAMETERS = 30_000_000
SPLIT_SHARE = 0.65
OUTCOMES = {
    "split": "Verified and split",
    "replicated": "Verified, with parts replicated",
    "refused": "Refused",
    "left out": "Left out: transformers and PEFT did not run the tiny model",
    "wrong": "Wrong",
    "crashed": "Crashed",
}


def adapted_model(model_type):
    error = None
    for make_config in tiny_configs(model_type):
        try:
            return _build(make_config())
        except Exception as caught:
            error = error or caught
    raise error


def _build(config):
    def build():
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)

    with torch.device("meta"):
        if (count := sum(p.numel() for p in build().parameters())) > MOST_PARAMETERS:
            raise ValueError(f"its shrunken config still has {count:,} parameters")
    torch.manual_seed(0)
    model = build()
    _randomise(model.parameters(), 0.05)
    linear = (torch.nn.Linear, transformers.Conv1D)
    multimodal = config.get_text_config() is not config and {"vision_config", "audio_config"} & set(
        vars(config)
    )
    targets = set((model.get_decoder() if multimodal else model).modules()) - {
        model.get_output_embeddings()
    }
    names = [
        name for name, part in model.named_modules() if isinstance(part, linear) and part in targets
    ]
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=16, target_modules=names)
    ).eval()
    _randomise((p for p in model.parameters() if p.requires_grad), 0.02)
    if not np.isfinite(logits(model, np.full((2, 9), 5))).all():
        raise ValueError("its logits are not finite")
    return model


@torch.no_grad()
def _randomise(parameters, by):
    for parameter in parameters:
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=by)


@torch.no_grad()
def logits(model, ids):
    ids = torch.as_tensor(ids)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits.numpy()


def compare(model, bundle):
    """Raises VerificationError unless prefill and decode agree with `model`."""
    ids = np.random.default_rng(0).integers(3, 128, (3, 13))
    with load(bundle, threads=1) as loaded:
        expected = logits(model, ids)
        limit = 1e-4 * np.abs(expected).max()
        if (
            not (error := np.abs(loaded.run({"input_ids": ids})["logits"] - expected).max())
            <= limit
        ):
            raise lora_graph.VerificationError(f"prefill is off by {error:.1e}")
        prompts = [ids[0].tolist(), ids[1, :4].tolist()]
        answers = loaded.generate(prompts, max_new_tokens=4, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        for step, token in enumerate(answer):
            row = logits(model, [prompt + answer[:step]])[
                0, -1, : loaded.manifest.decoder.token_count
            ]
            if row.max() - row[token] > limit:
                raise lora_graph.VerificationError(f"decode step {step} chose another token")


def try_type(model_type, rank_counts):
    try:
        model = adapted_model(model_type)
    except Exception as error:
        return {"outcome": "left out", "detail": summary(error)}
    try:
        with tempfile.TemporaryDirectory() as folder:
            manifests = []
            for ranks in rank_counts:
                manifests.append(lora_graph.compile(model, ranks=ranks, out=Path(folder, "bundle")))
                compare(model, Path(folder, "bundle"))
    except lora_graph.InputError as error:
        return {"outcome": "refused", "detail": str(error)}
    except lora_graph.VerificationError as error:
        return {"outcome": "wrong", "detail": str(error)}
    except Exception:
        return {"outcome": "crashed", "detail": traceback.format_exc(limit=-4)}
    manifest = manifests[0]
    sizes = [sum(weight.size for weight in shard.weights) for shard in manifest.shards]
    base = [p for name, p in model.named_parameters() if "lora_" not in name]
    share = max(sizes) / min(sum(sizes), sum(p.nbytes for p in base))
    reruns = [note.partition(" in a way")[0] for note in manifest.notes if "reruns" in note]
    return {
        "outcome": "split" if share <= SPLIT_SHARE else "replicated",
        "share": share,
        "collectives": len(manifest.collectives),
        "cached": manifest.decoder.cached,
        "detail": "".join(reruns),
    }


def _start_worker():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch


def _report(model_type, rank_counts):
    result = {"type": model_type} | try_type(model_type, rank_counts)
    print(json.dumps(result), flush=True)
    return result


def table(results):
    counts = Counter(result["outcome"] for result in results)
    lines = [f"With transformers {transformers.__version__}, of {len(results)} model types:", ""]
    lines += ["| Outcome | Types |", "|---|---|"]
    lines += [f"| {title} | {counts[outcome]} |" for outcome, title in OUTCOMES.items()]
    for outcome, title in OUTCOMES.items():
        rows = [result for result in results if result["outcome"] == outcome]
        if not rows:
            continue
        lines += ["", f"### {title}", ""]
        if outcome in ("split", "replicated"):
            lines += [
                "| Type | Largest rank's share | Collectives | Decoding |",
                "|---|---|---|---|",
            ]
            for row in rows:
                decoding = "cached" if row["cached"] else f"reruns: {row['detail']}"
                lines.append(
                    f"| `{row['type']}` | {row['share']:.0%} | {row['collectives']} | {decoding} |"
                )
        else:
            lines += ["| Type | Reason |", "|---|---|"]
            lines += [f"| `{row['type']}` | {_first_sentence(row['detail'])} |" for row in rows]
    return "\n".join(lines)


def _first_sentence(text):
    text = re.sub(r" \(`.*?`\)", "", " ".join(text.split()))
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0].replace("|", "\\|")[:240]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    types = options.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    with ProcessPoolExecutor(options.jobs, initializer=_start_worker) as pool:
        results = list(pool.map(partial(_report, rank_counts=options.ranks), types))
    if not options.types:
        marker = "<!-- benchmarks/sweep.py writes what follows -->"
        PAGE.write_text(f"{PAGE.read_text().partition(marker)[0]}{marker}\n\n{table(results)}\n")
    sys.exit(any(result["outcome"] in ("wrong", "crashed") for result in results))


if __name__ == "__main__":
    main()
