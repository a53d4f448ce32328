"""What a worker prints, which is mostly what its kernels print. It goes to the log, and explains a crash."""

import asyncio
import logging
import os

from kerndex.service.logs import log

_READ = 1 << 16
_PAUSE = 0.01
"""After each read, so that a kernel that prints without end slows itself and not the server."""
_LINES_PER_READ, _LINE, _TAIL = 20, 1000, 400


class Output:
    def __init__(self, descriptor: int, pid: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._pid = descriptor, pid
        self._unfinished = self._tail = b""
        self._pause: asyncio.TimerHandle | None = None

    def listen(self) -> None:
        self._pause = None
        asyncio.get_running_loop().add_reader(self._descriptor, self._on_readable)

    def forget(self) -> None:
        """What it has printed so far must not show in the next client's error."""
        if self._pause:  # Otherwise it was read as it came, before the last answer was.
            self._read()
        self._tail = b""

    def close(self) -> str:
        """Once the worker has ended. Returns its last lines."""
        if self._pause:
            self._pause.cancel()
        asyncio.get_running_loop().remove_reader(self._descriptor)
        self._read()
        self._log([self._unfinished])
        os.close(self._descriptor)
        return " | ".join(line.strip() for line in self._tail.decode(errors="replace").strip().splitlines()[-3:])

    def _on_readable(self) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._descriptor)
        if self._read():
            self._pause = loop.call_later(_PAUSE, self.listen)

    def _read(self) -> bool:
        """Whether there may be more."""
        try:
            data = os.read(self._descriptor, _READ)
        except BlockingIOError:
            return True
        self._tail = (self._tail + data)[-_TAIL:]
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        self._unfinished = unfinished[:_LINE]
        self._log(lines)
        return bool(data)

    def _log(self, lines: list[bytes]) -> None:
        for line in filter(None, lines[:_LINES_PER_READ]):
            log(logging.INFO, "worker_output", pid=self._pid, text=line[:_LINE].decode(errors="replace"))
        if len(lines) > _LINES_PER_READ:
            log(logging.INFO, "worker_output", pid=self._pid, lines_left_out=len(lines) - _LINES_PER_READ)
