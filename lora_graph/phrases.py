"""Pieces of the messages that reach users."""

from collections.abc import Iterable


def summary(error: BaseException) -> str:
    """A library's error, short enough to stand inside one of our messages."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 300 else f"{text[:300]}..."


def some(names: Iterable[str]) -> str:
    """The first few of `names`."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
