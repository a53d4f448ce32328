"""Has a crew for each backend, keeps watch over all workers, and lets them finish when the server stops."""

import asyncio
import importlib.util
from collections.abc import Iterator
from time import monotonic

from kerndex.formats.errors import LimitExceeded, Overloaded
from kerndex.formats.keys import split_backend
from kerndex.launch.machine import may_have_gpu
from kerndex.launch.plugins import check_known
from kerndex.service import status, wire
from kerndex.service.budget import Budget
from kerndex.service.crew import Crew
from kerndex.service.holdings import Holdings
from kerndex.service.process import WorkerProcess
from kerndex.service.settings import Settings
from kerndex.service.tally import Tally

_ROUND = 0.05
"""Seconds between looks at the workers. A kernel that allocates flat out takes some 100 MB in that time."""
_THOROUGH_ROUND = 1.0
_LULL = 0.5
"""While draining, a connection that has been quiet for this long is not in the middle of a batch."""


class Supervisor:
    def __init__(self, holdings: Holdings, settings: Settings) -> None:
        self._holdings, self._settings = holdings, settings
        self.tally, self.budget = Tally(), Budget(settings.limits.buffered)
        self.crews: dict[str, Crew] = {}
        self.is_draining = False
        # If this guess is wrong, a worker is started on demand, or says why it cannot be.
        has_cuda = may_have_gpu() and importlib.util.find_spec("cuda") is not None
        self._expected = ["cpu", "cuda"] if has_cuda else ["cpu"]
        for backend in self._expected:
            self.crew(backend).spawn_early()

    @property
    def workers(self) -> Iterator[WorkerProcess]:
        return (worker for crew in self.crews.values() for worker in crew.workers)

    def crew(self, backend: str) -> Crew:
        kind, index = split_backend(backend)
        name = f"{kind}:{index}" if index else kind
        if name not in self.crews:
            check_known(kind)
            self.crews[name] = Crew(name, self._holdings, self._settings, self.tally, self.budget)
        return self.crews[name]

    def readiness(self) -> tuple[bool, dict[str, str]]:
        """Ready if every backend that this machine has can launch; and a word on each backend."""
        # One that only a request has named, and that never started, says nothing about the machine.
        known = {name: crew for name, crew in self.crews.items() if crew.has_started or name in self._expected}
        words = {name: wire.STOPPING if self.is_draining else crew.trouble or "ready" for name, crew in known.items()}
        return all(words[name] == "ready" or crew.is_absent for name, crew in known.items()), words

    @property
    def has_connections(self) -> bool:
        return any(crew.connections for crew in self.crews.values())

    async def close(self) -> None:
        await asyncio.gather(*(crew.close() for crew in self.crews.values()))

    async def keep_watch(self) -> None:
        thorough_at = 0.0
        while True:
            now = monotonic()
            if thoroughly := now >= thorough_at:
                thorough_at = now + _THOROUGH_ROUND
            soonest = now + _ROUND
            for crew in self.crews.values():
                if crew.failure or not crew.has_started:
                    crew.replenish()
            for worker in self.workers:
                if worker.state == "connected":
                    self._close_if_quiet(worker, now)
                if worker.state != "ended":
                    soonest = min(soonest, worker.inspect(now, thoroughly))
            await asyncio.sleep(soonest - now)

    def _close_if_quiet(self, worker: WorkerProcess, now: float) -> None:
        slots, idle = worker.page.slots, self._settings.limits.idle
        quiet = now - (slots[status.RESTING] or now)
        slots[status.DRAINING] = self.is_draining
        if self.is_draining and quiet > _LULL:
            worker.kill("shutdown", Overloaded(wire.STOPPING))
        elif quiet > idle:
            worker.kill("idle", LimitExceeded(f"the connection was idle, and was closed; {wire.limit('idle', idle)}"))
