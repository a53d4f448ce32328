"""GET /v1/connect: completes the handshake, and hands the socket itself to a worker."""

import asyncio
import contextlib
import os
import socket
from typing import Any, cast
from urllib.parse import parse_qsl

import httptools

from kerndex.formats.errors import ArgumentMismatch, Error, NotFound
from kerndex.service import wire
from kerndex.service.guard import Guard
from kerndex.service.responses import Answer, problem
from kerndex.service.supervisor import Supervisor

_attending: set[asyncio.Task[None]] = set()


class Upgrade(asyncio.Protocol):
    """Takes the place of uvicorn's WebSocket protocol. It gets every upgrade, on any path, unseen by the app."""

    def __init__(self, supervisor: Supervisor, guard: Guard, **from_uvicorn: Any) -> None:
        self._supervisor, self._guard = supervisor, guard
        self._url, self._headers = b"", dict[bytes, bytes]()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def data_received(self, data: bytes) -> None:
        """Called once, by uvicorn, with the whole request."""
        with contextlib.suppress(httptools.HttpParserUpgrade, httptools.HttpParserError):
            httptools.HttpRequestParser(self).feed_data(data)
        client = socket.socket(fileno=os.dup(self._transport.get_extra_info("socket").fileno()))
        client.setblocking(False)
        self._transport.abort()
        task = asyncio.get_running_loop().create_task(self._hand_over(client))
        _attending.add(task)
        task.add_done_callback(_attending.discard)

    async def _hand_over(self, client: socket.socket) -> None:
        with client:
            try:
                backend, deadline = self._read_request()
                worker = await self._supervisor.crew(backend).fresh()
            except Error as error:
                _write(client, problem(error, (b"connection", b"close")))
                return
            headers = [
                (b"connection", b"Upgrade"),
                (b"upgrade", b"websocket"),
                (b"sec-websocket-accept", wire.accept_key(self._headers[b"sec-websocket-key"]).encode()),
                (b"sec-websocket-protocol", wire.PROTOCOL.encode()),
            ]
            _write(client, Answer(101, headers))
            await worker.attend(client, deadline)

    def _read_request(self) -> tuple[str, float]:
        path, _, query = self._url.decode("latin-1").partition("?")
        self._guard.check(path, self._headers)
        if path != "/v1/connect":
            raise NotFound("only /v1/connect upgrades")
        offered = [name.strip() for name in self._headers.get(b"sec-websocket-protocol", b"").split(b",")]
        if wire.PROTOCOL.encode() not in offered or b"sec-websocket-key" not in self._headers:
            raise ArgumentMismatch(f"the upgrade needs a Sec-WebSocket-Key, and the protocol {wire.PROTOCOL}")
        options = dict(parse_qsl(query))
        return options.get("backend", ""), wire.check_deadline(options.get("deadline", wire.DEFAULT_DEADLINE))


def _write(client: socket.socket, answer: Answer) -> None:
    # It fits the buffer of a socket that has sent nothing yet. A client that has left is noticed later.
    with contextlib.suppress(OSError):
        client.send(answer.whole())
