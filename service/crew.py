"""One backend's workers: spares that have served nobody, a pool for HTTP launches, and one for each connection."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from kerndex.formats.errors import Error, Overloaded, Unavailable
from kerndex.service import status, wire
from kerndex.service.budget import Budget
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.process import NotTaken, WorkerProcess
from kerndex.service.settings import Settings
from kerndex.service.tally import FAULTS, Tally

_FIRST_RETRY, _LAST_RETRY = 0.25, 10.0
_KILLS_IN_A_ROW = 10
"""A worker that is killed as it starts says little about the next. After this many, that counts as a failure."""
_CORES = len(os.sched_getaffinity(0))


class Crew:
    def __init__(self, backend: str, holdings: Holdings, settings: Settings, tally: Tally, budget: Budget) -> None:
        self.backend, self._holdings, self._settings = backend, holdings, settings
        self._tally, self._budget = tally, budget
        self.workers: list[WorkerProcess] = []
        self.failure: Error | None = None
        """Why workers cannot start."""
        self.has_started = False
        self.queued = self.connections = 0
        # Processes take turns on a GPU, and each costs its memory.
        self._turns = asyncio.Semaphore(settings.workers or (_CORES if backend == "cpu" else 1))
        self._wanted_spares = settings.spares or (2 if backend == "cpu" else 1)
        self._spares: list[WorkerProcess] = []
        self._shared: list[WorkerProcess] = []
        self._waiting: deque[asyncio.Future[WorkerProcess]] = deque()
        self._starting: set[asyncio.Task[None]] = set()
        self._early: WorkerProcess | None = None
        self._failures, self._kills, self._retry_at, self._closed = 0, 0, 0.0, False

    @property
    def is_absent(self) -> bool:
        """Whether the machine lacks this backend, rather than has it out of order."""
        return isinstance(self.failure, Unavailable) and not self.has_started

    @property
    def trouble(self) -> str | None:
        """Why a launch would not be served now."""
        if self.failure or not self.has_started:
            return str(self.failure or "starting")
        if self._budget.is_spent:
            return "the server holds too many bodies"
        return "its queue is full" if self._turns.locked() and self.queued >= self._settings.limits.queue else None

    def spawn_early(self) -> None:
        self._early = WorkerProcess(self.backend, self._holdings, self._settings)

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

    async def fresh(self) -> WorkerProcess:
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
            raise Error.from_problem((self.failure or Overloaded(wire.STOPPING)).to_problem())
        waiter: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self.replenish()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():
                self._spares.append(waiter.result())
            raise

    @contextmanager
    def connection(self) -> Iterator[None]:
        leaving = sum(worker.transport == "connection" and worker.state == "ended" for worker in self.workers)
        if self.connections - leaving >= (most := self._settings.limits.connections):
            raise Overloaded(f"all {self.backend} connections are taken; {wire.limit('connections', most)}")
        self.connections += 1
        try:
            yield
        finally:
            self.connections -= 1

    async def launch(self, deadline: float, request: list[Any], body: bytes | memoryview) -> bytes:
        if self._turns.locked() and self.queued >= (most := self._settings.limits.queue):
            raise Overloaded(
                f"all {self.backend} workers are busy, and {most} launches wait; {wire.limit('queue', most)}"
            )
        arrived = monotonic()
        self.queued += 1
        try:
            await self._turns.acquire()
        finally:
            self.queued -= 1
        try:
            self._budget.check()  # Its answer will need room too.
            while True:
                self._shared = [worker for worker in self._shared if worker.state == "idle"]
                worker = self._shared.pop() if self._shared else await self.fresh()
                self._tally.waited(self.backend, waited := monotonic() - arrived)
                try:
                    return await worker.launch(deadline, [*request, waited], body)
                except NotTaken:
                    pass
                finally:
                    self._shared.append(worker)
        finally:
            self._turns.release()

    async def close(self) -> None:
        self._closed = True
        self._refuse_waiting(Overloaded(wire.STOPPING))
        await asyncio.sleep(0)  # For a start that has not spawned yet.
        for worker in self.workers:
            worker.kill("shutdown", Overloaded(wire.STOPPING))
        await asyncio.gather(*(worker.ended for worker in self.workers), *self._starting)

    async def _start(self) -> None:
        worker = None
        try:
            worker, self._early = self._early or WorkerProcess(self.backend, self._holdings, self._settings), None
            self.workers.append(worker)
            await worker.start()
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
        if self.failure or not self.has_started:
            log(logging.INFO, "backend_ready", backend=self.backend, device=worker.device)
        self.failure, self._failures, self._kills, self._retry_at, self.has_started = None, 0, 0, 0.0, True
        self._tally.started(self.backend)
        if waiter := next((waiter for waiter in self._waiting if not waiter.done()), None):
            waiter.set_result(worker)
        else:
            self._spares.append(worker)

    def _failed(self, error: Exception) -> None:
        is_absent = isinstance(error, Unavailable) and not self.has_started
        wait = _LAST_RETRY if is_absent else min(_FIRST_RETRY * 2 ** min(self._failures, 16), _LAST_RETRY)
        failure = (
            Unavailable(str(error)) if is_absent else Overloaded(f"a {self.backend} worker could not start: {error}")
        )
        self.failure, self._failures, self._retry_at = failure, self._failures + 1, monotonic() + wait
        if is_absent:
            log(logging.INFO, "backend_absent", backend=self.backend, cause=str(error))
        else:
            self._tally.starts[self.backend, "failed"] += 1
            log(logging.ERROR, "worker_start_failed", backend=self.backend, cause=str(error), retry_in=wait)
        self._refuse_waiting(failure)

    def _refuse_waiting(self, error: Error) -> None:
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_exception(Error.from_problem(error.to_problem()))

    def _forget(self, worker: WorkerProcess) -> None:
        self.workers.remove(worker)
        if worker.device:
            reason, error = ending = worker.ended.result()
            self._tally.retire(worker, ending)
            was_cut_short = reason == "shutdown" and worker.page.slots[status.EXPIRES]
            level = logging.WARNING if reason in FAULTS or was_cut_short else logging.DEBUG
            fields = {"backend": self.backend, "pid": worker.pid, "transport": worker.transport, "reason": reason}
            log(level, "worker_ended", **fields, kernel=worker.page.kernel or None, cause=str(error))
        self.replenish()
