"""What a supervisor has counted of its workers, and what their status pages add up to."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from kerndex.service import status
from kerndex.service.supervision.process import Ending, WorkerProcess
from kerndex.service.tally import Row, rows

FAULTS = ("crash", "deadline", "memory")
"""The reasons for a worker's end that an operator should hear of."""
_EVENTS = {
    ("modules", "hit"): status.MODULE_HITS,
    ("modules", "miss"): status.MODULE_MISSES,
    ("modules", "eviction"): status.MODULE_EVICTIONS,
    ("buffers", "hit"): status.POOL_HITS,
    ("buffers", "miss"): status.POOL_MISSES,
}
_STATES = ("starting", "idle", "busy", "connected")


class Roll:
    """A backend here is a kind, whatever the device."""

    def __init__(self) -> None:
        self.starts = Counter[tuple[str, str]]()
        self._exits = Counter[tuple[str, str]]()
        self._cut_short = Counter[tuple[str, str, str]]()
        """A connection's worker counts its own launches, but for the one that kills it."""
        self._waits: dict[str, list[float]] = defaultdict(lambda: [0.0] * (len(status.BOUNDS) + 2))
        self._retired: dict[tuple[str, str], list[float]] = {}

    def started(self, kind: str) -> None:
        self.starts[kind, "ok"] += 1
        # Prometheus sees an increase only in a counter that it has seen at 0.
        self.starts[kind, "failed"] += 0
        for reason in FAULTS:
            self._exits[kind, reason] += 0

    def waited(self, kind: str, seconds: float) -> None:
        self._waits[kind][bisect_left(status.BOUNDS, seconds)] += 1
        self._waits[kind][-1] += seconds

    def retire(self, worker: WorkerProcess, ending: Ending) -> None:
        self._exits[worker.kind, ending.reason] += 1
        if worker.transport == "connection" and worker.page.slots[status.EXPIRES]:
            outcome = "abandoned" if ending.reason == "hang_up" else ending.error.code
            self._cut_short[worker.kind, worker.transport, outcome] += 1
        self._retired = self._pages([worker])
        for totals in self._retired.values():
            totals[: status.KERNEL_SECONDS] = [0.0] * status.KERNEL_SECONDS

    def measure(self, kinds: Collection[str], workers: Collection[WorkerProcess]) -> list[Row]:
        pages, states = self._pages(workers), Counter((worker.kind, worker.state) for worker in workers)
        found = rows(
            launches=self._cut_short,
            queue_seconds=self._waits,
            worker_starts=self.starts,
            worker_exits=self._exits,
            workers={(kind, state): states[kind, state] for kind in kinds for state in _STATES},
        )
        for (kind, transport), page in pages.items():
            found += _of_page(kind, transport, page)
        return found

    def _pages(self, living: Iterable[WorkerProcess]) -> dict[tuple[str, str], list[float]]:
        """The sums of workers' status pages, with the totals of those that have ended, by kind and transport."""
        sums = dict(self._retired)
        for worker in living:
            key, page = (worker.kind, worker.transport), worker.page.read()
            sums[key] = [*map(sum, zip(sums[key], page, strict=True))] if key in sums else page
        return sums


def _of_page(kind: str, transport: str, page: list[float]) -> list[Row]:
    def read(slots: Mapping[Any, int]) -> dict[Any, float]:
        return {(kind, *labels): page[slot] for labels, slot in slots.items()}

    outcomes = {"ok": sum(page[status.BUCKETS :])}
    outcomes |= {code: page[slot] for code, slot in status.FAILURES.items() if page[slot]}
    return rows(
        launches={(kind, transport, outcome): n for outcome, n in outcomes.items() if transport == "connection"},
        refusals={name: page[slot] for name, slot in status.REFUSALS.items()},
        kernel_seconds={(kind, transport): [*page[status.BUCKETS :], page[status.KERNEL_SECONDS]]},
        transfer_seconds=read({(transport,): status.TRANSFER_SECONDS}),
        transfer_bytes=read({("in",): status.BYTES_IN, ("out",): status.BYTES_OUT}),
        cache_events=read(_EVENTS),
        cache_bytes=read({("modules",): status.MODULE_BYTES, ("buffers",): status.POOL_BYTES}),
        resident_bytes=read({(): status.RESIDENT_BYTES}),
    )
