"""What a server has counted, as plain numbers. Every key is made of words from a short, fixed list."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from kerndex.service import status
from kerndex.service.logs import log
from kerndex.service.process import Ending, WorkerProcess
from kerndex.service.settings import Limits

FAULTS = ("crash", "deadline", "memory")
"""The reasons for a worker's end that an operator should hear of."""
_CAUSES = (
    "token",
    "publish",
    "host",
    "origin",
    "malformed",
    *(name for name in Limits.model_fields if name not in ("memory", "idle", "drain")),
)


class Tally:
    def __init__(self) -> None:
        self.lookups: dict[tuple[str, str], int] = defaultdict(int)
        """By route and outcome."""
        self.launches: dict[tuple[str, str, str], int] = defaultdict(int)
        """By backend, transport and outcome. A connection's worker counts its own, but for the one that kills it."""
        self.refusals = {(cause,): 0 for cause in _CAUSES}
        self.starts: dict[tuple[str, str], int] = defaultdict(int)
        self.exits: dict[tuple[str, str], int] = defaultdict(int)
        self.waits: dict[str, list[float]] = defaultdict(lambda: [0.0] * (len(status.BOUNDS) + 2))
        """By backend: a count for each bucket, then the sum."""
        self._retired: dict[tuple[str, str], list[float]] = {}

    def refused(self, cause: str | None, **fields: object) -> None:
        if cause in _CAUSES:
            self.refusals[(cause,)] += 1
            log(logging.INFO, "refused", cause=cause, **fields)

    def started(self, backend: str) -> None:
        self.starts[backend, "ok"] += 1
        # Prometheus sees an increase only in a counter that it has seen at 0.
        self.starts[backend, "failed"] += 0
        for reason in FAULTS:
            self.exits[backend, reason] += 0

    def waited(self, backend: str, seconds: float) -> None:
        self.waits[backend][bisect_left(status.BOUNDS, seconds)] += 1
        self.waits[backend][-1] += seconds

    def retire(self, worker: WorkerProcess, ending: Ending) -> None:
        self.exits[worker.backend, ending.reason] += 1
        if worker.transport == "connection" and worker.page.slots[status.EXPIRES]:
            outcome = "abandoned" if ending.reason == "hang_up" else ending.error.code
            self.launches[worker.backend, worker.transport, outcome] += 1
        self._retired = self.pages([worker])
        for totals in self._retired.values():
            totals[: status.KERNEL_SECONDS] = [0.0] * status.KERNEL_SECONDS

    def pages(self, living: Iterable[WorkerProcess]) -> dict[tuple[str, str], list[float]]:
        """The sums of workers' status pages, with the totals of those that have ended, by backend and transport."""
        sums = dict(self._retired)
        for worker in living:
            key, page = (worker.backend, worker.transport), worker.page.read()
            sums[key] = [*map(sum, zip(sums[key], page, strict=True))] if key in sums else page
        return sums
