"""The server's handle on one worker process: starts it, answers its questions, and ends it when overdue."""

import asyncio
import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from time import monotonic
from typing import Any

import msgpack

from kerndex.formats.errors import DeadlineExceeded, Error, KernelCrashed, NotFound, Unavailable
from kerndex.registry.source import Source
from kerndex.service import status, wire

_START_SECONDS = 120.0
_FAREWELL_SECONDS = 10.0
_SOONEST_CHECK = 0.005


class WorkerProcess:
    """Its `state` is "starting", "idle", "busy" (with an HTTP launch), "connected" or "ended"."""

    def __init__(self, backend: str, source: Source) -> None:
        """Needs no event loop, so the process can be starting while the server still is."""
        self.backend, self.device, self.state = backend, "", "starting"
        self._source = source
        self._control, control = socket.socketpair()
        self._door, door = socket.socketpair()
        page = status.create_page()
        try:
            self._status = status.map_page(page)
            descriptors = (control.fileno(), door.fileno(), page)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kerndex.service.worker", backend, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if not name.startswith("KERNDEX_")},
                start_new_session=True,
            )
        finally:
            control.close()
            door.close()
            os.close(page)
        self.pid = self._process.pid
        self._cause: Error | None = None
        self._watch: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        """Wait until it can launch. From here on, `ended` is a task that gives the cause of its end."""
        loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[tuple[Any, bytes]] = loop.create_future()
        self.ended = asyncio.create_task(self._listen())
        self._watch = loop.call_later(_START_SECONDS, self.kill, Unavailable("the worker took too long to start"))
        try:
            self.device, _ = await self._answer()
        except Error:
            self.kill()
            raise

    async def launch(self, deadline: float, request: list[Any], body: bytes) -> bytes:
        self._begin("busy", deadline)
        self._reply = asyncio.get_running_loop().create_future()
        self._send(["launch", deadline, *request], body)
        return (await self._answer())[1]

    async def attend(self, client: socket.socket, deadline: float) -> None:
        """Hand over a client. The server keeps its own end only to see a hang-up, and to explain a death."""
        loop = asyncio.get_running_loop()
        self._begin("connected", deadline)
        with client, select.epoll() as hangups:
            with contextlib.suppress(OSError):
                socket.send_fds(self._door, [b"."], [client.fileno()])
            self._send(["connect", deadline])
            # A plain reader would wake the server for every launch.
            hangups.register(client, select.EPOLLRDHUP | select.EPOLLONESHOT)

            def hung_up() -> None:
                hangups.poll(0)
                self.kill()

            loop.add_reader(hangups.fileno(), hung_up)
            try:
                cause = await asyncio.shield(self.ended)
            finally:
                loop.remove_reader(hangups.fileno())
            with contextlib.suppress(OSError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    if not self._status[status.REPLYING]:
                        launched = int(self._status[status.LAUNCHED])
                        await loop.sock_sendall(client, wire.frame([cause.to_problem(), launched, None]))
                    # Closing with bytes unread would reset the connection, and the explanation be lost.
                    client.shutdown(socket.SHUT_WR)
                    while await loop.sock_recv(client, 1 << 20):
                        pass

    def kill(self, cause: Error | None = None) -> None:
        self._cause = self._cause or cause
        if self.state != "ended":
            self.state = "ended"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def _begin(self, state: str, deadline: float) -> None:
        self.state = state
        self._check_deadline(deadline)

    def _check_deadline(self, deadline: float) -> None:
        """Whatever starts after now expires later than `deadline` from now, so there is no need to poll."""
        expires, now = self._status[status.EXPIRES], monotonic()
        if 0 < expires <= now:
            self.kill(DeadlineExceeded(f"the launch ran past its deadline of {deadline:g} s, and was stopped"))
            return
        wait = min(expires - now, deadline) if expires else deadline
        self._watch = asyncio.get_running_loop().call_later(max(wait, _SOONEST_CHECK), self._check_deadline, deadline)

    async def _answer(self) -> tuple[Any, bytes]:
        try:
            return await self._reply
        except (KernelCrashed, asyncio.CancelledError):
            self.kill()
            raise
        finally:
            if self._watch:
                self._watch.cancel()
            if self.state in ("starting", "busy"):
                self.state = "idle"

    async def _listen(self) -> Error:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._control, limit=1 << 22)
        try:
            while True:
                size, body_size = wire.PREFIX.unpack(await reader.readexactly(wire.PREFIX.size))
                verb, *operands = msgpack.unpackb(await reader.readexactly(size))
                body = await reader.readexactly(body_size)
                if verb != "done":
                    self._look_up(verb, operands)
                elif not self._reply.done():
                    problem, result = operands
                    if problem:
                        self._reply.set_exception(Error.from_problem(problem))
                    else:
                        self._reply.set_result((result, body))
        except (EOFError, OSError, ValueError, TypeError):
            pass
        # Until it is waited for, its id cannot go to another process, so this reaches only what it started.
        self.kill()
        if self._watch:
            self._watch.cancel()
        self._writer.close()
        self._door.close()
        code = await asyncio.to_thread(self._process.wait)
        cause = self._cause or KernelCrashed(_explain_exit(code))
        if not self._reply.done():
            self._reply.set_exception(cause)
        return cause

    def _look_up(self, verb: str, operands: list[Any]) -> None:
        try:
            if verb == "payload":
                self._send([None, None], self._source.get(*operands).payload)
                return
            try:
                self._send([None, [artifact.record for artifact in self._source.artifacts(*operands)]])
            except NotFound:
                self._send([None, []])
        except Error as error:
            self._send([error.to_problem(), None])

    def _send(self, header: Any, body: bytes | memoryview = b"") -> None:
        if not self._writer.is_closing():
            self._writer.writelines([wire.frame(header, len(body)), body])


def _explain_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.Signals._value2member_map_ else f"signal {-code}"
    return f"the worker was killed by {name} ({signal.strsignal(-code)})"
