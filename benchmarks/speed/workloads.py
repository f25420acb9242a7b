"""Makes the benchmark's models and adapters: python workloads.py NAME FOLDER"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
KEPT = {"135M": 8, "1B": 8}
LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SHARD_BYTES = 2 << 30


def random_llama(name, folder):
    tied = {"tie_word_embeddings": name == "1B", "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(**LLAMA, **SHAPES[name], **tied, dtype="bfloat16")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL.format("135M")).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {n: p.shape for n, p in transformers.LlamaForCausalLM(config).named_parameters()}
    shards, size = [[]], 0
    for key, shape in shapes.items():
        if size > SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(key)
        size += 2 * shape.numel()
    files = {}
    for number, keys in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        save_file({key: _random(shapes[key]) for key in keys}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(keys, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random(shape):
    """Matrices are cut from one pool of normal values, which is quicker than drawing billions."""
    if len(shape) == 1:
        return (1 + 0.1 * torch.randn(shape)).bfloat16()
    pool = (0.02 * torch.randn(4_000_037)).bfloat16()
    return pool.repeat(-(-shape.numel() // len(pool)))[: shape.numel()].reshape(shape)


def adapter(base, folder):
    """Rank 16 on all linear layers, and small enough to leave a real model fluent."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(base)
        )
        config = peft.LoraConfig(
            r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, config)
    factors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    model.active_peft_config.base_model_name_or_path = str(base)
    model.active_peft_config.save_pretrained(folder)
    tensors = {key: 0.015 * torch.randn(value.shape) for key, value in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    torch.manual_seed(0)
    if name in SHAPES:
        random_llama(name, folder / "base")
    else:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        snapshot_download(SMOL.format(name), local_dir=folder / "base", allow_patterns=patterns)
    for copy in ["adapter", *(f"kept{index}" for index in range(KEPT.get(name, 0)))]:
        adapter(folder / "base", folder / copy)
    (folder / "made").touch()
