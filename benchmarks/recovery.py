"""How soon a server works again after a fault, and how look-ups fare while every worker is busy."""

import contextlib
import http.client
import json
import os
import statistics
import time

import numpy as np

import kerndex
from benchmarks.harness import ROOT, check, serving
from benchmarks.timing import Row
from kerndex.launch.machine import may_have_gpu

FOR_EVER = 2**63
TARGETS = {"cpu": 100, "cuda": 500}


def build_faults(folder):
    """The tests' own kernels."""
    formats = [{"format": "cpu_object", "source": ROOT / "tests/kernels/probes.c"}]
    formats += [{"format": "cuda_ptx", "source": ROOT / "tests/kernels/probes.cu"}] * may_have_gpu()
    args = {
        "crash": ["y: inout i32[1]", "where: u64"],
        "spin": ["y: inout i32[1]", "turns: u64"],
        "scale": ["x: in f32[n]", "y: out f32[n]", "n: u32", "a: f32"],
    }
    kernels = [
        {"target": name, "version": 1, "args": each, "build": [{**build, "entry": name} for build in formats]}
        for name, each in args.items()
    ]
    kerndex.build(kernels, folder / "faults.kdx")
    return folder / "faults.kdx"


class Http:
    def __init__(self, url):
        self.connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)

    def get(self, path):
        self.connection.request("GET", path)
        return self.connection.getresponse().read()

    def send(self, name, args, backend="cpu", deadline=30):
        body = json.dumps({"backend": backend, "args": args, "deadline": deadline}).encode()
        self.connection.request("POST", f"/v1/kernels/{name}/1/launch", body, {"Content-Type": "application/json"})

    def launch(self, *request):
        self.send(*request)
        return json.load(self.connection.getresponse())

    def workers(self):
        return json.loads(self.get("/v1/workers"))["workers"]

    def until_warm(self):
        time.sleep(0.3)
        while any(worker["state"] == "starting" for worker in self.workers()):
            time.sleep(0.05)


def run(folder):
    with serving(build_faults(folder)) as (url, _):
        for backend in ["cpu", "cuda"] if may_have_gpu() else ["cpu"]:
            yield from after_faults(url, backend)
        yield from while_busy(url)


def after_faults(url, backend):
    web, y = Http(url), np.zeros(1, np.int32)
    with kerndex.connect(url, backend=backend, deadline=0.2) as remote:
        crash, spin = remote.kernel("crash"), remote.kernel("spin")
        ways = {
            "connection, crash": (lambda: crash(y, 8), lambda: crash(y * 0, 0)),
            "connection, deadline": (lambda: spin(y, FOR_EVER), lambda: crash(y * 0, 0)),
            "HTTP, crash": (
                lambda: web.launch("crash", {"y": [0], "where": 8}, backend),
                lambda: web.launch("crash", {"y": [0], "where": 0}, backend)["outputs"]["y"],
            ),
        }
        for label, (fail, work) in ways.items():
            failing, following = [], []
            for _ in range(7):
                work()
                web.until_warm()
                started = time.perf_counter()
                with contextlib.suppress(kerndex.KernelCrashed, kerndex.DeadlineExceeded):
                    fail()
                failed = time.perf_counter()
                check(work(), 1)
                following.append((time.perf_counter() - failed) * 1e3)
                failing.append((failed - started - 0.2 * label.endswith("deadline")) * 1e3)
            yield Row(f"{backend}, {label}: until the error", statistics.median(failing), unit="ms")
            yield Row(
                f"{backend}, {label}: next launch, worst", max(following), "allowed", TARGETS[backend], "ms", at_most=1
            )


def while_busy(url):
    def latencies():
        times = []
        for _ in range(1000):
            time.sleep(0.001)
            started = time.perf_counter()
            assert json.loads(web.get("/v1/kernels/spin/1/cpu_object"))["entry"] == "spin"
            times.append((time.perf_counter() - started) * 1e6)
        return statistics.median(times), statistics.quantiles(times, n=100)[98]

    web, hogs = Http(url), [Http(url) for _ in range(len(os.sched_getaffinity(0)) + 100)]
    web.until_warm()
    quiet = latencies()
    for hog in hogs:
        hog.send("spin", {"y": [0], "turns": FOR_EVER}, deadline=60)
    web.until_warm()
    busy = latencies()
    for hog in hogs:
        hog.connection.close()
    for label, ours, theirs in zip(("median", "99th percentile"), busy, quiet, strict=True):
        yield Row(f"GET of a record, every core spinning, {label}", ours, "on a quiet server", theirs)
