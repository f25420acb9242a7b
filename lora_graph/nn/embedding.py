"""The embedding whose rows are split by a vocabulary layout."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.graph.hints import hint
from lora_graph.layout import VocabLayout
from lora_graph.nn.parallel import (
    parameter,
    require_matrix,
    require_whole,
)
from lora_graph.nn.slices import Group, Slice
from lora_graph.nn.vocab import VocabTable, require_ids
from lora_graph.private.torch import zero_padding_row


class VocabParallelEmbedding(VocabTable, nn.Embedding):
    """`num_embeddings` rows, of which those from `vocab_size` on are padding."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        vocab_size: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if min(num_embeddings, embedding_dim) < 1:
            raise InputError(
                f"A table of {num_embeddings} rows and {embedding_dim} columns cannot work. "
                "Give it at least 1 of each."
            )
        super().__init__(num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.slice = Slice((num_embeddings,))
        self.padding_idx = padding_idx
        self.vocab_size = self._require_vocab_size(vocab_size)
        if padding_idx is not None:
            self.padding_idx = padding_idx % self.vocab_size
            zero_padding_row(self)

    @classmethod
    def wrap(cls, embedding: Any, **options: Any) -> Self:
        """A whole layer around the very Parameter of `embedding`."""
        require_whole(embedding, cls, nn.Embedding)
        for option in ("max_norm", "scale_grad_by_freq", "sparse"):
            if value := getattr(embedding, option):
                raise InputError(f"A parallel table cannot have {option}={value}. Turn it off.")
        inherited = {
            "padding_idx": embedding.padding_idx,
            "vocab_size": getattr(embedding, "vocab_size", None),
        }
        rows, width = require_matrix(embedding.weight).shape
        table = cls(rows, width, device="meta", **inherited | options)
        table.weight = parameter(embedding.weight)
        return table.train(embedding.training)

    @classmethod
    def from_shard(
        cls,
        weight: Tensor,
        group: Group = None,
        *,
        layout: VocabLayout,
        rank: int | None = None,
        padding_idx: int | None = None,
    ) -> Self:
        """A layer around this rank's rows, padding included."""
        part = Slice.locate(layout.widths, group, rank)
        width = require_matrix(weight, part).shape[1]
        size = layout.vocab_size
        table = cls(layout.storage_size, width, padding_idx, vocab_size=size, device="meta")
        table.weight, table.slice = parameter(weight), part
        return table

    def forward(self, ids: Tensor) -> Tensor:
        self._refuse_export()
        if not torch.compiler.is_compiling():
            require_ids(ids, self.vocab_size, "id")
        if self.slice.whole:
            rows = F.embedding(ids, self.unpadded(self.weight), self.padding_idx)
            return hint(rows, "vocabulary")
        start, stop = self.slice.start, self.slice.start + self.slice.width
        padding_idx = None
        if self.padding_idx is not None and start <= self.padding_idx < stop:
            padding_idx = self.padding_idx - start
        foreign = (ids < start) | (ids >= stop)
        rows = F.embedding((ids - start).masked_fill(foreign, 0), self.weight, padding_idx)
        return self.slice.sum(rows.masked_fill(foreign[..., None], 0))

    def _require_vocab_size(self, vocab_size: int | None) -> int:
        size = super()._require_vocab_size(vocab_size)
        if self.padding_idx is not None and not -size <= self.padding_idx < size:
            raise InputError(
                f"padding_idx {self.padding_idx} is outside the vocabulary [0, {size}). "
                "Name a token's id."
            )
        return size
