"""The client's connection to its worker: queues operations, sends them in frames, and takes the replies."""

import base64
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any
from urllib.parse import urlencode

from kerndex.formats.errors import DeadlineExceeded, Error, KernelCrashed, Unreachable
from kerndex.registry.endpoint import Endpoint
from kerndex.service import wire
from kerndex.service.channel import Channel

_OPERATIONS_PER_FRAME = 64
"""A batch leaves in pieces, so that the worker starts while the client is still making calls."""
_FRAMES_IN_FLIGHT = 64

Operation = Sequence[Any]


class Link:
    """Every frame gets one reply, in order. Outside a batch each is awaited; inside, only those that are needed."""

    def __init__(self, endpoint: Endpoint, backend: str, deadline: float) -> None:
        self.lock = threading.RLock()
        """A batch holds it from start to end."""
        self.freed: deque[int] = deque()
        """Handles to free with the next frame. Finalisers add to it, so it takes no lock."""
        self.batching = False
        self.launched = 0
        """The launches of the open batch that the worker has answered for."""
        self._endpoint, self._deadline = endpoint, deadline
        self._path = f"/v1/connect?{urlencode({'backend': backend, 'deadline': deadline})}"
        self._queue: list[Operation] = []
        self._awaited: deque[list[Operation]] = deque()
        """The frames in flight. Only the last can have a body in its reply, so the others' fit any socket."""
        self._closed = False
        self._channel: Channel | None = None
        self._connect()
        _links.add(self)

    def launch(self, name: str, *values: Any) -> None:
        """A launch that moves no arrays."""
        with self.lock:
            self._queue.append(("launch", name, values))
            if not self.batching or len(self._queue) >= _OPERATIONS_PER_FRAME:
                self._exchange((), (), not self.batching)

    def submit(
        self, operation: Operation, up: Sequence[memoryview] = (), down: Sequence[memoryview] = (), wait: bool = False
    ) -> Any:
        """Send at once, since the caller may change `up` afterwards. `down` and the result need `wait`."""
        with self.lock:
            self._queue.append(operation)
            return self._exchange(up, down, wait or not self.batching)

    def synchronize(self) -> None:
        with self.lock:
            if self._queue or self._awaited or (self.freed and self._channel):
                self._exchange((), (), True)

    def close(self) -> None:
        with self.lock:
            try:
                self.freed.clear()
                self.synchronize()
            finally:
                self._closed = True
                self.drop()

    def drop(self) -> None:
        """Give up the worker, and with it every buffer and every reply still to come."""
        if self._channel:
            self._channel.socket.close()
        self._channel = None
        self._queue.clear()
        self._awaited.clear()

    def _exchange(self, up: Sequence[memoryview], down: Sequence[memoryview], wait: bool) -> Any:
        awaited, failure, result = self._awaited, None, None
        try:
            channel = self._channel or self._connect()
            operations, self._queue = self._queue, []
            freed = [self.freed.popleft() for _ in range(len(self.freed))] if self.freed else ()
            awaited.append(operations)
            # The server enforces deadlines. This only notices a server or a worker that has gone silent.
            channel.timeout = self._deadline * (_OPERATIONS_PER_FRAME if self.batching else 2) + 2 * wire.LOAD_DEADLINE
            channel.send((len(awaited) > 1, operations, freed), up)
            while awaited and (wait or failure or len(awaited) > _FRAMES_IN_FLIGHT):
                refusal, result = self._take_reply(channel)
                if refusal:
                    failure = failure or refusal
                    if isinstance(refusal, KernelCrashed | DeadlineExceeded):
                        raise failure
            for destination in () if failure else down:
                channel.read_into(destination)
        except BaseException as error:
            # Ctrl-C too: a reply that nobody waits for must never be taken for the next call's.
            self.drop()
            if isinstance(error, OSError):
                raise Unreachable(f"lost the connection to {self._endpoint.url}: {error}") from None
            raise
        if failure:
            raise failure
        return result

    def _take_reply(self, channel: Channel) -> tuple[Error | None, Any]:
        problem, launched, result = channel.receive()
        operations = self._awaited.popleft()
        self.launched += launched
        if problem is None:
            return None, result
        error = Error.from_problem(problem)
        error.index = self.launched if self.batching else None
        # Only a frame's last operation can be other than a launch.
        if launched < len(operations) and operations[launched][0] == "launch":
            error.within(operations[launched][1])
        return error, None

    def _connect(self) -> Channel:
        if self._closed:
            raise Unreachable(f"the connection to {self._endpoint.url} was closed")
        key = base64.b64encode(os.urandom(16))
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": key.decode(),
            "Sec-WebSocket-Protocol": wire.PROTOCOL,
        }
        connection, response, _ = self._endpoint.request(self._path, headers, 101)
        sock: socket.socket = connection.sock
        connection.sock = None
        if response.getheader("Sec-WebSocket-Protocol") != wire.PROTOCOL:
            sock.close()
            raise Unreachable(f"{self._endpoint.url} does not speak {wire.PROTOCOL}")
        self._channel = Channel(sock, encode=attrgetter("reference"))
        weakref.finalize(self._channel, sock.close)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
        return self._channel


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """Two processes on one socket would take each other's replies. A forked child connects anew."""
    for link in _links:
        link.lock = threading.RLock()
        link.drop()


os.register_at_fork(after_in_child=_leave_to_parent)
