"""Trains a rank-16 adapter on one of the tasks: python benchmarks/tasks/train.py TASK FOLDER"""

import sys
from pathlib import Path

import peft
import torch
import transformers
from data import EXAMPLES, MODEL, chats

BATCH = 2


def train(task: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model, examples = peft.get_peft_model(base, config), chats(task, EXAMPLES, test=False)
    optimiser = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, EXAMPLES // BATCH)
    for start in range(0, EXAMPLES, BATCH):
        batch = examples[start : start + BATCH]
        inputs = tokenizer.apply_chat_template(batch, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, chat in zip(labels, batch, strict=True):
            prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)
            row[row.ne(-100).cumsum(0) <= len(prompt["input_ids"])] = -100
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    print(f"{task}: the last loss was {loss.item():.3f}", file=sys.stderr)
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]))
