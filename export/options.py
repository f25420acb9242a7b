"""Refuses options that cannot work, before anything is loaded. Imports no torch."""

from collections.abc import Sequence
from numbers import Integral

from lora_graph.errors import InputError
from lora_graph.layout import VocabLayout
from lora_graph.manifest.bundle import PRECISIONS, TARGETS

MOST_RANKS = 256

Layout = VocabLayout | Sequence[int] | None


def check_options(
    ranks: int, precision: str, target: str, vocab_layout: Layout
) -> tuple[int, ...] | None:
    """Returns the layout's widths."""
    if isinstance(ranks, bool) or not isinstance(ranks, Integral) or not 1 <= ranks <= MOST_RANKS:
        raise InputError(
            f"The rank count is {ranks!r}. Give a whole number from 1 to {MOST_RANKS}."
        )
    if precision not in PRECISIONS:
        raise InputError(
            f"There is no precision {precision!r}. Use one of {', '.join(PRECISIONS)}."
        )
    if target not in TARGETS:
        raise InputError(f"There is no target {target!r}. Use one of {', '.join(TARGETS)}.")
    if vocab_layout is None:
        return None
    layout = vocab_layout if isinstance(vocab_layout, VocabLayout) else VocabLayout(vocab_layout, 1)
    if layout.ranks != ranks:
        raise InputError(
            f"The layout {list(layout.widths)} is for {layout.ranks} ranks, and the export is for "
            f"{ranks}. Give one width for each rank."
        )
    return layout.widths
