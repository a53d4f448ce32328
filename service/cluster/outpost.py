"""The server's side of its session with one actor."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from typing import Any

from kerndex.formats.errors import Error, Unreachable
from kerndex.registry.remote.routes import bracketed
from kerndex.service import wire
from kerndex.service.cluster import door
from kerndex.service.cluster.relay import relaying
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log, note_damage
from kerndex.service.peer import Peer
from kerndex.service.posts import Post
from kerndex.service.responses import Answer, say

_FLUSH_SECONDS = 30.0


class Outpost:
    def __init__(self, node: str, address: tuple[str, int], holdings: Holdings, is_direct: bool) -> None:
        self.node, self.address, self.is_direct, self._holdings = node, address, is_direct, holdings
        self.on_change: Callable[[], None] = lambda: None
        self._posts: dict[str, Post] = {}
        verbs = {"variants": self._variants, "withheld": self._withheld, "stored": self._stored}
        self.peer = Peer(f"its actor on the node {node}", verbs | {"report": self._report, "log": self._log})

    async def open(self, ticket: str) -> None:
        with contextlib.ExitStack() as failing:
            sock = failing.enter_context(await door.knock(*self.address, ticket))
            try:
                first = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(sock, 1), door.TICKET_SECONDS)
            except OSError:
                first = b""
            if first != wire.WELCOME:
                raise Unreachable(f"the node {self.node} did not take its own ticket")
            await self.peer.open(sock)
            failing.pop_all()

    def post(self, backend: str) -> Post:
        if backend not in self._posts:
            self._posts[backend] = _Post(backend, self)
        return self._posts[backend]

    async def _variants(self, target: str, version: int | None) -> list[Any]:
        return [each.record for each in self._holdings.source.variants(target, version)]

    async def _withheld(self, target: str, version: int) -> list[Any]:
        return [each.record for each in self._holdings.source.withheld(target, version)]

    async def _stored(self, *named: Any) -> memoryview:
        try:
            return self._holdings.by_digest(*named).stored()
        except Error as error:
            note_damage(error)
            raise

    async def _report(self, backend: str, has_started: bool, failure: dict[str, Any] | None) -> None:
        post = self.post(backend)
        post.has_started, post.failure = has_started, Error.from_problem(failure) if failure else None
        self.on_change()

    async def _log(self, level: int, event: str, fields: dict[str, Any]) -> None:
        log(level, event, **fields, node=self.node)


class _Post(Post):
    def __init__(self, backend: str, outpost: Outpost) -> None:
        super().__init__(backend, 1)
        self._outpost, self._peer = outpost, outpost.peer

    async def launch(self, deadline: float, request: list[Any], waited: float, body: bytes | memoryview) -> bytes:
        answer: bytes = await self._peer.call("launch", self.backend, deadline, request, waited, body)
        return answer

    async def attend(self, client: socket.socket, deadline: float, key: bytes) -> None:
        ticket, (host, port) = await self._peer.call("issue"), self._outpost.address
        if self._outpost.is_direct:
            location = f"http://{bracketed(host)}:{port}{door.path(ticket)}".encode()
            headers = {b"location": location, b"content-length": b"0", b"cache-control": b"no-store"}
            say(client, Answer(307, [*headers.items(), (b"connection", b"close")]))
            client.close()
            await self._attended(ticket, deadline)
            return
        with await door.knock(host, port, ticket, key) as node:
            async with relaying(client, node) as flush:
                if await self._attended(ticket, deadline):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(flush(), _FLUSH_SECONDS)

    async def _attended(self, ticket: str, deadline: float) -> bool:
        """Whether the node saw the connection to its end."""
        try:
            await self._peer.call("attend", ticket, self.backend, deadline)
        except Error as error:
            log(logging.WARNING, "connection_lost", backend=self.backend, node=self._outpost.node, cause=str(error))
            return False
        return True
