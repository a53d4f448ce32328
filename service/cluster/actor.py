"""What Ray runs for each CPU or GPU that a server takes: the usual supervisor, reached over a socket."""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from contextlib import closing
from importlib.metadata import version
from typing import Any

import ray

from kerndex.formats.errors import Error, Unreachable
from kerndex.formats.keys import split_backend
from kerndex.service import wire
from kerndex.service.cluster.door import TICKET_SECONDS, Arrival, Door
from kerndex.service.cluster.supply import ServerSupply
from kerndex.service.logs import forwarding
from kerndex.service.peer import Peer
from kerndex.service.responses import turn_away
from kerndex.service.settings import Limits, Settings
from kerndex.service.supervision.crew import Crew
from kerndex.service.supervision.supervisor import Supervisor


class KerndexActor:
    """Ray carries only `invite`. Launches would pay several times their own cost for its calls."""

    def __init__(self) -> None:
        self._door: Door | None = None
        self._session: asyncio.Task[None] | None = None

    async def invite(self, kind: str, terms: dict[str, Any]) -> dict[str, Any]:
        """End the session that it has, if any, and expect the server for a new one."""
        if self._session:
            self._session.cancel()
            await asyncio.wait([self._session])
        door = self._door = self._door or Door(ray.util.get_node_ip_address())
        node, (ticket, arrival) = ray.get_runtime_context().get_node_id(), door.issue()
        self._session = asyncio.create_task(_Session(door, kind, node).run(arrival, terms))
        return {"node": node, "address": door.address, "ticket": ticket, "version": version("kerndex")}


class _Session:
    """Its workers end with it."""

    def __init__(self, door: Door, kind: str, node: str) -> None:
        self._door, self._kind, self._node = door, kind, node
        self._arrivals: dict[str, Awaitable[Arrival | None]] = {}

    async def run(self, arrival: Awaitable[Arrival | None], terms: dict[str, Any]) -> None:
        if not (server := await arrival):
            return
        verbs = {"launch": self._launch, "issue": self._issue, "attend": self._attend, "drain": self._drain}
        self._server = Peer("the server", verbs)
        limits = Limits(**terms["limits"])  # Those that the operator has not set follow this node's memory.
        settings = Settings(limits, 1, terms["spares"] or 1, terms["confined"], terms["readable"], terms["passed"])
        site = self._site = Supervisor(ServerSupply(self._server), settings, [self._kind], self._node)
        verbs |= {"workers": site.workers, "measure": site.measure, "close": site.close}
        site.on_change = self._report
        watch = asyncio.create_task(site.keep_watch())
        try:
            await self._open(server[0])
            with closing(self._server), forwarding(terms["level"], self._log):
                await asyncio.shield(self._server.ended)
        finally:
            await site.close()
            watch.cancel()

    async def _open(self, sock: socket.socket) -> None:
        wire.keep_alive(sock)
        sock.send(wire.WELCOME)
        await self._server.open(sock)

    def _crew(self, backend: str) -> Crew:
        return self._site.posts(*split_backend(backend))[0]

    async def _launch(self, backend: str, *launch: Any) -> bytes:
        return await self._crew(backend).launch(*launch)

    async def _issue(self) -> str:
        ticket, self._arrivals[ticket] = self._door.issue()
        asyncio.get_running_loop().call_later(TICKET_SECONDS, self._arrivals.pop, ticket, None)
        return ticket

    async def _attend(self, ticket: str, backend: str, deadline: float) -> None:
        if ticket not in self._arrivals or not (arrival := await self._arrivals.pop(ticket)):
            raise Unreachable("nobody came with the ticket")
        with arrival[0] as client:
            try:
                await self._crew(backend).attend(client, deadline, arrival[1])
            except Error as error:
                turn_away(client, error)

    async def _drain(self) -> None:
        self._site.drain()

    def _report(self) -> None:
        for crew in self._site.crews.values():
            self._server.tell("report", crew.backend, crew.has_started, crew.failure and crew.failure.to_problem())

    def _log(self, level: int, event: str, fields: dict[str, Any]) -> None:
        if not self._server.is_behind or level >= logging.WARNING:
            self._server.tell("log", level, event, fields)
