"""The client's connection to its worker: queues operations, sends them in frames, and takes the replies."""

import base64
import contextlib
import math
import os
import socket
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from time import monotonic
from typing import Any, cast
from urllib.parse import urlencode

import numpy as np

from kerndex.formats.errors import Error, KernelCrashed, Unreachable
from kerndex.formats.variant import Variant
from kerndex.launch.arrays import HostArray, as_bytes
from kerndex.registry.remote.endpoint import Endpoint, Request
from kerndex.service import area, wire
from kerndex.service.channel import BadFrame, Channel

_OPERATIONS_PER_FRAME = 64
"""A batch leaves in pieces, so that the worker starts while the client is still making calls."""
_FRAMES_IN_FLIGHT = 64
_FREES_PER_FRAME = 50_000
_GRACE = 10.0
_TRUST = 0.1
"""Seconds after an exchange in which the connection is taken to be there still, since asking costs a system call."""

_SHARED_FROM = 1 << 17

Operation = Sequence[Any]
Move = tuple[HostArray, bool, bool]
"""An array that travels; whether it is sent, and whether it is filled."""


class Link:
    """Every frame gets one reply, in order. Outside a batch each is awaited; inside, only those that are needed."""

    def __init__(self, endpoint: Endpoint, backend: str, deadline: float, may_share: bool) -> None:
        self.lock = threading.RLock()
        """A batch holds it from start to end."""
        self.freed: deque[int | str] = deque()
        """Handles to free with the next frame. Finalisers add to it, so it takes no lock."""
        self.changes = 0
        """It grows whenever a buffer may have changed."""
        self.batching = False
        self.launched = 0
        """The launches of the open batch that the worker has answered for."""
        self._endpoint, self._deadline, self._node = endpoint, deadline, ""
        self._path = f"/v1/connect?{urlencode({'backend': backend, 'deadline': deadline})}"
        self._queue: list[Operation] = []
        self._awaited: deque[list[Operation]] = deque()
        """The frames in flight. Only the last can have a body in its reply, so the others' fit any socket."""
        self._loaded: set[str] = set()
        self._composed: dict[str, Operation] = {}
        """The pipelines that only this connection knows, which each new worker must be told."""
        self._closed = self._is_exchanging = False
        self._trusted_until = 0.0
        self._channel: Channel | None = None
        self._may_share, self._largest_sent = may_share, 0
        self._area: area.Area | None = None
        self._unshared_from = math.inf if may_share else 0
        """The bytes from which this worker has been found to share no memory."""
        self._connect()
        _links.add(self)

    def launch(self, name: str, *values: Any) -> None:
        """A launch that moves no arrays."""
        with self.lock:
            self.changes += 1
            if self.batching and len(self._queue) < _OPERATIONS_PER_FRAME - 1:
                self._queue.append(("launch", name, values))
            else:
                self._exchange(("launch", name, values), (), (), not self.batching)

    def transfer(self, operation: Operation, moves: Sequence[Move]) -> None:
        """An operation that sends host arrays, fills others, or both. They leave at once, since they may change."""
        size, up, down = 0, [], []
        for array, is_read, is_written in moves:
            size += array.nbytes
            if is_read:
                up.append(array)
            if is_written:
                down.append(array)
        # Even in a batch: a reply that landed later would overwrite whatever the caller had put there meanwhile.
        with self.lock:
            self.changes += operation[0] in ("launch", "write")
            wait = bool(down) or not self.batching
            if size >= _SHARED_FROM and wait and self._transfer_shared(operation, moves):
                return
            landings = [each if each.flags.c_contiguous else np.empty(each.shape, each.dtype) for each in down]
            sent = [as_bytes(np.ascontiguousarray(each)) for each in up]
            self._exchange(operation, sent, [*map(as_bytes, landings)], wait)
        for array, landing in zip(down, landings, strict=True):
            if landing is not array:
                np.copyto(array, landing)

    def load(self, target: str, version: int | None) -> tuple[Variant, int]:
        """The variant that the worker chose, and its device's units."""
        with self.lock:
            record, units = self._exchange(("kernel", target, version), (), (), True)
            self._loaded.add(wire.stamped(variant := Variant(record)))
            return variant, units

    def compose(self, name: str, record: Any) -> int:
        """Returns the device's units."""
        with self.lock:
            units: int = self._exchange(("pipeline", name, record), (), (), True)
            self._composed[name] = "remember", name, record
            self._loaded.add(name)
            return units

    def forget(self, name: str) -> None:
        """A finaliser, so it takes no lock."""
        self._composed.pop(name, None)
        self.freed.append(name)

    def free(self, handle: int) -> None:
        with self.lock:
            if self._queue:
                self._exchange(None, (), (), False)  # These may use it, and a frame's frees come first.
            self.freed.append(handle)
            if not self.batching:
                self.synchronize()

    def synchronize(self) -> None:
        with self.lock:
            if self._queue or self._awaited or (self.freed and self._channel):
                self._exchange(None, (), (), True)

    def close(self) -> None:
        with self.lock:
            try:
                self.freed.clear()
                self.synchronize()
            finally:
                self._closed = True
                self.drop()

    def ensure(self) -> None:
        """For one of many threads' links: have a worker, so that a refusal of one need not cost a call."""
        with self.lock:
            if not self._channel:
                self._exchange(None, (), (), True)
            cast(Channel, self._channel).poll_seconds = 0  # It would keep the GIL from the other threads.

    def interrupt(self) -> None:
        """From another thread: fail the exchange that is under way."""
        with contextlib.suppress(OSError, AttributeError):
            socket.socket.shutdown(self._channel.socket, socket.SHUT_RDWR)  # type: ignore[union-attr]

    def drop(self) -> None:
        """Give up the worker, and with it every buffer and every reply still to come."""
        if self._channel:
            self._channel.socket.close()
        self._channel = None
        self._queue.clear()
        self._awaited.clear()
        self._loaded.clear()
        self._area, self._largest_sent = None, 0
        self._unshared_from = math.inf if self._may_share else 0
        self._is_exchanging = False

    def _exchange(
        self,
        operation: Operation | None,
        up: Sequence[memoryview],
        down: Sequence[memoryview],
        wait: bool,
        is_shared: bool = False,
    ) -> Any:
        if self._is_exchanging:
            self.drop()  # A second Ctrl-C cut the first one's clearing up short.
        awaited, failure, result = self._awaited, None, None
        try:
            self._is_exchanging = True
            operations, self._queue = self._queue, []
            if operation:
                operations.append(operation)
            if monotonic() > self._trusted_until and not is_shared and self._has_lost_its_worker():
                self.drop()
                self._is_exchanging = True
            if not (channel := self._channel):
                channel = self._connect()
                for each in [*self._composed.values()]:
                    awaited.append([each])
                    channel.send((False, [each], ()))
            freed = [self.freed.popleft() for _ in range(min(len(self.freed), _FREES_PER_FRAME))] if self.freed else ()
            awaited.append(operations)
            channel.send((len(awaited) > 1, operations, freed, is_shared), up)
            while awaited and (wait or failure or len(awaited) > _FRAMES_IN_FLIGHT):
                refusal, result = self._take_reply(channel)
                failure = failure or refusal
            if down and not failure:
                self._take_arrays(channel, down)
            self._trusted_until, self._is_exchanging = monotonic() + _TRUST, False
        except BaseException as error:
            # Ctrl-C too: a reply that nobody waits for must never be taken for the next call's.
            self.drop()
            if isinstance(error, OSError):
                raise failure or Unreachable(
                    f"lost the connection to {self._node}{self._endpoint.url}: {error}"
                ) from None
            raise
        if failure:
            raise failure
        return result

    def _transfer_shared(self, operation: Operation, moves: Sequence[Move]) -> bool:
        if not (shared := self._area_for(sum(area.room_for(move[0].nbytes) for move in moves))):
            return False
        shared.rewind()
        twins = [(shared.take(move[0].dtype, move[0].shape, move[0].nbytes), move) for move in moves]
        try:
            area.copy([(twin, array) for twin, (array, is_read, _) in twins if is_read])
            self._exchange(operation, (), (), True, is_shared=True)
            area.copy([(array, twin) for twin, (array, _, is_written) in twins if is_written])
        finally:
            del shared, twins  # An error's traceback would keep the area after its worker has gone.
        return True

    def _has_lost_its_worker(self) -> bool:
        """Only while nothing is in flight, so that nothing can run twice if it is replaced."""
        return not self._awaited and self._channel is not None and not self._channel.is_quiet()

    def _area_for(self, size: int) -> area.Area | None:
        """Making one takes longer than a socket would for one call, so only a second large call does."""
        if self._is_exchanging or not self._channel or self._has_lost_its_worker():
            self._trusted_until = 0
            return None
        if self._area and self._area.size >= size:
            return self._area
        earlier, self._largest_sent = self._largest_sent, max(self._largest_sent, size)
        if size >= self._unshared_from or 2 * earlier < size:
            return None
        # Whatever interrupts this, no area may be left here that the worker has given up.
        size, earlier_area, self._area = area.room_for(size + size // 8), self._area, None
        if not (place := self._exchange(("share", secret := os.urandom(16).hex(), size), (), (), True)):
            self._area, self._unshared_from = earlier_area, size * 8 // 9
            return None
        self._area = area.find(secret, size, *place) if isinstance(place, list) and len(place) == 2 else None
        self._unshared_from = self._unshared_from if self._area else 0
        return self._area

    def _take_reply(self, channel: Channel) -> tuple[Error | None, Any]:
        try:
            problem, launched, result = channel.receive()
            operations = self._awaited.popleft()
            self.launched += launched
            if problem is None:
                return None, result
            error = Error.from_problem(problem)
        except (TypeError, ValueError, KeyError):
            raise BadFrame("a reply does not follow the protocol") from None
        error.index = self.launched if self.batching else None
        # Only a frame's last operation can be other than a launch.
        if launched < len(operations) and operations[launched][0] == "launch":
            error.within(operations[launched][1].partition("@")[0])
        if problem.get("last"):
            self.drop()
        return error, None

    def _take_arrays(self, channel: Channel, down: Sequence[memoryview]) -> None:
        try:
            for destination in down:
                channel.read_into(destination)
        except ConnectionResetError:
            # The server cannot explain a death in the middle of a reply. If it is still there, it was the worker's.
            self._endpoint.ask(Request(self._endpoint.at("/healthz"), {}), waits=())
            error = KernelCrashed(
                "the worker, or the way to it, ended while it sent the outputs, so they are incomplete"
            )
            error.index = max(self.launched - 1, 0) if self.batching else None
            raise error from None

    def _patience(self) -> float:
        """The server enforces deadlines. This only notices a server or a worker that has gone silent."""
        is_reading = self._channel and self._channel.is_between_frames
        operations = [each for frame in islice(self._awaited, 1 if is_reading else None) for each in frame]
        names = {each[1] if each[0] == "launch" else None for each in operations}
        is_quick = names <= self._loaded and len(self._loaded) < wire.MAX_KERNELS
        return _GRACE + self._deadline * len(operations) + (0 if is_quick else wire.LOAD_DEADLINE * len(names))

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
        reply = self._endpoint.ask(Request(self._endpoint.at(self._path), headers, expected=(101,)), waits=())
        sock = cast(socket.socket, reply.socket)
        if reply.headers["Sec-WebSocket-Protocol"] != wire.PROTOCOL:
            sock.close()
            raise Unreachable(f"{self._endpoint.url} does not speak {wire.PROTOCOL}")
        self._node = f"the node {node:.80} of " if (node := reply.headers["Kerndex-Node"]) else ""
        self._channel = Channel(sock, encode=attrgetter("reference"))
        weakref.finalize(self._channel, sock.close)
        wire.keep_alive(sock)
        patience = weakref.WeakMethod(self._patience)
        self._channel.patience = lambda: method() if (method := patience()) else None
        return self._channel


_links: weakref.WeakSet[Link] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """Two processes on one socket would take each other's replies. A forked child connects anew."""
    for link in _links:
        link.lock = threading.RLock()
        link.drop()


os.register_at_fork(after_in_child=_leave_to_parent)
