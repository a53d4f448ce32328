"""One device's workers: spares that have served nobody, a pool for HTTP launches, and one for each connection."""

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from kerndex.formats.errors import Error, Overloaded, Unavailable
from kerndex.service import status, wire
from kerndex.service.logs import log
from kerndex.service.posts import Post
from kerndex.service.settings import Settings
from kerndex.service.supervision.handover import hand_over
from kerndex.service.supervision.process import NotTaken, Supply, WorkerProcess
from kerndex.service.supervision.roll import FAULTS, Roll

_FIRST_RETRY, _LAST_RETRY = 0.25, 10.0
_KILLS_IN_A_ROW = 10
"""A worker that is killed as it starts says little about the next. After this many, that counts as a failure."""
_CORES = len(os.sched_getaffinity(0))


class Crew(Post):
    def __init__(self, backend: str, supply: Supply, settings: Settings, roll: Roll, node: str) -> None:
        # Processes take turns on a GPU, and each costs its memory.
        super().__init__(backend, settings.workers or (_CORES if backend == "cpu" else 1))
        self._supply, self._settings, self._roll, self._node = supply, settings, roll, node
        self.on_change: Callable[[], None] = lambda: None
        self.workers: list[WorkerProcess] = []
        self.devices = 1
        """Of its kind, on this machine."""
        self._wanted_spares = settings.spares or (2 if backend == "cpu" else 1)
        self._spares: list[WorkerProcess] = []
        self._attended: set[WorkerProcess] = set()
        self._shared: list[WorkerProcess] = []
        self._waiting: deque[asyncio.Future[WorkerProcess]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._early: WorkerProcess | None = None
        self._failures, self._kills, self._retry_at, self._closed = 0, 0, 0.0, False

    @property
    def leaving(self) -> int:
        return sum(worker.state == "ended" for worker in self._attended)

    def spawn_early(self) -> None:
        self._early = WorkerProcess(self.backend, self._supply, self._settings)

    def replenish(self) -> None:
        """Start what is missing: spares one at a time, so that they take little from running kernels."""
        self._spares = [worker for worker in self._spares if worker.state == "idle"]
        self._waiting = deque(waiter for waiter in self._waiting if not waiter.done())
        if self._closed or monotonic() < self._retry_at or (self.is_absent and not self._waiting):
            return
        missing = len(self._waiting) + self._wanted_spares - len(self._spares)
        at_once = 1 if self.failure else min(len(self._waiting) + 1, 2 * _CORES)
        for _ in range(min(missing, at_once) - len(self._starting)):
            self._starting.add(asyncio.create_task(self._start()))

    async def _fresh(self) -> WorkerProcess:
        """One that has served nobody."""
        while (worker := await self._next_spare()).state != "idle":
            pass  # It has died meanwhile.
        return worker

    async def _next_spare(self) -> WorkerProcess:
        if self._spares:
            worker = self._spares.pop(0)
            self.replenish()
            return worker
        if self._closed or (self.failure and monotonic() < self._retry_at):
            raise self._refusal()
        waiter: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self.replenish()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self._spares.append(waiter.result())
            raise

    async def attend(self, client: socket.socket, deadline: float, key: bytes) -> None:
        self._attended.add(worker := await self._fresh())
        try:
            await hand_over(client, worker, deadline, key, self._node)
        finally:
            self._attended.remove(worker)

    async def launch(self, deadline: float, request: list[Any], waited: float, body: bytes | memoryview) -> bytes:
        arrived = monotonic() - waited
        while True:
            if (worker := self._shared.pop() if self._shared else await self._fresh()).state != "idle":
                continue
            self._roll.waited(self.kind, waited := monotonic() - arrived)
            try:
                return await worker.launch(deadline, [*request, waited], body)
            except NotTaken:
                pass
            finally:
                self._shared.append(worker)

    async def close(self) -> None:
        self._closed = True
        self._refuse_waiting()
        await asyncio.sleep(0)  # For a start that has not spawned yet.
        for worker in self.workers:
            worker.kill("shutdown", Overloaded(wire.STOPPING))
        await asyncio.gather(*(worker.ended for worker in self.workers), *self._starting)

    async def _start(self) -> None:
        worker = None
        try:
            worker, self._early = self._early or WorkerProcess(self.backend, self._supply, self._settings), None
            self.workers.append(worker)
            try:
                await worker.start()
            finally:
                self.devices = max(self.devices, worker.devices)
        except (Error, OSError) as error:
            self._kills += (was_killed := bool(worker and worker.was_killed))
            if not self._closed and (not was_killed or self._kills >= _KILLS_IN_A_ROW):
                self._failed(error)
        else:
            self._started(worker)
        self._starting.discard(asyncio.current_task())
        if worker:
            worker.ended.add_done_callback(lambda _: self._forget(worker))
        self.replenish()

    def _started(self, worker: WorkerProcess) -> None:
        if is_news := self.failure or not self.has_started:
            log(logging.INFO, "backend_ready", backend=self.backend, device=worker.device)
        self.failure, self._failures, self._kills, self._retry_at, self.has_started = None, 0, 0, 0.0, True
        self._roll.started(self.kind)
        if waiter := next((waiter for waiter in self._waiting if not waiter.done()), None):
            waiter.set_result(worker)
        else:
            self._spares.append(worker)
        if is_news:
            self.on_change()

    def _failed(self, error: Exception) -> None:
        self.failure = Unavailable(str(error)) if isinstance(error, Unavailable) else None
        if not self.is_absent:
            self.failure = Overloaded(f"a {self.backend} worker could not start: {error}")
        wait = _LAST_RETRY if self.is_absent else min(_FIRST_RETRY * 2 ** min(self._failures, 16), _LAST_RETRY)
        self._failures, self._retry_at = self._failures + 1, monotonic() + wait
        if self.is_absent:
            log(logging.INFO, "backend_absent", backend=self.backend, cause=str(error))
        else:
            self._roll.starts[self.kind, "failed"] += 1
            log(logging.ERROR, "worker_start_failed", backend=self.backend, cause=str(error), retry_in=wait)
        self._refuse_waiting()
        self.on_change()

    def _refuse_waiting(self) -> None:
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_exception(self._refusal())

    def _refusal(self) -> Error:
        """A new one for each call, which will add to its text."""
        return Error.from_problem(self.failure.to_problem()) if self.failure else Overloaded(wire.STOPPING)

    def _forget(self, worker: WorkerProcess) -> None:
        self.workers.remove(worker)
        self._shared = [each for each in self._shared if each is not worker]
        if worker.device:
            reason, error = ending = worker.ended.result()
            self._roll.retire(worker, ending)
            was_cut_short = reason == "shutdown" and worker.page.slots[status.EXPIRES]
            level = logging.WARNING if reason in FAULTS or was_cut_short else logging.DEBUG
            fields = {"backend": self.backend, "pid": worker.pid, "transport": worker.transport, "reason": reason}
            log(level, "worker_ended", **fields, kernel=worker.page.kernel or None, cause=str(error))
        self.replenish()
