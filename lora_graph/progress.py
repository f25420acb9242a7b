"""Progress bars: on a terminal for work that takes a while, and never in a pipe."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(label: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A tqdm bar on stderr, which leaves nothing behind. `options` are tqdm's."""
    return tqdm(items, label, **{"disable": None, "leave": False, "delay": 0.5, **options})
