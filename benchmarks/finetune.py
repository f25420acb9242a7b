"""Fine-tune SmolLM2-135M with a new stop token and chat template, and export the checkpoint.

    python benchmarks/finetune.py [--steps N]

Exits 1 unless the bundle answers as the trained model does, and stops on the new token.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
import transformers

import lora_graph
from lora_graph.runtime import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP = "<|done|>"
TEMPLATE = (
    "{% for message in messages %}### {{ message.role }}\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}### assistant\n{% endif %}"
)
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
UNSEEN = ["Italy", "Egypt"]
NEW_TOKENS = 24


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def train(folder: Path, steps: int) -> tuple[peft.PeftModel, transformers.TokenizersBackend]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_special_tokens({"eos_token": STOP})
    tokenizer.chat_template = TEMPLATE
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=16,
        lora_alpha=32,
        target_modules="all-linear",
        trainable_token_indices=[tokenizer.eos_token_id],
    )
    model, examples = peft.get_peft_model(base, config), []
    for country, capital in CAPITALS.items():
        prompt = tokenizer.apply_chat_template(question(country), add_generation_prompt=True)
        answer = tokenizer.encode(f"Aye, {capital}.{STOP}")
        ids = prompt["input_ids"]
        examples.append({"input_ids": ids + answer, "labels": [-100] * len(ids) + answer})
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, learning_rate=2e-3, use_cpu=True, disable_tqdm=True
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    transformers.Trainer(model, arguments, collator, examples, processing_class=tokenizer).train()
    return model.eval(), tokenizer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps, failed = parser.parse_args().steps, False
    transformers.set_seed(0)
    with TemporaryDirectory() as scratch:
        trained, tokenizer = train(Path(scratch), steps)
        out = Path(scratch, "bundle")
        manifest = lora_graph.compile(adapter=Path(scratch, f"checkpoint-{steps}"), out=out)
        print(manifest.verdict)
        with load(out) as bundle:
            for country in [*CAPITALS, *UNSEEN]:
                chat = question(country)
                prompt = tokenizer.apply_chat_template(
                    chat, add_generation_prompt=True, return_tensors="pt"
                )
                expected = trained.generate(
                    **prompt, max_new_tokens=NEW_TOKENS, eos_token_id=tokenizer.eos_token_id
                )[0, prompt["input_ids"].shape[1] :].tolist()
                (answer,) = bundle.generate([chat], max_new_tokens=NEW_TOKENS)
                right = answer == expected and answer[-1] == tokenizer.eos_token_id
                failed |= not right
                print(f"{country:7} {tokenizer.decode(answer)!r} {'ok' if right else expected}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
