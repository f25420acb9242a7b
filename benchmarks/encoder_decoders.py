"""flan-t5-small and whisper-tiny with an adapter, beside transformers' `generate`.

python benchmarks/encoder_decoders.py [--models t5 whisper] [--precisions fp32 int8] [--ranks 1]

The peer runs the merged model in fp32, greedily. The sides take turns, and the target is twice the
peer's speed. The speech comes from the program espeak-ng.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import lora_graph
from lora_graph.runtime import Model, load
from lora_graph.runtime.tasks.audio import decode_audio

MODELS = {"t5": "google/flan-t5-small", "whisper": "openai/whisper-tiny"}
SENTENCES = [
    "The train to the coast leaves at seven, and it stops in every village on the way.",
    "My neighbour grows tomatoes on her roof, and gives most of them to the school.",
    "We waited for an hour in the rain before the doors of the museum opened.",
    "The new bridge will carry bicycles and buses, but no private cars.",
    "He forgot his keys at the office, so he spent the evening in a small restaurant.",
    "Scientists have found that the river is much cleaner than it was ten years ago.",
    "Please send me the report by Friday, so that I can read it over the weekend.",
    "The children built a house of snow, which stood in the garden until March.",
]
NEW_TOKENS = 64
Side = Callable[[Any], list[list[int]]]


def adapted(name: str, folder: Path) -> Any:
    """The merged model. Its adapter, of rank 8 on every linear layer, is saved in `folder`."""
    torch.manual_seed(0)
    auto = transformers.AutoModelForSpeechSeq2Seq
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else auto
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(auto.from_pretrained(MODELS[name], dtype=torch.float32), config)
    for path, parameter in model.named_parameters():
        if "lora_B" in path:
            torch.nn.init.normal_(parameter, std=0.005)
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def works(name: str) -> dict[str, Any]:
    if name == "t5":
        prompts = [f"Translate English to German: {sentence}" for sentence in SENTENCES]
        return {"One prompt": prompts[:1], "Eight prompts": prompts}
    texts = " ".join(SENTENCES[:2]), " ".join(SENTENCES[:5]), " ".join(SENTENCES + SENTENCES[::-2])
    command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout"]
    files = (subprocess.run([*command, x], check=True, capture_output=True).stdout for x in texts)
    return {
        f"{len(x) / 16000:.0f} s, language {'given' if language else 'detected'}": (x, language)
        for x, language in zip(map(decode_audio, files), ("en", None, "en"), strict=True)
    }


def peer(name: str, merged: Any) -> Side:
    reader = transformers.AutoProcessor.from_pretrained(MODELS[name])

    def translate(prompts: list[str]) -> list[list[int]]:
        inputs = reader(prompts, padding=True, return_tensors="pt")
        rows = merged.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return [[token for token in row[1:] if token] for row in rows.tolist()]

    def transcribe(work: tuple[np.ndarray, str | None]) -> list[list[int]]:
        samples, language = work
        long = len(samples) > 30 * 16000
        whole = {"truncation": False, "padding": "longest"} if long else {}
        inputs = reader(samples, sampling_rate=16000, return_tensors="pt", **whole)
        tokens = merged.generate(**inputs, language=language, return_timestamps=long)[0].tolist()
        return [[token for token in tokens if token < reader.tokenizer.eos_token_id]]

    return translate if name == "t5" else transcribe


def ours(name: str, model: Model, work: Any) -> list[list[int]]:
    if name == "t5":
        return model.generate(work, NEW_TOKENS)
    stop = min(model.engine.runner.decoder.stop_tokens)
    return [[token for token in model.transcript(work[0], language=work[1]).tokens if token < stop]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path("build/benchmark/encoder_decoders"))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="0 only exports")
    args = parser.parse_args()

    print(
        "| Model | Work | Precision | Ours, ms | Peer's | Ratio | Same tokens |\n"
        + "|---" * 7
        + "|"
    )
    for name in args.models:
        adapter = args.work / name / "adapter"
        sides = [peer(name, adapted(name, adapter))]
        for precision in args.precisions:
            if not (out := adapter.with_name(f"{precision}-{args.ranks}")).exists():
                options = {"ranks": args.ranks, "precision": precision, "out": out}
                lora_graph.compile(MODELS[name], adapter=adapter, **options)
            sides.append(partial(ours, name, load(out)))
        for label, work in works(name).items() if args.rounds else ():
            tokens, seconds = {}, np.full(len(sides), np.inf)
            for _, index in np.ndindex(args.rounds, len(sides)):
                start = time.perf_counter()
                tokens[index] = sides[index](work)
                seconds[index] = min(seconds[index], time.perf_counter() - start)
            for index, precision in enumerate(args.precisions, 1):
                same = sum(a == b for a, b in zip(tokens[0], tokens[index], strict=True))
                times = f"{seconds[index] * 1e3:.0f} | {seconds[0] * 1e3:.0f}"
                figures = (
                    f"{times} | {seconds[0] / seconds[index]:.2f}× | {same} of {len(tokens[0])}"
                )
                print(f"| {name} | {label} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
