"""Stand-ins for the parts of a transformers model that cannot be traced as they are written."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def standing_in(module: nn.Module, unpadded: bool) -> Iterator[None]:
    yield
