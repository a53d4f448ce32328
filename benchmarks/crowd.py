"""1, 8 and 64 client processes at once; and whether polling slows a machine that is busy."""

import multiprocessing
import os
import statistics
import time

import kerndex
from benchmarks.harness import build_examples, check, launch_request, saxpy_arrays, serving
from benchmarks.timing import Rate, Row, Timing
from kerndex.service import wire

SECONDS, ROUNDS = 0.5, 21
NO_POLLING = "import kerndex.service.wire as wire; wire.POLL_SECONDS = 0"


def run(folder):
    path = build_examples(folder, "cpu_object")
    (folder / "sitecustomize.py").write_text(NO_POLLING)
    patched = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with serving(path) as (polling, _), serving(path, PYTHONPATH=patched) as (sleeping, _):
        for way in (over_a_connection, over_http):
            for count in (1, 8, 64):
                ours, theirs = crowds(way, count, {polling: True, sleeping: False})
                label = f"{count} client{'s' * (count > 1)}, {way.__name__.replace('_', ' ')}"
                yield Row(label, ours, "polling off", theirs, "/s", at_least=1.0 if count == 64 else None)


def over_a_connection(url):
    remote, (x, y) = kerndex.connect(url, "cpu"), saxpy_arrays()
    call = remote.kernel("demo.saxpy").bind(x=remote.put(x), y=(total := remote.put(y)), a=2.0)
    return call, lambda count: check(total.numpy(), 2 * x * count)


def over_http(url):
    first = (post := launch_request(url))(decoded=True)["outputs"]
    return post, lambda count: check(post(decoded=True)["outputs"], first)


def client(way, url, polls, pipe):
    wire.POLL_SECONDS *= polls
    (call, verify), count, clock = way(url), 0, time.perf_counter
    pipe.send(None)
    while start := pipe.recv():
        time.sleep(max(start - clock(), 0))
        times, now = [], clock()
        while now < start + SECONDS:
            call()
            times.append(-now + (now := clock()))
        verify(count := count + len(times))
        time.sleep(0.1)  # Until all are off the clock.
        pipe.send(times)


def crowds(way, count, servers):
    """They take turns."""
    context, pipes, processes = multiprocessing.get_context("fork"), {url: [] for url in servers}, []
    for url in [*servers] * count:
        ours, theirs = context.Pipe()
        pipes[url].append(ours)
        processes.append(context.Process(target=client, args=(way, url, servers[url], theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        ours.recv()
    time.sleep(1)  # For the spares to start.
    rounds = {url: [] for url in servers}
    for url in [*servers] * ROUNDS:
        start = time.perf_counter() + 0.05
        for pipe in pipes[url]:
            pipe.send(start)
        rounds[url].append([1e6 * each for pipe in pipes[url] for each in pipe.recv()])
    for pipe in (pipe for each in pipes.values() for pipe in each):
        pipe.send(None)
    for process in processes:
        process.join()
    return [
        Rate(statistics.median(map(len, each)) / SECONDS, Timing.of([taken for times in each for taken in times]))
        for each in rounds.values()
    ]
