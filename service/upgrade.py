"""GET /v1/connect: completes the handshake, and hands the socket itself to a worker."""

import asyncio
import contextlib
import os
import select
import socket
from typing import Any, cast
from urllib.parse import parse_qsl

import httptools

from kerndex.formats.errors import ArgumentMismatch, Error, NotFound, Overloaded, Unreachable
from kerndex.service import status, wire
from kerndex.service.guard import Guard
from kerndex.service.process import WorkerProcess
from kerndex.service.responses import Answer, problem
from kerndex.service.supervisor import Supervisor

_FAREWELL_SECONDS = 10.0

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
                crew = self._supervisor.crew(backend)
                with crew.connection():
                    worker = await crew.fresh()
                    _write(client, self._acceptance())
                    cause = await _attend(client, worker, deadline)
            except Error as error:
                self._supervisor.tally.refused(wire.limit_named(error))
                _write(client, problem(error, (b"connection", b"close")))
                return
            await _take_leave(client, worker, cause)

    def _acceptance(self) -> Answer:
        headers = [
            (b"connection", b"Upgrade"),
            (b"upgrade", b"websocket"),
            (b"sec-websocket-accept", wire.accept_key(self._headers[b"sec-websocket-key"]).encode()),
            (b"sec-websocket-protocol", wire.PROTOCOL.encode()),
        ]
        return Answer(101, headers)

    def _read_request(self) -> tuple[str, float]:
        path, _, query = self._url.decode("latin-1").partition("?")
        if refusal := self._guard.refusal(path, self._headers):
            raise refusal
        if self._supervisor.is_draining:
            raise Overloaded(wire.STOPPING)
        if path != "/v1/connect":
            raise NotFound("only /v1/connect upgrades")
        offered = [name.strip() for name in self._headers.get(b"sec-websocket-protocol", b"").split(b",")]
        if wire.PROTOCOL.encode() not in offered or b"sec-websocket-key" not in self._headers:
            raise ArgumentMismatch(f"the upgrade needs a Sec-WebSocket-Key, and the protocol {wire.PROTOCOL}")
        options = dict(parse_qsl(query))
        return options.get("backend", ""), wire.check_deadline(options.get("deadline", wire.DEFAULT_DEADLINE))


async def _attend(client: socket.socket, worker: WorkerProcess, deadline: float) -> Error:
    """The server keeps its own end only to see a hang-up, and to explain the worker's end."""
    loop = asyncio.get_running_loop()
    wire.keep_alive(client)
    worker.hand_over(client, deadline)
    with select.epoll() as hangups:
        # A plain reader would wake the server for every launch.
        hangups.register(client, select.EPOLLRDHUP | select.EPOLLONESHOT)

        def hung_up() -> None:
            hangups.poll(0)
            worker.kill("closed" if worker.page.slots[status.RESTING] else "hang_up", Unreachable("the client hung up"))

        loop.add_reader(hangups.fileno(), hung_up)
        try:
            return (await asyncio.shield(worker.ended)).error
        finally:
            loop.remove_reader(hangups.fileno())


async def _take_leave(client: socket.socket, worker: WorkerProcess, cause: Error) -> None:
    loop, slots = asyncio.get_running_loop(), worker.page.read()
    with contextlib.suppress(OSError, TimeoutError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            if not slots[status.REPLYING]:
                await loop.sock_sendall(client, wire.frame(wire.farewell(cause, int(slots[status.LAUNCHED]))))
            # Closing with bytes unread would reset the connection, and the explanation be lost.
            client.shutdown(socket.SHUT_WR)
            while await loop.sock_recv(client, 1 << 18):
                await asyncio.sleep(0)


def _write(client: socket.socket, answer: Answer) -> None:
    # It fits the buffer of a socket that has sent nothing yet. A client that has left is noticed later.
    with contextlib.suppress(OSError):
        client.send(answer.whole())
