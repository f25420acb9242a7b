"""A model and its adapter, opened for export: structure and recipes, but no weight values."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lora_graph.manifest.bundle import Pin
from lora_graph.manifest.encoder_decoder import EncoderDecoder
from lora_graph.manifest.task import Task
from lora_graph.manifest.text import GenerationSettings
from lora_graph.weights.recipes import Recipe, Update


@dataclass
class Reference:
    """The user's model in eager torch: fp32, eval mode, its own attention, the adapter unmerged.

    `module` is called as `Source.module` is, and its submodules have the same paths. Its parameters
    are lazy: each is read inside the op that uses it, and freed after.
    """

    module: nn.Module
    without_adapter: Callable[[], AbstractContextManager[Any]] | None  # None: no adapter is known


@dataclass
class Source:
    # Ours to change: eval mode, no PEFT layers. Parameters are untouched fp32 `torch.empty`, one
    # per path even where weights are tied; buffers hold their values.
    module: nn.Module
    # Every parameter and buffer of `module`, by path. Tied paths have equal recipes.
    weights: dict[str, Recipe]
    # What the adapter adds to a parameter, in order, where its owning module uses it.
    updates: dict[str, tuple[Update, ...]]
    # forward's tensor arguments by name, in its order, and its other arguments.
    examples: dict[str, torch.Tensor]
    constants: dict[str, Any]
    build_reference: Callable[[], Reference]
    model: Pin
    adapter: Pin | None = None
    # The parameters that are just as a saved base's files have them.
    untouched: set[str] = field(default_factory=set)
    # Fill values of the inputs that a caller may leave out, such as attention_mask.
    defaults: dict[str, int] = field(default_factory=dict)
    # A transformers causal language model, whose only example is input_ids.
    causal_lm: bool = False
    # Its examples are then the decoder's ids and the encoder's input.
    encoder_decoder: EncoderDecoder | None = None
    context: int | None = None
    task: Task | None = None
    tokenizer: Any = None  # a loaded transformers tokenizer, or a text.PlainTokenizer
    stop_tokens: list[int] = field(default_factory=list)
    generation: GenerationSettings | None = None
    # Sentences for the report, such as a base other than the one that the adapter names.
    notes: list[str] = field(default_factory=list)
