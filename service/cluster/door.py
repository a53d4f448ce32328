"""An actor's port. It lets in only the holder of a ticket, and each ticket once."""

import asyncio
import contextlib
import re
import secrets
import socket
from collections.abc import Awaitable
from hashlib import sha256

from kerndex.formats.errors import Unauthorized, Unreachable
from kerndex.registry.remote.routes import family_of
from kerndex.service.responses import turn_away

TICKET_SECONDS = 10.0
_HEAD_SECONDS, _MAX_HEAD, _MAX_KNOCKING = 5.0, 8192, 256
_TICKET = re.compile(rb"GET /v1/connect\?ticket=([0-9a-f]+) HTTP/1\.1\r\n")
_KEY = re.compile(rb"\r\nsec-websocket-key: *(\S+)", re.IGNORECASE)

Arrival = tuple[socket.socket, bytes]
"""A socket whose request has been read, and its Sec-WebSocket-Key."""


def path(ticket: str) -> str:
    return f"/v1/connect?ticket={ticket}"


async def knock(host: str, port: int, ticket: str, key: bytes = b"-") -> socket.socket:
    """Send the request. The answer is left to be read."""
    loop, sock = asyncio.get_running_loop(), socket.socket(family_of(host))
    with contextlib.ExitStack() as failing:
        failing.enter_context(sock).setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            await asyncio.wait_for(loop.sock_connect(sock, (host, port)), TICKET_SECONDS)
            sock.send(b"GET %s HTTP/1.1\r\nSec-WebSocket-Key: %s\r\n\r\n" % (path(ticket).encode(), key))
        except OSError as error:
            cause = str(error) or "it does not answer"
            raise Unreachable(f"cannot reach the node at {host} port {port}: {cause}") from None
        failing.pop_all()
    return sock


class Door:
    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), family=family_of(host))
        self._listener.setblocking(False)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._expected: dict[bytes, asyncio.Future[Arrival]] = {}
        """By the ticket's digest, so that the time of a look-up tells nothing."""
        self._knocking: dict[asyncio.Task[None], None] = {}
        self._accepting = asyncio.create_task(self._accept())

    def issue(self) -> tuple[str, Awaitable[Arrival | None]]:
        """A ticket, and its holder's arrival; None if nobody has come in time."""
        ticket, arrival = secrets.token_hex(32), asyncio.get_running_loop().create_future()
        self._expected[digest := sha256(ticket.encode()).digest()] = arrival

        def expire() -> None:
            if self._expected.pop(digest, None) and not arrival.done():
                arrival.set_result(None)

        asyncio.get_running_loop().call_later(TICKET_SECONDS, expire)
        return ticket, arrival

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            # A ticket's holder speaks at once, so the oldest of those that have not can go.
            if len(self._knocking) >= _MAX_KNOCKING:
                (oldest := next(iter(self._knocking))).cancel()
                del self._knocking[oldest]
            self._knocking[task := asyncio.create_task(self._admit(client))] = None
            task.add_done_callback(lambda task: self._knocking.pop(task, None))
            await asyncio.sleep(0)

    async def _admit(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as refusing:
            refusing.enter_context(client)
            head = await asyncio.wait_for(_read_head(client), _HEAD_SECONDS)
            ticket, key = _TICKET.match(head), _KEY.search(head)
            arrival = self._expected.pop(sha256(ticket[1]).digest(), None) if ticket else None
            if not (arrival and not arrival.done()):
                turn_away(client, Unauthorized("this is a node's port, and takes only a fresh ticket from its server"))
                return
            arrival.set_result((client, key[1] if key else b""))
            refusing.pop_all()


async def _read_head(client: socket.socket) -> bytes:
    head = b""
    while b"\r\n\r\n" not in head:
        if len(head) >= _MAX_HEAD or not (more := await asyncio.get_running_loop().sock_recv(client, _MAX_HEAD)):
            return b""
        head += more
    return head
