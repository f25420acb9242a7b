"""Times a random model of Qwen3.5-0.8B's shape beside onnxruntime-genai: python hybrid.py FOLDER

Whatever FOLDER already holds is not made again. The sides take turns, and each time is a median.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from engines import Genai, Ours

TEXT = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584}
TEXT |= {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2}
TEXT |= {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
TEXT |= {"tie_word_embeddings": True}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
STEPS = 16


def make_model(folder):
    import torch
    import transformers
    from workloads import SMOL, _random

    # The peer's builder takes only the model that has a vision tower.
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 1024}
    text = TEXT | {"rope_parameters": ROPE, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True
    )
    with torch.device("meta"):
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    weights = {name: _random(x.shape) for name, x in model.named_parameters()}
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL.format("135M")).save_pretrained(folder)


def export(base, precision, ours, peer):
    if not ours.exists():
        command = ["export", "--model", base, "--ranks", "1", "--precision", precision]
        subprocess.run(
            [sys.executable, "-m", "lora_graph", *command, "--out", ours, "--no-verify"], check=True
        )
    if not (peer / "genai_config.json").exists():
        command = [
            "-i",
            base,
            "-o",
            peer,
            "-c",
            base.parent / "cache",
            "-p",
            precision,
            "-e",
            "cpu",
        ]
        options = ["exclude_embeds=false", "prune_lm_head=true", "fuse_mlp_gate_up=true"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *command, "--extra_options", *options], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--prompts", type=int, nargs="*", default=[256], help="their lengths")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--sides", nargs="+", default=["ours", "genai"])
    options = parser.parse_args()
    base = options.folder / "base"
    if not base.exists():
        make_model(base)
    folders = {side: options.folder / f"{side}-{options.precision}" for side in ("ours", "genai")}
    export(base, options.precision, *folders.values())
    engines = {side: {"ours": Ours, "genai": Genai}[side]() for side in options.sides}
    for side, engine in engines.items():
        engine.load(str(folders[side]))
        engine.generate([[5, 6, 7]], 2)
    random = np.random.default_rng(0)
    for length in options.prompts:
        times = {side: [] for side in engines}
        for _ in range(options.turns):
            prompt = random.integers(100, 40000, (1, length)).tolist()  # new, so none is reused
            for side, engine in engines.items():
                first, last = engine.generate(prompt, STEPS + 1)
                times[side].append((first, (last - first) / STEPS))
        for side, pairs in times.items():
            prefill, step = (1e3 * statistics.median(x) for x in zip(*pairs, strict=True))
            print(f"{side}: {length} tokens in {prefill:.0f} ms, then {step:.1f} ms a step")


if __name__ == "__main__":
    main()
