"""An order on its way, as the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from lora_graph.runtime.execute.factors import Adapter
from lora_graph.runtime.server.service import Report


class Job:
    def __init__(self, take: Callable[[Any], object]) -> None:
        """`take` gets each item of news as it comes, however slowly the client reads."""
        self.adapter: Adapter | None = None
        self.done = False
        self._take, self._changed = take, asyncio.Event()
        self._error: BaseException | None = None

    def hear(self, report: Report) -> None:
        self.adapter, self.done, self._error = report.adapter, report.done, report.error
        for item in report.news:
            self._take(item)
        self._changed.set()

    async def started(self) -> None:
        await self._changed.wait()
        if self._error:
            raise self._error

    async def changes(self) -> AsyncIterator[None]:
        """Yields whenever `take` may have had news, the last time with the job done."""
        done = False
        while not done:
            await self.started()
            self._changed.clear()
            done = self.done
            yield

    async def finished(self) -> None:
        async for _ in self.changes():
            pass
