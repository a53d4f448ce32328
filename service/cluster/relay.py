"""Carries a connection between its client and its node, so that the client needs only the server's port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import cast

from kerndex.service import wire


@asynccontextmanager
async def relaying(client: socket.socket, node: socket.socket) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Gives what waits until the client has been sent all that the node says. It takes over both sockets."""
    near, far = _End(), _End()
    near.other, far.other = far, near

    async def flush() -> None:
        await far.has_ended.wait()
        cast(asyncio.Transport, near.transport).close()
        await near.is_closed.wait()

    try:
        for end, sock in ((near, client), (far, node)):
            wire.keep_alive(sock)
            await asyncio.get_running_loop().connect_accepted_socket(lambda end=end: end, sock.dup())  # type: ignore[misc]
            sock.close()
        yield flush
    finally:
        for end in (near, far):
            if end.transport:
                end.transport.abort()


class _End(asyncio.Protocol):
    other: "_End"

    def __init__(self) -> None:
        self.transport: asyncio.Transport | None = None
        self.has_ended, self.is_closed = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # A client says nothing before its 101, which can come only once both ends are there.
        if (onward := self.other.transport) and not onward.is_closing():
            onward.write(data)

    def eof_received(self) -> bool:
        """One direction may end before the other: a worker's farewell must not be lost to a reset."""
        self.has_ended.set()
        if self.other.has_ended.is_set() or not (onward := self.other.transport) or onward.is_closing():
            return False
        onward.write_eof()
        return True

    def pause_writing(self) -> None:
        if (source := self.other.transport) and not source.is_closing():
            source.pause_reading()

    def resume_writing(self) -> None:
        if (source := self.other.transport) and not source.is_closing():
            source.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self.other.transport:
            self.other.transport.close()
        self.has_ended.set()
        self.is_closed.set()
