"""All that a server has only once, however many processes answer HTTP: its workers, and the say over its registry."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from kerndex.formats.errors import Error, Overloaded
from kerndex.registry.files import Draft
from kerndex.service import metrics
from kerndex.service.budget import Budget
from kerndex.service.logs import log, report_failure
from kerndex.service.office.dispatcher import Dispatcher
from kerndex.service.office.keeper import Keeper
from kerndex.service.posts import Site
from kerndex.service.responses import turn_away
from kerndex.service.settings import Limits
from kerndex.service.tally import Row, Tally, rows


class HeadOffice:
    def __init__(self, keeper: Keeper, site: Site, limits: Limits, tally: Tally, budget: Budget) -> None:
        self._keeper, self._site, self._limits, self._tally, self._budget = keeper, site, limits, tally, budget
        self._dispatcher = Dispatcher(site, limits, tally, budget)
        self.measured: list[Callable[[], Awaitable[list[Row]]]] = [tally.measure, site.measure]
        self._tasks: set[asyncio.Task[None]] = set()

    def launch(self, backend: str, deadline: float, request: list[Any], body: bytes | memoryview) -> Awaitable[bytes]:
        return self._dispatcher.launch(backend, deadline, [*request, self._keeper.holdings.generation], body)

    def connect(self, client: socket.socket, backend: str, deadline: float, key: bytes) -> None:
        async def attend() -> None:
            with client:
                try:
                    await self._dispatcher.attend(client, backend, deadline, key)
                except Error as error:
                    turn_away(client, error, self._tally)

        self._tasks.add(task := asyncio.create_task(attend()))
        task.add_done_callback(self._tasks.discard)

    async def publish(self, draft: Draft, rebuilt: bool) -> dict[str, int]:
        return await self._keeper.publish(draft, rebuilt)

    async def refusal(self) -> str | None:
        return self._keeper.refusal

    async def workers(self) -> dict[str, Any]:
        sound = {kind: [post for post in posts if not post.failure] for kind, posts in self._site.backends().items()}
        capacity = {kind: sum(post.turns for post in posts) for kind, posts in sound.items()}
        return {"workers": await self._site.workers(), "capacity": capacity}

    async def readiness(self) -> dict[str, str]:
        is_ready, backends = self._dispatcher.readiness()
        if not is_ready:
            raise Overloaded("; ".join(f"{name}: {word}" for name, word in backends.items()))
        return backends

    async def metrics(self) -> bytes:
        parts = await asyncio.gather(*(measure() for measure in self.measured))
        started = (kind for kind, posts in self._site.backends().items() if any(post.has_started for post in posts))
        own = rows(
            queue_depth={kind: self._dispatcher.queued[kind] for kind in started},
            buffered_bytes={(): self._budget.held},
            reloads=self._keeper.reloads,
            stale={(): self._keeper.refusal is not None},
            ready={(): self._dispatcher.readiness()[0]},
        )
        return metrics.render(row for part in (own, *parts) for row in part)

    async def start(self) -> None:
        for part in (self._site, self._keeper):
            self._tasks.add(task := asyncio.create_task(part.keep_watch()))
            task.add_done_callback(report_failure)

    async def stop(self, requests: asyncio.Future[Any], is_forced: Callable[[], bool]) -> None:
        log(logging.INFO, "draining", seconds=self._limits.drain)
        self._dispatcher.is_draining = True
        self._site.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.drain):
                while not is_forced() and (self._dispatcher.connections.total() or not requests.done()):
                    await asyncio.sleep(0.02)
        self._keeper.close()
        await self._site.close()
        await requests
        await asyncio.sleep(0.02)  # For the connections that were cut short to be told so.
