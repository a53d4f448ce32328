"""Frames over a socket, for code that waits: the client and the worker."""

import select
import socket
import ssl
from collections.abc import Callable, Sequence
from os import sched_yield
from time import perf_counter
from typing import Any

import msgpack

from kerndex.service import wire
from kerndex.service.wire import MAX_HEADER, PREFIX

_BUFFER = 1 << 16
_MOST_FAILURES = 10
"""Then one wait in 128 polls."""
_PREFIX_SIZE = PREFIX.size
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class BadFrame(ConnectionError):
    pass


class Channel:
    """One thread at a time. Any failure is an `OSError`, after which the channel is of no use."""

    def __init__(
        self, sock: socket.socket, encode: Callable[[Any], Any] | None = None, max_header: int = MAX_HEADER
    ) -> None:
        sock.setblocking(False)
        self.socket, self.poll_seconds = sock, wire.POLL_SECONDS
        self._failures = self._unpolled = 0
        """Of polling, lately; and the waits that are to go without it."""
        self.patience: Callable[[], float | None] = lambda: None
        """Asked before each sleep for the seconds of silence after which the peer counts as gone."""
        self.is_between_frames = True
        self.unread = 0
        """What is left of the last frame's body."""
        self._max_header, self._pack = max_header, msgpack.Packer(default=encode).pack
        self._buffer = memoryview(bytearray(_BUFFER))
        self._start = self._end = 0

    def send(self, header: Any, body: Sequence[memoryview] = ()) -> None:
        packed, self.is_between_frames = self._pack(header), False
        size = sum(map(len, body)) if body else 0
        parts = [PREFIX.pack(len(packed), size), packed]
        if size <= _BUFFER:
            self._write(b"".join([*parts, *body]))
            return
        self._write(b"".join(parts))
        for part in body:
            self._write(part)

    def receive(self) -> Any:
        """The next frame's header. Its body is for `read_into`; what is not read is skipped."""
        while self.unread:
            self.read_into(memoryview(bytearray(min(self.unread, _BUFFER))))
        buffer = self._buffer
        if self._start == self._end:
            self.is_between_frames = True
            self._start, self._end = 0, self._read(buffer)
        self.is_between_frames = False
        start = self._start + _PREFIX_SIZE
        if start <= self._end:
            size, unread = PREFIX.unpack_from(buffer, self._start)
            self._start = start
        else:
            size, unread = PREFIX.unpack(self._take(_PREFIX_SIZE))
        try:
            header = msgpack.unpackb(self._take(size))
        except (ValueError, TypeError) as error:
            raise BadFrame(f"a frame's header is not msgpack: {error!r:.100}") from None
        self.unread = unread
        return header

    def read_into(self, destination: memoryview) -> None:
        if len(destination) > self.unread:
            raise BadFrame("a frame's body is shorter than its header says")
        self.unread -= len(destination)
        self._fill(destination)

    def read_body(self) -> bytearray:
        body = bytearray(self.unread)
        self.read_into(memoryview(body))
        return body

    def is_quiet(self) -> bool:
        """Whether the peer has neither sent anything nor hung up. If it has, the channel is of no more use."""
        try:
            self.socket.recv(1)
        except _NOT_NOW:
            return self._start == self._end
        except OSError:
            pass
        return False

    def _take(self, size: int) -> memoryview:
        start = self._start
        if start + size <= self._end:
            self._start = start + size
            return self._buffer[start : start + size]
        if size > self._max_header:
            raise BadFrame(f"a frame's header has {size} bytes; the limit is {self._max_header}")
        self._fill(whole := memoryview(bytearray(size)))
        return whole

    def _fill(self, destination: memoryview) -> None:
        filled = min(len(destination), self._end - self._start)
        destination[:filled] = self._buffer[self._start : self._start + filled]
        self._start += filled
        while filled < len(destination):
            filled += self._read(destination[filled:])

    def _read(self, destination: memoryview) -> int:
        receive, until = self.socket.recv_into, None
        while True:
            try:
                if not (count := receive(destination)):
                    raise ConnectionResetError("the connection was closed")
                if until:
                    self._learn(perf_counter() < until)
                return count
            except _NOT_NOW:
                if until is None:
                    self._unpolled -= 1
                    until = perf_counter() + self.poll_seconds if self._unpolled < 0 and self.poll_seconds else 0.0
                if until and perf_counter() < until:
                    sched_yield()  # The peer may be waiting for this very core.
                else:
                    self._sleep(select.POLLIN)

    def _learn(self, was_worth_it: bool) -> None:
        """Where the machine is busy or the peer is slow, polling only takes time from others."""
        self._failures = max(self._failures - 1, 0) if was_worth_it else min(self._failures + 2, _MOST_FAILURES)
        self._unpolled = (1 << self._failures) >> 3

    def _write(self, data: bytes | memoryview) -> None:
        while data:
            try:
                sent = self.socket.send(data)
                if sent == len(data):
                    return
                data = memoryview(data)[sent:]
            except _NOT_NOW:
                self._sleep(select.POLLOUT)

    def _sleep(self, events: int) -> None:
        poller = select.poll()
        poller.register(self.socket, events)
        seconds = self.patience()
        if not poller.poll(None if seconds is None else min(seconds * 1000, 2**31 - 1)):
            raise TimeoutError(f"no answer for {seconds:g} s")
