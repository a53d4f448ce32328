"""Completes a connection's handshake, hands the socket itself to a worker, and explains that worker's end."""

import asyncio
import contextlib
import select
import socket

from kerndex.formats.errors import Error, Unreachable
from kerndex.service import status, wire
from kerndex.service.responses import Answer, say
from kerndex.service.supervision.process import WorkerProcess

_FAREWELL_SECONDS, _QUIET_SECONDS = 10.0, 1.0


async def hand_over(client: socket.socket, worker: WorkerProcess, deadline: float, key: bytes, node: str) -> None:
    """`node` is a cluster's, if the worker is on one."""
    headers = [
        (b"connection", b"Upgrade"),
        (b"upgrade", b"websocket"),
        (b"sec-websocket-accept", wire.accept_key(key).encode()),
        (b"sec-websocket-protocol", wire.PROTOCOL.encode()),
        *[(b"kerndex-node", node.encode())] * bool(node),
    ]
    say(client, Answer(101, headers))
    await _take_leave(client, worker, await _attend(client, worker, deadline))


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
            while await asyncio.wait_for(loop.sock_recv(client, 1 << 18), _QUIET_SECONDS):
                await asyncio.sleep(0)
