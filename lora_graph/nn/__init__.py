"""LoRA and parallel layers, gated_scan and rms_norm."""

# An optimiser imports this. If that comes after `init_process_group`, its default arguments keep
# the group for good, and gloo's threads may then abort the process as Python exits.
import torch.distributed.nn.functional  # noqa: F401

from lora_graph.nn.embedding import VocabParallelEmbedding
from lora_graph.nn.functional import gated_scan, rms_norm
from lora_graph.nn.head import VocabParallelHead
from lora_graph.nn.linear import ColumnParallelLinear, RowParallelLinear
from lora_graph.nn.logits import (
    vocab_parallel_argmax,
    vocab_parallel_cross_entropy,
    vocab_parallel_topk,
)
from lora_graph.nn.lora import LoRALinear, VocabParallelLoRAProjection
from lora_graph.nn.parallel import refuse_slices
from lora_graph.nn.sharding import clip_grad_norm_, shard
from lora_graph.nn.vocab import VocabParallelProjection

__all__ = [
    "ColumnParallelLinear",
    "LoRALinear",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "VocabParallelHead",
    "VocabParallelLoRAProjection",
    "VocabParallelProjection",
    "clip_grad_norm_",
    "gated_scan",
    "refuse_slices",
    "rms_norm",
    "shard",
    "vocab_parallel_argmax",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_topk",
]
