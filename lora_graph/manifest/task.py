"""What the outputs of a model that does not generate mean, and how text becomes its inputs."""

from typing import Literal

from lora_graph.manifest.schema import Schema

EMBEDDING = "sentence_embedding"
# An input [batch] of a model whose pooling leaves the prompt out: how many real tokens to skip.
PROMPT_LENGTH = "prompt_length"

Activation = Literal["softmax", "sigmoid", "tanh", "none"]


class Task(Schema):
    """Present when the model embeds, ranks or classifies text."""

    # A reranker is a classifier with one label.
    kind: Literal["embed", "rerank", "classify"]
    output: str  # [batch, width] or [batch, labels]

    # Text. A prompt goes before it, or before the first of a pair.
    prompts: dict[str, str] = {}
    default_prompt: str | None = None  # a key of `prompts`
    lower_case: bool = False  # before the tokenizer's own normaliser
    max_length: int | None = None  # in tokens, special ones included; of a pair, cut the longer
    truncation_side: Literal["left", "right"] = "right"
    token_types: bool = False  # the tokenizer's type ids reach the model; if not, they are zeros
    pad_token: int = 0  # for padding on the right; a decoder finds a row's end by it

    # Embedding. The graph does all of `steps`, which tell one model's pooling from another's.
    steps: list[str] = []
    # If false, PROMPT_LENGTH is the count of the prompt's own ids, less a closing special token.
    include_prompt: bool = True

    # Classifying and ranking. The graph gives logits.
    labels: list[str] = []
    activation: Activation = "none"  # of transformers' text-classification pipeline
    score_activation: Activation = "none"  # of sentence-transformers' CrossEncoder
