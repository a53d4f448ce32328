"""Keeps workers ready for each backend, shares some among HTTP launches, and replaces those that end."""

import asyncio
import contextlib
import importlib.util
import logging
import os
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

from kerndex.formats.errors import Error, Overloaded, Unavailable
from kerndex.formats.keys import split_backend
from kerndex.launch.machine import may_have_gpu
from kerndex.registry.source import Source
from kerndex.service.process import WorkerProcess

MAX_WORKERS = 128
_RETRY_SECONDS = 5.0

log = logging.getLogger("kerndex")


class Crew:
    """One backend's workers. A spare has served nobody, so a connection never meets another's traces."""

    def __init__(self, backend: str, source: Source, shared: int) -> None:
        self.backend, self._source = backend, source
        self.workers: list[WorkerProcess] = []
        self.failure: Error | None = None
        """Why the last worker could not start."""
        self._retry_at = 0.0
        self._early: WorkerProcess | None = None
        self._spare: asyncio.Task[WorkerProcess | None] | None = None
        self._idle: list[WorkerProcess] = []
        self._turns = asyncio.Semaphore(shared)
        self._closed = False

    @property
    def is_ready(self) -> bool:
        return not self.failure and any(worker.state in ("idle", "busy", "connected") for worker in self.workers)

    def spawn_early(self) -> None:
        self._early = WorkerProcess(self.backend, self._source)

    def keep_spare(self) -> None:
        if self._spare is None and not self._closed and monotonic() >= self._retry_at:
            self._spare = asyncio.create_task(self._start())

    async def fresh(self) -> WorkerProcess:
        while True:
            if len(self.workers) > MAX_WORKERS:
                raise Overloaded(f"all {MAX_WORKERS} {self.backend} workers are taken")
            self.keep_spare()
            starting, self._spare = self._spare, None
            if starting is None or (worker := await starting) is None:
                raise Error.from_problem((self.failure or Overloaded("the server is stopping")).to_problem())
            self.keep_spare()
            if worker.state == "idle":
                return worker

    async def launch(self, deadline: float, request: list[Any], body: bytes) -> bytes:
        arrived = monotonic()
        async with self._turns:
            self._idle = [worker for worker in self._idle if worker.state == "idle"]
            worker = self._idle.pop() if self._idle else await self.fresh()
            try:
                return await worker.launch(deadline, [*request, monotonic() - arrived], body)
            finally:
                self._idle.append(worker)

    async def close(self) -> None:
        self._closed = True
        for worker in self.workers:
            worker.kill(Overloaded("the server is stopping"))
        await asyncio.gather(*(worker.ended for worker in self.workers))

    async def _start(self) -> WorkerProcess | None:
        task, worker = asyncio.current_task(), None
        try:
            worker, self._early = self._early or WorkerProcess(self.backend, self._source), None
            self.workers.append(worker)
            await worker.start()
            self.failure = None
            return worker
        except (Error, OSError) as error:
            cause = f"a {self.backend} worker could not start: {error}"
            self.failure = error if isinstance(error, Unavailable) else Overloaded(cause)
            self._retry_at = monotonic() + _RETRY_SECONDS
            if not self._closed and self.failure is not error:
                log.warning("%s", cause)
            if self._spare is task:
                self._spare = None
            return None
        finally:
            if worker:
                worker.ended.add_done_callback(lambda _: self._forget(worker, task))

    def _forget(self, worker: WorkerProcess, task: object) -> None:
        self.workers.remove(worker)
        if self._spare is task:
            self._spare = None
            self.keep_spare()


class Supervisor:
    def __init__(self, source: Source, workers: int | None = None) -> None:
        self._source, self._workers = source, workers
        self.crews: dict[str, Crew] = {}
        # If this guess is wrong, a worker is started on demand, or says why it cannot be.
        has_cuda = may_have_gpu() and importlib.util.find_spec("cuda") is not None
        for backend in ["cpu", "cuda"] if has_cuda else ["cpu"]:
            self.crew(backend).spawn_early()

    def crew(self, backend: str) -> Crew:
        kind, index = split_backend(backend)
        name = f"{kind}:{index}" if index else kind
        if name not in self.crews:
            # Processes take turns on a GPU, so more than one would only cost its memory.
            shared = self._workers or (len(os.sched_getaffinity(0)) if kind == "cpu" else 1)
            self.crews[name] = Crew(name, self._source, shared)
        return self.crews[name]

    def readiness(self) -> tuple[bool, dict[str, str]]:
        """Ready if every backend that this machine has can launch; and a word on each backend."""
        present = [crew for crew in self.crews.values() if not isinstance(crew.failure, Unavailable)]
        for crew in present:
            crew.keep_spare()
        words = {
            name: "ready" if crew.is_ready else str(crew.failure or "starting") for name, crew in self.crews.items()
        }
        return bool(present) and all(crew.is_ready for crew in present), words

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for crew in self.crews.values():
            crew.keep_spare()
        try:
            yield
        finally:
            await asyncio.gather(*(crew.close() for crew in self.crews.values()))
