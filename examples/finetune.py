"""Fine-tune the built-in model's LoRA over several processes, and save the whole adapter.

    torchrun --nproc-per-node 2 examples/finetune.py adapter
    python -m lora_graph.export --adapter adapter --ranks 3
    lora-graph generate bundle --prompt "One model"

With `python` for `torchrun --nproc-per-node 2`, one process prints the same losses.
"""

import argparse

import torch
import torch.distributed as dist

from lora_graph.adapters import save_adapter
from lora_graph.models.builtin import build_model, build_tokenizer
from lora_graph.nn import shard, vocab_parallel_cross_entropy

TEXT = "One model, split as you wish.<|end|>"

parser = argparse.ArgumentParser(description="Fine-tune the built-in model's LoRA.")
parser.add_argument("out", nargs="?", default="adapter", help="the folder to save the adapter in")
out = parser.parse_args().out

if dist.is_torchelastic_launched():
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = shard(build_model()).train()
model.head.table.gather_output = False  # The loss needs only each rank's own logits.
optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
ids = torch.tensor([build_tokenizer().encode(TEXT).ids])

for step in range(61):
    logits = model(ids[:, :-1])["logits"]
    loss = vocab_parallel_cross_entropy(logits, ids[:, 1:], model.head.layout)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    if step % 10 == 0 and (not dist.is_initialized() or dist.get_rank() == 0):
        print(f"step {step:2}  loss {loss.item():.4f}")

save_adapter(model, out)
if dist.is_initialized():
    dist.destroy_process_group()
