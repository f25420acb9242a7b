"""A step as plain data: what the scheduler gives, and the runner takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lora_graph.manifest.graphs import Decoder
from lora_graph.runtime.cache.memory import Memory
from lora_graph.runtime.execute.factors import Adapter


@dataclass
class Row:
    """One sequence's part in a step."""

    past: int  # the tokens that its states already hold
    tokens: list[int]
    wanted: Sequence[int]  # the places among `tokens` whose outputs to compute
    adapter: Adapter | None = None
    memory: Memory | None = None  # of an encoder-decoder


@dataclass
class Step:
    """Advances adjacent rows of a pool."""

    rows: Sequence[Row]
    first_row: int = 0


def runs_together(decoder: Decoder, rows: Sequence[Row], widest: int | None = None) -> bool:
    """Whether one run can take these rows. See `Decoder.chunks_together` and `Gpu.widest_step`."""
    if decoder.chunks_together:
        return True
    width = max(len(row.tokens) for row in rows)
    if widest and width > widest:
        return False
    return len(rows) == 1 or width == 1 or not any(row.past for row in rows)
