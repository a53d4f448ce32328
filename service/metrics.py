"""GET /metrics. Nothing is worked out until it is asked for, so a look-up or a launch pays only for an addition."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import add
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kerndex.formats.errors import Error
from kerndex.service import status
from kerndex.service.peer import Peer
from kerndex.service.tally import Row

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_METRICS: dict[str, tuple[Any, str, str]] = {
    "lookups": (Counter, "route outcome", "Look-ups, with each key of a batch as one"),
    "launches": (Counter, "backend transport outcome", "Launches"),
    "refusals": (Counter, "cause", "Requests refused by the guard or by a limit"),
    "kernel_seconds": (Histogram, "backend transport", "Finished launches"),
    "queue_seconds": (Histogram, "backend", "HTTP launches' waits"),
    "transfer_seconds": (Counter, "backend transport", "Workers' time taking in and sending arrays"),
    "transfer_bytes": (Counter, "backend direction", "Arrays that workers took in and sent"),
    "worker_starts": (Counter, "backend outcome", "Attempts to start a worker"),
    "worker_exits": (Counter, "backend reason", "Workers that ended"),
    "cache_events": (Counter, "backend cache event", "In workers' module caches and pools"),
    "cache_bytes": (Gauge, "backend cache", "Loaded payloads, and idle pooled memory"),
    "resident_bytes": (Gauge, "backend", "Connections' buffers"),
    "workers": (Gauge, "backend state", "Worker processes"),
    "queue_depth": (Gauge, "backend", "HTTP launches that wait"),
    "sockets": (Gauge, "", "Open HTTP connections"),
    "buffered_bytes": (Gauge, "", "Bodies that the server holds"),
    "pushes": (Counter, "outcome", "Pushes"),
    "reloads": (Counter, "outcome", "Changes to the file"),
    "stale": (Gauge, "", "1 while the file on disk is refused"),
    "ready": (Gauge, "", "1 if /readyz answers 200"),
    "process_exits": (Counter, "", "HTTP processes that ended and were replaced"),
    "actors_lost": (Counter, "backend", "Ray actors that were lost, alone or with their node"),
}
_PATIENCE = 2.0


def render(rows: Iterable[Row]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Rows(rows))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Rows(Collector):
    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = _summed(rows)

    def collect(self) -> Iterator[Metric]:
        families = {
            name: kind(f"kerndex_{name}", text, labels=labels.split())
            for name, (kind, labels, text) in _METRICS.items()
        }
        bounds = [*map(str, status.BOUNDS), "+Inf"]
        for name, labels, (*counts, value) in self._rows:
            buckets = [[*zip(bounds, accumulate(counts), strict=True)]] if counts else []
            families[name].add_metric(labels, *buckets, float(value))
        yield from families.values()


class Ledger:
    """Asks other processes for their rows. No total falls when one of them is slow, or has gone."""

    def __init__(self) -> None:
        self._latest: dict[Peer, list[Row]] = {}
        self._departed: list[Row] = []
        self._turn = asyncio.Lock()

    async def measure(self, peers: Iterable[Peer]) -> list[Row]:
        async with self._turn:
            await asyncio.gather(*map(self._ask, peers))
            gone = [self._latest.pop(peer) for peer in [*self._latest] if peer.ended.done()]
            totals = (row for row in chain(*gone) if _METRICS[row[0]][0] is not Gauge)
            self._departed = _summed([*self._departed, *totals])
            return [*self._departed, *chain(*self._latest.values())]

    async def _ask(self, peer: Peer) -> None:
        with contextlib.suppress(Error, TimeoutError):
            self._latest[peer] = await asyncio.wait_for(peer.call("measure"), _PATIENCE)


def _summed(rows: Iterable[Row]) -> list[Row]:
    sums: dict[tuple[str, tuple[str, ...]], Sequence[float]] = {}
    for name, labels, values in rows:
        key = name, (*labels,)
        sums[key] = [*map(add, sums[key], values)] if key in sums else values
    return [(*key, sums[key]) for key in sorted(sums)]
