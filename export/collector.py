"""Pauses Python's cycle collector while libraries load and a model is traced."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Those steps make millions of objects that stay, and each collection would walk them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This ages them without a walk, but thaws what is frozen.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
