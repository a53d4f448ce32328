"""Has a crew for each device of this machine, keeps watch over all workers, and lets them finish at a stop."""

import asyncio
import importlib.util
import socket
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from kerndex.formats.errors import LimitExceeded, Overloaded
from kerndex.launch.machine import may_have_gpu
from kerndex.launch.plugins import check_known
from kerndex.service import status, wire
from kerndex.service.settings import Settings
from kerndex.service.supervision.crew import Crew
from kerndex.service.supervision.process import Supply, WorkerProcess
from kerndex.service.supervision.roll import Roll
from kerndex.service.tally import Row

_ROUND = 0.05
"""Seconds between looks at the workers. A kernel that allocates flat out takes some 100 MB in that time."""
_THOROUGH_ROUND = 1.0
_LULL = 0.5
"""While draining, a connection that has been quiet for this long is not in the middle of a batch."""


def machine_backends() -> list[str]:
    """If this guess is wrong, a worker is started on demand, or says why it cannot be."""
    return ["cpu", "cuda"] if may_have_gpu() and importlib.util.find_spec("cuda") else ["cpu"]


class Supervisor:
    """The `Site` of one machine."""

    def __init__(self, supply: Supply, settings: Settings, expected: list[str], node: str = "") -> None:
        """`expected` has the kinds whose workers start at once. `node` is this machine's id in a cluster."""
        self._supply, self._settings, self._expected, self._node = supply, settings, expected, node
        self.on_change: Callable[[], None] = lambda: None
        self.crews: dict[tuple[str, int], Crew] = {}
        self._roll, self._is_draining = Roll(), False
        for kind in expected:
            self._crew(kind, 0).spawn_early()

    def posts(self, kind: str, index: int | None) -> list[Crew]:
        first = self._crew(kind, index or 0)
        return (
            [first] if index is not None or first.devices == 1 else [self._crew(kind, n) for n in range(first.devices)]
        )

    def backends(self) -> dict[str, list[Crew]]:
        # One that only a request has named, and that never started, says nothing about the machine.
        kinds = [
            *self._expected,
            *(kind for (kind, index), crew in self.crews.items() if crew.has_started),
        ]
        return {kind: self.posts(kind, None) for kind in kinds}

    async def workers(self) -> list[dict[str, Any]]:
        node, facts = self._node or socket.gethostname(), ("index", "device", "pid", "state")
        living = (each for each in self._workers() if each.state != "ended")
        return [
            {"backend": each.kind, "node": node, **{name: getattr(each, name) for name in facts}} for each in living
        ]

    async def measure(self) -> list[Row]:
        started = [crew for crew in self.crews.values() if crew.has_started]
        return self._roll.measure({crew.kind for crew in started}, [each for crew in started for each in crew.workers])

    def drain(self) -> None:
        self._is_draining = True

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
            for worker in self._workers():
                if worker.state == "connected":
                    self._close_if_quiet(worker, now)
                if worker.state != "ended":
                    soonest = min(soonest, worker.inspect(now, thoroughly))
            await asyncio.sleep(soonest - now)

    def _workers(self) -> Iterator[WorkerProcess]:
        return (worker for crew in self.crews.values() for worker in crew.workers)

    def _crew(self, kind: str, index: int) -> Crew:
        if (kind, index) not in self.crews:
            check_known(kind)
            crew = Crew(f"{kind}:{index}" if index else kind, self._supply, self._settings, self._roll, self._node)
            self.crews[kind, index], crew.on_change = crew, self._changed
        return self.crews[kind, index]

    def _changed(self) -> None:
        self.backends()  # A kind's first worker tells how many devices there are, and each gets its crew.
        self.on_change()

    def _close_if_quiet(self, worker: WorkerProcess, now: float) -> None:
        slots, idle = worker.page.slots, self._settings.limits.idle
        quiet = now - (slots[status.RESTING] or now)
        slots[status.DRAINING] = self._is_draining
        if self._is_draining and quiet > _LULL:
            worker.kill("shutdown", Overloaded(wire.STOPPING))
        elif quiet > idle:
            worker.kill("idle", LimitExceeded(f"the connection was idle, and was closed; {wire.limit('idle', idle)}"))
