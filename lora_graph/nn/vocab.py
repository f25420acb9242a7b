"""Tables whose rows are split by a vocabulary layout, and the projection onto one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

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
