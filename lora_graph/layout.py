"""Which rank stores which rows of a vocabulary table."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from lora_graph.errors import InputError


def even_widths(size: int, ranks: int) -> tuple[int, ...]:
    """Deal `size` things over `ranks`; the first ranks take the remainder."""
    share, remainder = divmod(size, ranks)
    return tuple(share + (rank < remainder) for rank in range(ranks))


@dataclass(frozen=True, init=False)
class VocabLayout:
    """Rank r stores the `widths[r]` rows that follow rank r-1's.

    Rows from `vocab_size` on are padding, and a rank may hold nothing else.
    """

    widths: tuple[int, ...]
    vocab_size: int

    def __init__(self, widths: Sequence[int], vocab_size: int) -> None:
        if len(widths) == 0 or not all(isinstance(w, Integral) and w > 0 for w in widths):
            raise InputError(
                f"The layout {list(widths)} cannot work. Give each rank a whole number of "
                "rows, at least 1."
            )
        if not isinstance(vocab_size, Integral) or vocab_size < 1:
            raise InputError(f"The vocabulary size is {vocab_size}; it must be at least 1.")
        if sum(widths) < vocab_size:
            raise InputError(
                f"The layout {list(widths)} stores {sum(widths)} rows, but the vocabulary has "
                f"{vocab_size}. Widen a rank, or leave the layout out for an even split."
            )
        object.__setattr__(self, "widths", tuple(int(width) for width in widths))
        object.__setattr__(self, "vocab_size", int(vocab_size))

    @classmethod
    def even(cls, vocab_size: int, ranks: int) -> "VocabLayout":
        """Widths that differ by at most one; padded only if there are more ranks than rows."""
        if ranks < 1:
            raise InputError(f"The rank count is {ranks}; it must be at least 1.")
        return cls(even_widths(max(vocab_size, ranks), ranks), vocab_size)

    @property
    def ranks(self) -> int:
        return len(self.widths)

    @property
    def storage_size(self) -> int:
        return sum(self.widths)

    def stored(self, rank: int) -> range:
        """The rows that `rank` stores, padding included."""
        if not 0 <= rank < self.ranks:
            raise InputError(f"Rank {rank} is outside a layout of {self.ranks} ranks.")
        start = sum(self.widths[:rank])
        return range(start, start + self.widths[rank])

    def tokens(self, rank: int) -> range:
        """The token ids that `rank` holds: its first rows, without the padding."""
        rows = self.stored(rank)
        return range(rows.start, max(rows.start, min(rows.stop, self.vocab_size)))
