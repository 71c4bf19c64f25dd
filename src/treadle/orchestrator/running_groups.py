"""Runs the groups that the dispatcher starts, and hands them over in the order that it chooses."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from treadle.core.episode import Episode
from treadle.orchestrator.dispatch import Demand, Dispatcher
from treadle.orchestrator.ledger import Ticket
from treadle.orchestrator.sources import Source

_RECONSIDER_SECONDS = 0.05


class RunningGroups:
    """Groups start only inside these calls, so none starts during an eval or a checkpoint. Running ones go on."""

    def __init__(self, dispatcher: Dispatcher, sources: Mapping[str, Source]) -> None:
        self._dispatcher = dispatcher
        self._sources = sources
        self._running: dict[int, asyncio.Task[list[Episode]]] = {}
        self._news = asyncio.Event()
        self._error: BaseException | None = None

    def top_up(self, demand: Demand, version: int) -> None:
        for ticket in self._dispatcher.start(demand, version, time.monotonic()):
            task = asyncio.create_task(self._sources[ticket.source].play(ticket))
            task.add_done_callback(partial(self._on_finish, ticket))
            self._running[ticket.number] = task

    async def next_group(self, demand: Demand) -> tuple[Ticket, list[Episode]] | None:
        """None once the batch is complete. Waits on the env servers, whose clients and episodes have deadlines."""
        while not self._dispatcher.is_complete(demand):
            if self._error:
                raise self._error
            self.top_up(demand, version=demand.step - 1)
            if ticket := self._dispatcher.take(demand, time.monotonic()):
                return ticket, self._running.pop(ticket.number).result()
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECONSIDER_SECONDS):
                    await self._news.wait()
        return None

    async def cancel(self) -> None:
        """The ledger keeps these groups as in flight, so a resumed run dispatches them again."""
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def _on_finish(self, ticket: Ticket, task: asyncio.Task[list[Episode]]) -> None:
        if not task.cancelled():
            self._error = self._error or task.exception()
            self._dispatcher.finish(ticket, time.monotonic())
            self._news.set()
