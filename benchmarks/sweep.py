"""Exports a tiny random model of every causal-LM type in transformers, and writes the docs' tables.

    python benchmarks/sweep.py                 # every type
    python benchmarks/sweep.py llama mixtral   # some types again
    python benchmarks/sweep.py --resume        # the types that have no result yet

Each model gets LoRA on its linear layers, and is exported in fp32 at 2 ranks and in int8 at 3.
Besides the export's verification, fp32's prefill and greedy decoding are compared with the PEFT
model's. Results gather in build/sweep.jsonl, and the docs are rewritten once every type has one.
"""

import argparse
import gc
import json
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from tiny_configs import tiny_configs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lora_graph
from lora_graph.errors import PassError
from lora_graph.phrases import summary
from lora_graph.runtime import load

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "sweep.jsonl"
MOST_PARAMETERS = 30_000_000
SPLIT_SHARE = 0.65
NO_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # PEFT refuses it
VERIFIED = ("split", "replicated")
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
    # Routers and grouped products are subclasses that PEFT cannot adapt.
    targets = {x for x in targets if not {"top_k", "n_groups"} & vars(x).keys()}
    names = [name for name, x in model.named_modules() if isinstance(x, linear) and x in targets]
    if config.model_type in NO_OUT_PROJ:
        names = [name for name in names if not name.endswith("out_proj")]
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
        answers = loaded.generate(
            prompts, max_new_tokens=4, ignore_eos=True, use_generation_config=False
        )
    for prompt, answer in zip(prompts, answers, strict=True):
        for step, token in enumerate(answer):
            row = logits(model, [prompt + answer[:step]])[
                0, -1, : loaded.manifest.decoder.token_count
            ]
            if row.max() - row[token] > limit:
                raise lora_graph.VerificationError(f"decode step {step} chose another token")


def export(model, ranks, precision):
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        try:
            manifest = lora_graph.compile(model, ranks=ranks, precision=precision, out=bundle)
            if precision == "fp32":
                compare(model, bundle)
        except PassError:
            return {"outcome": "crashed", "detail": traceback.format_exc(limit=-4)}
        except lora_graph.InputError as error:
            return {"outcome": "refused", "detail": str(error)}
        except lora_graph.VerificationError as error:
            return {"outcome": "wrong", "detail": str(error)}
        except Exception:
            return {"outcome": "crashed", "detail": traceback.format_exc(limit=-4)}
    sizes = [sum(weight.size for weight in shard.weights) for shard in manifest.shards]
    base = [p for name, p in model.named_parameters() if "lora_" not in name]
    base += model.buffers()
    share = max(sizes) / min(sum(sizes), sum(p.nbytes for p in base))
    reruns = [note.partition(" in a way")[0] for note in manifest.notes if "reruns" in note]
    return {
        "outcome": "split" if share <= SPLIT_SHARE else "replicated",
        "share": round(share, 3),
        "collectives": len(manifest.collectives),
        "cached": manifest.decoder.cached,
        "detail": "".join(reruns),
    }


def try_type(model_type, with_int8):
    try:
        model = adapted_model(model_type)
    except Exception as error:
        return {"outcome": "left out", "detail": summary(error)}
    result = export(model, 2, "fp32")
    if with_int8 and result["outcome"] in VERIFIED:
        int8 = export(model, 3, "int8")
        result["int8"] = "verified" if int8["outcome"] in VERIFIED else f"failed: {int8['detail']}"
    return result


def counts(results):
    outcomes = Counter(result["outcome"] for result in results)
    rows = {title: outcomes[outcome] for outcome, title in OUTCOMES.items()}
    rows["Of the verified: generate with a cache"] = sum(x.get("cached", False) for x in results)
    rows["Of the verified: also verified in int8"] = sum(
        x.get("int8") == "verified" for x in results
    )
    lines = [f"With transformers {transformers.__version__}, of {len(results)} model types:", ""]
    return [*lines, *_table(["Outcome", "Types"], rows.items())]


def exceptions(results):
    types = defaultdict(list)
    for result in results:
        name, outcome = f"`{result['type']}`", result["outcome"]
        if outcome not in VERIFIED:
            types[f"{outcome.capitalize()}: {_first_sentence(result['detail'])}"].append(name)
            continue
        if outcome == "replicated":
            types[f"A rank holds over {SPLIT_SHARE:.0%} of the weights"].append(name)
        if not result["cached"]:
            types["Each step reruns the sequence"].append(name)
        if result["int8"] != "verified":
            types["int8 fails verification, so it is not exported"].append(name)
    rows = [(", ".join(names), reason) for reason, names in sorted(types.items())]
    return _table(["Types", "Exception"], rows)


def full_table(results):
    rows = []
    for result in results:
        name, detail = f"`{result['type']}`", _first_sentence(result["detail"])
        if result["outcome"] in VERIFIED:
            decoding = "cached" if result["cached"] else f"reruns: {detail}"
            int8 = _first_sentence(result["int8"])
            rows.append(
                (name, "verified", f"{result['share']:.0%}", result["collectives"], decoding, int8)
            )
        else:
            rows.append((name, f"{result['outcome']}: {detail}", "", "", "", ""))
    return _table(["Type", "fp32", "Largest rank's share", "Collectives", "Decoding", "int8"], rows)


def _table(titles, rows):
    return [f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows)]


def _first_sentence(text):
    text = re.sub(r" \(`.*?`\)", "", " ".join(text.split()))
    return re.split(r"(?<=\.) (?=[A-Z])", text)[0].replace("|", "\\|")[:240]


def _rewrite(page, lines):
    marker = "<!-- benchmarks/sweep.py writes what follows -->"
    page.write_text("\n".join([page.read_text().partition(marker)[0] + marker, "", *lines, ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--fp32-only", action="store_true", help="and keep no result")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of torch

    every = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.touch()
    results = {x["type"]: x for x in map(json.loads, RESULTS.read_text().splitlines())}
    asked = [name for name in options.types or every if not (options.resume and name in results)]
    for name in asked:
        results[name] = {"type": name} | try_type(name, not options.fp32_only)
        print(json.dumps(results[name]), flush=True)
        if not options.fp32_only:
            with RESULTS.open("a") as file:
                print(json.dumps(results[name]), file=file)
    if results.keys() >= set(every) and not options.fp32_only:
        rows = [results[name] for name in every]
        _rewrite(ROOT / "docs/models.md", [*counts(rows), "", *exceptions(rows)])
        _rewrite(ROOT / "docs/model-types.md", full_table(rows))
    sys.exit(any(results[name]["outcome"] in ("wrong", "crashed") for name in asked))


if __name__ == "__main__":
    main()
