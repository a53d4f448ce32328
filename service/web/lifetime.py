"""Puts the parts that answer HTTP together under uvicorn, and takes them down in order."""

import asyncio
import socket
from functools import partial
from typing import Any, cast

import uvicorn

from kerndex.service.budget import Budget
from kerndex.service.holdings import Holdings
from kerndex.service.office.protocol import Office
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web.app import create_app
from kerndex.service.web.connection import keep_pace
from kerndex.service.web.front import Front
from kerndex.service.web.guard import Guard
from kerndex.service.web.shortcut import Shortcut
from kerndex.service.web.upgrade import Upgrade

_LAST_WORDS = 1.0
"""Seconds for the launches that a drain cuts short to be told so."""


def run(
    listener: socket.socket, holdings: Holdings, office: Office, limits: Limits, tally: Tally, budget: Budget
) -> None:
    guard = Guard(tally)
    front = Front(create_app(holdings, office, limits, tally), guard, holdings, office, limits, budget, tally)
    config = uvicorn.Config(
        front,
        loop="uvloop",
        http=cast(Any, partial(Shortcut, front, limits, tally)),
        ws=cast(Any, partial(Upgrade, office, guard)),
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=cast(int, limits.drain + _LAST_WORDS),
    )
    server = _Server(config, office, limits)
    tally.sockets = server.server_state.connections
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, office: Office, limits: Limits) -> None:
        super().__init__(config)
        self._office, self._limits = office, limits

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._office.start()
        self._watch = asyncio.create_task(keep_pace(self.server_state.connections, self._limits.slow))
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._office.stop(asyncio.create_task(super().shutdown(sockets)), lambda: self.force_exit)
        self._captured_signals.clear()  # uvicorn would raise them again, and make a clean stop look like a kill.
