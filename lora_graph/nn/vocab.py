"""The embedding and the projection whose rows are split by a vocabulary layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.graph.hints import hint
from lora_graph.layout import VocabLayout, even_widths
from lora_graph.nn.linear import ParallelLinear, Update
from lora_graph.nn.parallel import (
    ModuleT,
    ParallelLayer,
    cut_copy,
    parameter,
    require_matrix,
    require_whole,
)
from lora_graph.nn.slices import Group, Slice, locate


def require_ids(ids: Tensor, vocab_size: int, noun: str) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise InputError(
            f"The {noun} {outside[0].item()} is outside the vocabulary [0, {vocab_size}). "
            "Use the model's own tokenizer."
        )


def token_slice(rows: Slice, vocab_size: int) -> Slice:
    """`rows` without the padding."""
    if sum(rows.widths) == vocab_size:
        return rows
    layout = VocabLayout(rows.widths, vocab_size)
    return replace(rows, widths=tuple(len(layout.tokens(rank)) for rank in range(layout.ranks)))


class VocabTable(ParallelLayer):
    """One row for each token, then rows of padding, which nothing reads."""

    split_dim = 0
    vocab_size: int
    wrap: ClassVar[Callable[..., Any]]

    @property
    def layout(self) -> VocabLayout:
        return VocabLayout(self.slice.widths, self.vocab_size)

    @property
    def tokens(self) -> Slice:
        return token_slice(self.slice, self.vocab_size)

    def unpadded(self, rows: Tensor) -> Tensor:
        width = self.tokens.width
        return rows if width == len(rows) else rows[:width]

    def even_widths(self, world_size: int) -> tuple[int, ...]:
        rows = sum(self.slice.widths)
        if rows < world_size:
            raise InputError(
                f"A table of {rows} rows cannot be split over {world_size} ranks. Build it with "
                f"{world_size} rows and vocab_size={self.vocab_size}."
            )
        return even_widths(rows, world_size)

    def locate(
        self, group: Group, layout: VocabLayout | None, rank: int | None, world_size: int | None
    ) -> Slice:
        """The slice of this whole table that a rank gets."""
        if layout is None:
            widths = self.even_widths(locate(group, rank, world_size)[1])
            return Slice.locate(widths, group, rank, world_size)
        rows = len(self.weight)
        if rows != layout.storage_size:
            raise InputError(
                f"The table has {rows} rows, but the layout {list(layout.widths)} stores "
                f"{layout.storage_size}. Pad the table to that size, or change the layout."
            )
        if self.vocab_size not in (rows, layout.vocab_size):
            raise InputError(
                f"The table has a vocabulary of {self.vocab_size}, but the layout has "
                f"{layout.vocab_size}. Give both the same."
            )
        self._require_vocab_size(layout.vocab_size)
        return Slice.locate(layout.widths, group, rank, world_size)

    @classmethod
    def from_full(
        cls,
        full: nn.Module,
        group: Group = None,
        *,
        layout: VocabLayout | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Self:
        """A copy of this rank's rows of `full`. `options` are the constructor's keywords."""
        return cut_tables(cls.wrap(full, **options), group, layout, rank, world_size)

    def _require_vocab_size(self, vocab_size: int | None) -> int:
        rows = len(self.weight)
        if vocab_size is not None and not 1 <= vocab_size <= rows:
            raise InputError(
                f"A table of {rows} rows cannot hold a vocabulary of {vocab_size}. "
                f"Give a vocab_size from 1 to {rows}."
            )
        return vocab_size or rows


def cut_tables(
    module: ModuleT,
    group: Group,
    layout: VocabLayout | None,
    rank: int | None,
    world_size: int | None,
) -> ModuleT:
    """A copy of `module` that holds one rank's rows of its tables."""
    piece = cut_copy(module, lambda table: table.locate(group, layout, rank, world_size))
    return adopt_vocabulary(piece, layout)


def adopt_vocabulary(module: ModuleT, layout: VocabLayout | None) -> ModuleT:
    """A layout may declare a table's last rows to be padding."""
    for table in module.modules():
        if layout and isinstance(table, VocabTable) and table.slice.widths == layout.widths:
            table.vocab_size = layout.vocab_size
    return module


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
            self._fill_padding_idx_with_zero()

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


class VocabParallelProjection(VocabTable, ParallelLinear):
    """`out_features` rows, of which those from `vocab_size` on are padding and have no logit.

    Without `gather_output`, a rank returns only its own tokens' logits.
    """

    options = ("gather_output", "vocab_size")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        *,
        vocab_size: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
        self.gather_output = gather_output
        self.vocab_size = self._require_vocab_size(vocab_size)

    @classmethod
    def from_shard(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        group: Group = None,
        *,
        layout: VocabLayout,
        rank: int | None = None,
        gather_output: bool = True,
    ) -> Self:
        """A layer around this rank's rows, padding included."""
        part, size = Slice.locate(layout.widths, group, rank), layout.vocab_size
        return cls._holding(weight, bias, part, vocab_size=size, gather_output=gather_output)

    def forward(self, x: Tensor, update: Update | None = None) -> Tensor:
        self._refuse_export()
        x = self.slice.share(x)
        bias = None if self.bias is None else self.unpadded(self.bias)
        logits = hint(F.linear(x, self.unpadded(self.weight), bias), "vocabulary")
        if update:
            logits = logits + update(x)
        return self.tokens.gather(logits) if self.gather_output else logits
