"""Pauses Python's cycle collector while libraries load and a model is traced."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def collector_paused() -> Iterator[None]:
    """Those steps make millions of objects that stay, and each collection would walk them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        _age_imports()
        if was_enabled:
            gc.enable()


@cache
def _age_imports() -> None:
    """Move every object to the oldest generation, without a walk.

    Only once: Python seldom collects there, so each later export would leave its garbage behind.
    """
    if not gc.get_freeze_count():  # What the application has frozen must stay so.
        gc.freeze()
        gc.unfreeze()
