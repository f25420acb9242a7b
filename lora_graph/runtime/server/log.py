"""The server's log. Nothing that a client wrote goes in, and writing it never holds up a reply."""

import json
import logging
import os
import queue
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from lora_graph.errors import RankError

_BACKLOG = 10_000  # lines; past it they are dropped, as when nobody reads the pipe

_logger = logging.getLogger("lora_graph.server")


def record(event: str, **fields: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    _logger.info(json.dumps({"time": now, "event": event, **fields}))


def record_failure(error: BaseException, **fields: Any) -> None:
    """An unexpected exception's message may quote a prompt, so only its type and place go in."""
    frames = [f"{x.filename}:{x.lineno}" for x in traceback.extract_tb(error.__traceback__)]
    cause = str(error) if isinstance(error, RankError) else type(error).__name__
    record("failure", **fields, cause=cause, traceback=frames)


@contextmanager
def to_stderr() -> Iterator[None]:
    handler = _Writer()
    levels = {_logger: logging.INFO, logging.getLogger("uvicorn.error"): logging.ERROR}
    levels[logging.getLogger("python_multipart")] = logging.CRITICAL  # It quotes a bad form.
    for logger, level in levels.items():
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield
    finally:
        for logger in levels:
            logger.removeHandler(handler)
        handler.finish()


class _Writer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(self.format(record) + "\n")

    def finish(self) -> None:
        self._lines.put("")
        self._thread.join(2)

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a blocked thread would hold as Python exits.
        while line := self._lines.get():
            with suppress(OSError):
                os.write(2, line.encode(errors="replace"))
