"""GET /metrics. Nothing is worked out until it is asked for, so a look-up or a launch pays only for an addition."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kerndex.service import status
from kerndex.service.holdings import Holdings
from kerndex.service.supervisor import Supervisor

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Values = Mapping[Any, float]
"""By tuples of labels' values."""


class Metrics(Collector):
    def __init__(self, supervisor: Supervisor, holdings: Holdings, sockets: Callable[[], int]) -> None:
        self._supervisor, self._holdings, self._sockets = supervisor, holdings, sockets
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        supervisor, tally = self._supervisor, self._supervisor.tally
        crews = {name: crew for name, crew in supervisor.crews.items() if crew.has_started}
        workers = [worker for worker in supervisor.workers if worker.backend in crews]
        pages = tally.pages(workers)

        def summed(slots: Mapping[Any, int]) -> Values:
            """By backend, and then by the labels that `slots` gives."""
            sums: dict[tuple[str, ...], float] = {}
            for (backend, _), page in pages.items():
                for labels, slot in slots.items():
                    sums[backend, *labels] = sums.get((backend, *labels), 0) + page[slot]
            return sums

        yield _counter("lookups", "Look-ups, with each key of a batch as one", "route outcome", tally.lookups)
        yield _counter("launches", "Launches", "backend transport outcome", _launches(tally.launches, pages))
        refusals = Counter(tally.refusals)
        refusals.update(
            {(name,): int(sum(page[slot] for page in pages.values())) for name, slot in status.REFUSALS.items()}
        )
        yield _counter("refusals", "Requests refused by the guard or by a limit", "cause", refusals)
        kernel_times = {key: [*page[status.BUCKETS :], page[status.KERNEL_SECONDS]] for key, page in pages.items()}
        yield _histogram("kernel_seconds", "Finished launches", "backend transport", kernel_times)
        yield _histogram("queue_seconds", "HTTP launches' waits", "backend", {(b,): w for b, w in tally.waits.items()})
        moving = {key: page[status.TRANSFER_SECONDS] for key, page in pages.items()}
        yield _counter("transfer_seconds", "Workers' time taking in and sending arrays", "backend transport", moving)
        moved = summed({("in",): status.BYTES_IN, ("out",): status.BYTES_OUT})
        yield _counter("transfer_bytes", "Arrays that workers took in and sent", "backend direction", moved)
        yield _counter("worker_starts", "Attempts to start a worker", "backend outcome", tally.starts)
        yield _counter("worker_exits", "Workers that ended", "backend reason", tally.exits)
        events = {
            ("modules", "hit"): status.MODULE_HITS,
            ("modules", "miss"): status.MODULE_MISSES,
            ("modules", "eviction"): status.MODULE_EVICTIONS,
            ("buffers", "hit"): status.POOL_HITS,
            ("buffers", "miss"): status.POOL_MISSES,
        }
        yield _counter("cache_events", "In workers' module caches and pools", "backend cache event", summed(events))
        held = summed({("modules",): status.MODULE_BYTES, ("buffers",): status.POOL_BYTES})
        yield _gauge("cache_bytes", "Loaded payloads, and idle pooled memory", "backend cache", held)
        yield _gauge("resident_bytes", "Connections' buffers", "backend", summed({(): status.RESIDENT_BYTES}))
        states = Counter((worker.backend, worker.state) for worker in workers if worker.state != "ended")
        every = {(b, state): states[b, state] for b in crews for state in ("starting", "idle", "busy", "connected")}
        yield _gauge("workers", "Worker processes", "backend state", every)
        yield _gauge("queue_depth", "HTTP launches that wait", "backend", {(b,): c.queued for b, c in crews.items()})
        yield _gauge("sockets", "Open HTTP connections", "", {(): self._sockets()})
        yield _gauge("buffered_bytes", "Bodies that the server holds", "", {(): supervisor.budget.held})
        holdings = self._holdings
        yield _counter("pushes", "Pushes", "outcome", {(k,): n for k, n in holdings.pushes.items()})
        yield _counter("reloads", "Changes to the file", "outcome", {(k,): n for k, n in holdings.reloads.items()})
        yield _gauge("stale", "1 while the file on disk is refused", "", {(): holdings.refusal is not None})
        yield _gauge("ready", "1 if /readyz answers 200", "", {(): supervisor.readiness()[0]})


def _launches(counted: Values, pages: Mapping[tuple[str, str], list[float]]) -> Values:
    launches = dict(counted)
    for (backend, transport), page in pages.items():
        if transport == "connection":
            failures = {code: page[slot] for code, slot in status.FAILURES.items() if page[slot]}
            for outcome, count in {"ok": sum(page[status.BUCKETS :]), **failures}.items():
                launches[backend, transport, outcome] = launches.get((backend, transport, outcome), 0) + count
    return launches


def _counter(name: str, text: str, labels: str, values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"kerndex_{name}", text, labels=labels.split()), values)


def _gauge(name: str, text: str, labels: str, values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"kerndex_{name}", text, labels=labels.split()), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for key, value in sorted(values.items()):
        family.add_metric(key, float(value))
    return family


def _histogram(name: str, text: str, labels: str, values: Mapping[Any, Sequence[float]]) -> Metric:
    family = HistogramMetricFamily(f"kerndex_{name}", text, labels=labels.split())
    bounds = [*map(str, status.BOUNDS), "+Inf"]
    for key, (*counts, total) in sorted(values.items()):
        family.add_metric(key, list(zip(bounds, accumulate(counts), strict=True)), total)
    return family
