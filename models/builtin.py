"""The built-in model: a small recurrent language model of our own layers, with seeded weights.

It reads and writes bytes. It was never trained, so what it writes is letters without meaning.
"""

import string

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn

from lora_graph.nn import (
    ColumnParallelLinear,
    LoRALinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    VocabParallelHead,
    VocabParallelLoRAProjection,
    VocabParallelProjection,
    gated_scan,
    rms_norm,
)

# Ids below 256 are bytes, and these follow.
MARKERS = ("<|end|>", "<|start|>", "<|pad|>")
VOCAB_SIZE = 256 + len(MARKERS)  # 259, which divides by none of 2, 3 and 4
STOP_TOKEN = 256
SPECIAL_TOKENS = {"eos_token": "<|end|>", "pad_token": "<|pad|>"}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

WIDTH, HIDDEN, DEPTH = 64, 128, 2
LORA_RANK, LORA_ALPHA, DROPOUT = 4, 8.0, 0.05


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH).uniform_(0.5, 1.5), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, 1e-6) * self.weight


class Block(nn.Module):
    """A gated recurrence, then an MLP. Each is a column-row pair, and so costs one all-reduce."""

    def __init__(self) -> None:
        super().__init__()
        self.scan_norm = Norm()
        self.gate = _adapt(ColumnParallelLinear(WIDTH, WIDTH, gather_output=False))
        self.value = _adapt(ColumnParallelLinear(WIDTH, WIDTH, gather_output=False))
        self.out = _adapt(RowParallelLinear(WIDTH, WIDTH, input_is_parallel=True))
        self.mlp_norm = Norm()
        self.up = _adapt(ColumnParallelLinear(WIDTH, HIDDEN, gather_output=False))
        self.down = _adapt(RowParallelLinear(HIDDEN, WIDTH, input_is_parallel=True))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.scan_norm(x)
        x = x + self.out(gated_scan(torch.sigmoid(self.gate(normed)), self.value(normed)))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


class BuiltinModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = VocabParallelEmbedding(VOCAB_SIZE, WIDTH)
        nn.init.uniform_(self.embedding.weight, -1, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        table = VocabParallelProjection(WIDTH, VOCAB_SIZE)
        table.weight = self.embedding.weight
        # Random bytes are mostly not text, so the bias favours those that print.
        table.bias.detach()[list(f"{string.ascii_lowercase} ".encode())] += 3
        norm = Norm()
        # Gains of both signs, or a tied head would favour the token that it has just read.
        nn.init.uniform_(norm.weight, -0.4, 0.4)
        self.head = VocabParallelHead(norm, DROPOUT, _adapt(table, VocabParallelLoRAProjection))

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(x)}


def _adapt(base: nn.Linear, kind: type[LoRALinear] = LoRALinear) -> LoRALinear:
    layer = kind(base, LORA_RANK, LORA_ALPHA, DROPOUT)
    nn.init.uniform_(layer.lora_b, -0.15, 0.15)  # With B at zero, a lost adapter would not show.
    return layer


def build_model() -> BuiltinModel:
    """The same model at every call, in eval mode. Only its LoRA factors are trainable."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return BuiltinModel().eval()


def example_inputs() -> dict[str, Tensor]:
    return {"input_ids": torch.tensor([list(b"a small"), list(b"example")])}


def build_tokenizer() -> Tokenizer:
    """Each byte of the UTF-8 text is the token of that id."""
    # ByteLevel spells a visible byte as itself, and the others as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) >= 256)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(MARKERS))
    return tokenizer
