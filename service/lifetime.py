"""Puts the parts of a server together under uvicorn, and takes them down in order."""

import asyncio
import contextlib
import logging
import socket
import sys
from functools import partial
from typing import Any, cast

import uvicorn

from kerndex.service.app import create_app
from kerndex.service.connection import keep_pace
from kerndex.service.downloads import Downloads
from kerndex.service.front import Front
from kerndex.service.guard import Guard
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.metrics import Metrics
from kerndex.service.settings import Limits
from kerndex.service.shortcut import Shortcut
from kerndex.service.supervisor import Supervisor
from kerndex.service.upgrade import Upgrade

_LAST_WORDS = 1.0
"""Seconds for the launches that a drain cuts short to be told so."""
_TURN = 0.0002
"""While a thread verifies a file, each request waits for the GIL several times. Python's default is 5 ms a time."""


def run(
    listener: socket.socket, holdings: Holdings, supervisor: Supervisor, limits: Limits, token: str, publish_token: str
) -> None:
    sys.setswitchinterval(_TURN)
    tally, budget = supervisor.tally, supervisor.budget
    guard = Guard(token, publish_token, tally)
    metrics = Metrics(supervisor, holdings, lambda: len(server.server_state.connections))
    app = create_app(holdings, supervisor, limits, metrics)
    front = Front(app, guard, Downloads(holdings, private=bool(token)), budget, tally)
    config = uvicorn.Config(
        front,
        loop="uvloop",
        http=cast(Any, partial(Shortcut, front, limits, tally)),
        ws=cast(Any, partial(Upgrade, supervisor, guard)),
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=cast(int, limits.slow),
        timeout_graceful_shutdown=cast(int, limits.drain + _LAST_WORDS),
    )
    server: _Server = _Server(config, holdings, supervisor, limits)
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, holdings: Holdings, supervisor: Supervisor, limits: Limits) -> None:
        super().__init__(config)
        self._holdings, self._supervisor, self._limits = holdings, supervisor, limits

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._watches = [
            asyncio.create_task(self._supervisor.keep_watch()),
            asyncio.create_task(self._holdings.keep_watch()),
            asyncio.create_task(keep_pace(self.server_state.connections, self._limits.slow)),
        ]
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log(logging.INFO, "draining", seconds=self._limits.drain)
        self._supervisor.is_draining = True
        requests = asyncio.create_task(super().shutdown(sockets))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.drain):
                while not self.force_exit and (self._supervisor.has_connections or not requests.done()):
                    await asyncio.sleep(0.02)
        self._holdings.close()
        await self._supervisor.close()
        await requests
        await asyncio.sleep(0.02)  # For the connections that were cut short to be told so.
        self._captured_signals.clear()  # uvicorn would raise them again, and make a clean stop look like a kill.
