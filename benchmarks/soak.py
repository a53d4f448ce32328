"""32 clients make a million launches and check each result, while workers are killed at random."""

import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np

import kerndex
from benchmarks.harness import serving
from benchmarks.recovery import Http, build_faults
from benchmarks.timing import Row

CLIENTS, LAUNCHES = 32, int(os.environ.get("SOAK_LAUNCHES", 1_000_000))
HTTP_CLIENTS = 8
SECONDS_BETWEEN_KILLS = 0.4
HANG = 60
EXPECTED = {"kernel_crashed", "buffer_lost"}


def over_http(url, numbers):
    """Each of these yields how many launches it has checked, or an error's code, or "wrong"."""
    web = Http(url)
    while True:
        x, a = numbers.integers(0, 1000, 16).tolist(), int(numbers.integers(1, 1000))
        answer = web.launch("scale", {"x": x, "a": a})
        yield answer.get("code") or (answer["outputs"]["y"] == [a * each for each in x] or "wrong")


def over_a_connection(url, numbers):
    remote = scale = None
    while True:
        try:
            remote = remote or kerndex.connect(url, backend="cpu")
            scale = scale or remote.kernel("scale")
            x = numbers.integers(0, 1000, numbers.choice([1, 256, 20_000], p=[0.45, 0.45, 0.1])).astype(np.float32)
            factors = numbers.integers(1, 1000, 20).tolist()
            if numbers.random() < 0.5:
                for a in factors:
                    yield np.array_equal(scale(x, a=a), a * x) or "wrong"
                continue
            dx, dy = remote.put(x), remote.zeros(len(factors) * x.size, "f32")
            with remote.batch():
                for row, a in enumerate(factors):
                    scale(dx, dy[row * x.size : (row + 1) * x.size], a=a)
            yield len(factors) if np.array_equal(dy.numpy(), np.outer(factors, x).ravel()) else "wrong"
        except kerndex.Error as error:
            yield error.code


def client(number, url, done, results):
    failures, longest, last = Counter(), 0, time.monotonic()
    for outcome in (over_http if number < HTTP_CLIENTS else over_a_connection)(url, np.random.default_rng(number)):
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
        if isinstance(outcome, str):
            failures[outcome] += 1
        else:
            done[number] += outcome
        if done[CLIENTS]:
            break
    results.put((failures, longest))


def footprint(pid):
    """Megabytes of memory, and descriptors."""
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / 1e6, len(os.listdir(f"/proc/{pid}/fd"))


def run(folder):
    context, chance = multiprocessing.get_context("fork"), random.Random(1)
    done, results = context.RawArray("q", CLIENTS + 1), context.Queue()
    with serving(build_faults(folder)) as (url, server):
        web = Http(url)
        web.launch("scale", {"x": [1], "a": 1})
        web.until_warm()
        clients = [
            context.Process(target=client, args=(number, url, done, results), daemon=True) for number in range(CLIENTS)
        ]
        before, started, samples, kills = footprint(server.pid), time.monotonic(), [], 0
        for each in clients:
            each.start()
        progress = (0, started)
        while (launches := sum(done[:CLIENTS])) < LAUNCHES:
            progress = progress if launches == progress[0] else (launches, time.monotonic())
            assert time.monotonic() - progress[1] < HANG, "every client hangs"
            time.sleep(chance.expovariate(1 / SECONDS_BETWEEN_KILLS))
            workers = web.workers()
            with contextlib.suppress(OSError, statistics.StatisticsError):
                theirs = [footprint(each["pid"]) for each in workers if each["state"] in ("busy", "connected")]
                memory, descriptors = footprint(server.pid)
                # The number of workers swings with the kills. Each takes four descriptors, and its client two.
                descriptors -= sum(4 + 2 * (each["state"] == "connected") for each in workers)
                samples.append((memory, descriptors, *map(statistics.median, zip(*theirs or [(0, 0)], strict=True))))
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(workers)["pid"], signal.SIGKILL)
                kills += 1
        done[CLIENTS], seconds = 1, time.monotonic() - started
        reports = [results.get(timeout=HANG) for _ in clients]
        for each in clients:
            each.join()
        web.until_warm()
        web.launch("scale", {"x": [1], "a": 1})
        after, left = footprint(server.pid), len(web.workers())

    failures = sum((each for each, _ in reports), Counter())
    print(f"{launches:,} right results ({sum(done[:HTTP_CLIENTS]):,} over HTTP) in {seconds:.0f} s, and {kills} kills")
    print(f"failed calls: {dict(failures)}; the least served client had {min(done[:CLIENTS]):,} results")
    print(f"the server's descriptors: {before[1]} before, {after[1]} after with {left} workers")
    assert failures.keys() <= EXPECTED, "a result was wrong, or an error was not that of a killed worker"
    yield Row("failed calls", failures.total(), "kills", kills, "", at_most=1)
    yield Row("the longest call", max(longest for _, longest in reports), "a hang", HANG, "s", at_most=1)
    quarter = len(samples) // 4
    early, late = (
        map(statistics.median, zip(*part, strict=True)) for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    names = [
        ("server's memory", "MB"),
        ("server's own descriptors", ""),
        ("a worker's memory", "MB"),
        ("a worker's descriptors", ""),
    ]
    for (name, unit), first, last in zip(names, early, late, strict=True):
        yield Row(f"{name}, last quarter", last, "second quarter", first, unit, at_most=1.05)
