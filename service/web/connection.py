"""An HTTP connection: uvicorn's protocol, with limits on how many there are and on how slow each may be."""

import asyncio
import socket
import struct
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from kerndex.formats.errors import ArgumentMismatch, Error, LimitExceeded, Overloaded
from kerndex.registry.remote.routes import is_loopback
from kerndex.service import wire
from kerndex.service.responses import problem
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally

PROGRESS = 32 << 10
"""The bytes that a client must send or take in each `slow` seconds, unless it finishes a request."""
_TCP_INFO = struct.Struct("=B119xQ")
"""Linux's: the state, and the bytes acknowledged. The socket's own buffer hides a reader's progress for megabytes."""
_ESTABLISHED = 1
_LOCAL_QUEUE = 256 << 10
_LINGER, _MOST_LINGERING = 1.0, 128

_lingering: set["Connection"] = set()


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Limits, tally: Tally, **from_uvicorn: Any) -> None:
        super().__init__(**from_uvicorn)
        self._limits, self._tally = limits, tally
        self._received = self._heads = 0
        self._digested = 0
        """`_received` when the parser last finished a head or passed on some body."""
        self._mark: tuple[float, int, int] | None = None
        self._is_refused = False
        self._answering: RequestResponseCycle | None = None
        self.on_loss: Callable[[], object] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {**self.app_state, "connection": self}
        if len(self.connections) > (most := self._limits.sockets):
            self._refuse("sockets", Overloaded(f"too many sockets are open; {wire.limit('sockets', most)}"))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._answering:
            self._answering.disconnected = True  # uvicorn tells only the last of pipelined requests.
        self.app_state = {}
        _lingering.discard(self)
        if self.on_loss:
            self.on_loss()

    def data_received(self, data: bytes) -> None:
        # The parser keeps an unfinished header whole, however long it grows. Feed it no more than one may take.
        while data and not self._is_refused and self.transport.get_protocol() is self:
            room = self._limits.head - (self._received - self._digested)
            if room <= 0:
                error = LimitExceeded(f"the request's head is too long; {wire.limit('head', self._limits.head)}")
                self._refuse("head", error.with_status(431))
                return
            piece, data = data[:room], data[room:]
            self._received += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserError:
                self.send_400_response("")
            except httptools.HttpParserUpgrade as upgrade:
                if self._is_declined():
                    data = self._without_upgrade() + piece[upgrade.args[0] :] + data
                elif self._should_upgrade():
                    self.handle_websocket_upgrade()

    def on_headers_complete(self) -> None:
        self.note_head()
        if not self._is_declined():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_declined():
            super().on_message_complete()

    def _is_declined(self) -> bool:
        """An offer of another protocol, such as Java's and curl's of HTTP/2. The parser would skip its body."""
        return self.parser.should_upgrade() and not self._should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _without_upgrade(self) -> bytes:
        start = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([start, *(b": ".join(each) for each in self.headers if each[0] != b"upgrade"), b"\r\n"])

    def note_head(self) -> None:
        self._digested = self._received
        self._heads += 1

    def note_body(self) -> None:
        self._digested = self._received

    def on_body(self, body: bytes) -> None:
        self.note_body()
        if self.cycle:
            super().on_body(body)

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()  # Without uvicorn's timer for an idle socket, which `check_pace` sees to.

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def handle_websocket_upgrade(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.send_400_response("")  # The socket would be taken from under the answer that is on its way.
        else:
            super().handle_websocket_upgrade()

    def send_400_response(self, msg: str) -> None:
        self._refuse("malformed", ArgumentMismatch("the request is not valid HTTP/1.1").with_status(400))

    def cancel_on_loss(self) -> None:
        """Until `on_loss` is None again, this task is cancelled if the client hangs up."""
        if self.transport.is_closing():
            raise asyncio.CancelledError
        self.on_loss = asyncio.current_task().cancel  # type: ignore[union-attr]
        if not self.pipeline:
            self.flow.resume_reading()  # The end of a long body may have paused it, and then no hang-up is seen.

    def expect_long_answer(self) -> None:
        """To a client or proxy on this machine, a short queue is still in the processor's cache when it is read."""
        if self.client and is_loopback(self.client[0]) and not self.transport.is_closing():
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOCAL_QUEUE)

    def check_pace(self, now: float) -> None:
        """Close the connection if the server has waited on its client for too long."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_serving = self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete)
        if self.pipeline and self.on_loss and self._tcp_info()[0] != _ESTABLISHED:
            self.transport.abort()  # Nothing is read while a request waits its turn, so no hang-up shows otherwise.
        if is_serving and not unsent:
            self._mark = None
            return
        moved = self._received + self._tcp_info()[1]
        if not self._mark or self._heads != self._mark[1] or moved - self._mark[2] >= PROGRESS:
            self._mark = now, self._heads, moved
        elif now - self._mark[0] > (slow := self._limits.slow):
            if self._received == self._digested and not unsent and (not cycle or not cycle.more_body):
                self.transport.close()  # Merely idle. An answer could be taken for that to its next request.
            else:
                self._refuse(
                    "slow", LimitExceeded(f"the client is too slow; {wire.limit('slow', slow)}").with_status(408)
                )

    def _tcp_info(self) -> tuple[int, ...]:
        try:
            sock = self.transport.get_extra_info("socket")
            return _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        except (OSError, AttributeError, struct.error):
            return _ESTABLISHED, 0

    def _refuse(self, cause: str, error: Error) -> None:
        if self._is_refused:
            return
        self._is_refused = True
        self._tally.refused(cause, client=self.client and self.client[0])
        self.connections.discard(self)
        cycle = self.cycle
        is_answering = self.pipeline or (cycle and cycle.response_started and not cycle.response_complete)
        if is_answering or self.transport.get_write_buffer_size() or self.transport.is_closing():
            self.transport.abort()
            return
        if cycle:
            cycle.disconnected = True
        self.transport.write(problem(error, (b"connection", b"close")).whole())
        if len(_lingering) >= _MOST_LINGERING:
            self.transport.close()
            return
        # Closing with bytes unread would reset the connection, and the answer might be lost.
        _lingering.add(self)
        self.transport.write_eof()
        self.loop.call_later(_LINGER, self.transport.abort)


async def keep_pace(connections: set[Any], slow: float) -> None:
    while True:
        await asyncio.sleep(min(slow / 4, 1))
        now = asyncio.get_running_loop().time()
        for connection in list(connections):
            connection.check_pace(now)
