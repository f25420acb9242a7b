"""A language model's head: norm, dropout, projection."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.nn.embedding import VocabParallelEmbedding
from lora_graph.nn.lora import LoRALinear, VocabParallelLoRAProjection, make_dropout
from lora_graph.nn.slices import Group
from lora_graph.nn.vocab import VocabParallelProjection, cut_tables

Projection = VocabParallelProjection | VocabParallelLoRAProjection


class VocabParallelHead(nn.Module):
    """projection(dropout(norm(x))). Around a sliced projection, it is that rank's slice."""

    def __init__(
        self,
        norm: Callable[[Tensor], Tensor],
        dropout: float | nn.Dropout,
        projection: nn.Linear | LoRALinear,
    ) -> None:
        super().__init__()
        self.norm = norm
        self.dropout = dropout if isinstance(dropout, nn.Dropout) else make_dropout(dropout)
        self.projection = projection if isinstance(projection, Projection) else _wrap(projection)

    @property
    def table(self) -> VocabParallelProjection:
        """The projection, without its adapter."""
        projection = self.projection
        return projection.base if isinstance(projection, LoRALinear) else projection

    @property
    def layout(self) -> VocabLayout:
        return self.table.layout

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.dropout.training and self.dropout.p:
            self.table.slice.share_random_state(x.device)
            x = self.dropout(x)
        return self.projection(x)

    @classmethod
    def from_full(
        cls,
        full: "VocabParallelHead",
        group: Group = None,
        *,
        layout: VocabLayout | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> Self:
        """A copy of this rank's slice. `options` are VocabParallelProjection's keywords."""
        return cut_tables(cls._rewrap(full, options), group, layout, rank, world_size)

    @classmethod
    def from_full_tied(
        cls,
        embedding: nn.Embedding,
        head: "VocabParallelHead",
        group: Group = None,
        *,
        layout: VocabLayout | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> tuple[VocabParallelEmbedding, Self]:
        """This rank's embedding and head, which hold one Parameter as the whole ones do."""
        pair: Any = nn.ModuleList(
            [VocabParallelEmbedding.wrap(embedding), cls._rewrap(head, options)]
        )
        if embedding.weight is not head.table.weight:
            raise InputError(
                f"The embedding's table {list(embedding.weight.shape)} and the head's "
                f"{list(head.table.weight.shape)} are not one Parameter. Tie them with "
                "`head.table.weight = embedding.weight`, or cut each with from_full."
            )
        pair = cut_tables(pair, group, layout, rank, world_size)
        return pair[0], pair[1]

    @classmethod
    def from_shard(
        cls, norm: Callable[[Tensor], Tensor], dropout: float | nn.Dropout, projection: Projection
    ) -> Self:
        """A head around a projection that its own `from_shard` made."""
        return cls(norm, dropout, projection)

    @classmethod
    def _rewrap(cls, head: "VocabParallelHead", options: dict[str, Any]) -> Self:
        if not isinstance(head, VocabParallelHead):
            raise InputError(
                f"The head is a {type(head).__name__}. "
                "Wrap it first: VocabParallelHead(norm, dropout, projection)."
            )
        whole = cls(head.norm, head.dropout, _wrap(head.projection, **options))
        whole.training = head.training
        return whole


def _wrap(layer: nn.Linear | LoRALinear, **options: Any) -> Projection:
    if isinstance(layer, LoRALinear):
        return VocabParallelLoRAProjection.wrap(layer, **options)
    return VocabParallelProjection.wrap(layer, **options)
