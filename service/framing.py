"""Frames over a socket, for code in an event loop. `Channel` is the same for code that waits."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, cast

import msgpack

from kerndex.service import wire

_PREFIX = wire.PREFIX.size
_COPIED_BELOW = 1 << 16


class Frames(asyncio.Protocol):
    def __init__(self, take: Callable[[Any, Any], None], most: tuple[float, float]) -> None:
        """`take` gets each frame's header and body. If it raises, or either is larger than `most`, all ends."""
        self._take, self._most = take, most
        self._pieces: list[bytes] = []
        self._held, self._needed = 0, _PREFIX
        self.arrivals = 0
        self._pack = msgpack.Packer().pack

    async def open(self, sock: socket.socket) -> None:
        """From here on, `ended` is done once the socket is closed. Its result is what `take` has raised, if it has."""
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Exception | None] = loop.create_future()
        self._fault: Exception | None = None
        await loop.connect_accepted_socket(lambda: self, sock)

    def send(self, header: Any, body: bytes | memoryview = b"") -> None:
        if not self.transport.is_closing():
            packed = self._pack(header)
            self.transport.writelines([wire.PREFIX.pack(len(packed), len(body)) + packed, body])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(self._fault)

    def eof_received(self) -> None:
        self.transport.abort()  # Closing would wait for what is unsent.

    def data_received(self, data: bytes) -> None:
        self.arrivals += 1
        if self._held:
            self._pieces.append(data)
            self._held += len(data)
            if self._held < self._needed:
                return
            data, self._pieces = b"".join(self._pieces), []
        try:
            rest = data[self._split(data) :]
        except Exception as error:
            self._fault = error
            self.transport.abort()
            return
        if held := len(rest):
            self._pieces = [rest]
        self._held = held

    def _split(self, data: bytes) -> int:
        """Returns where the first frame that is not whole starts."""
        start, self._needed = 0, _PREFIX
        while len(data) - start >= _PREFIX and not self.transport.is_closing():
            size, body_size = wire.PREFIX.unpack_from(data, start)
            if size > self._most[0] or body_size > self._most[1]:
                raise ValueError("a frame is too large")
            if (end := (body := start + _PREFIX + size) + body_size) > len(data):
                self._needed = end - start
                break
            whole = data if body_size < _COPIED_BELOW else memoryview(data)
            self._take(msgpack.unpackb(data[start + _PREFIX : body]), whole[body:end])
            start = end
        return start
