"""Each feature through each interface, on small and large inputs."""

import http.client
import json
import shutil
import socket
import statistics
import subprocess
import sys
import time

import numpy as np

import kerndex
from benchmarks.harness import (
    EXAMPLES,
    LARGE,
    Row,
    build_examples,
    check,
    launch_request,
    race,
    repeating,
    running,
    saxpy_arrays,
    serving,
    timed,
)

PTX = b".version 8.0\n.target sm_80\n.entry k(.param .u64 x, .param .u32 n) {\n.reg .f32 %%f<4>; // %d\n%b}\n"
STEP = b"\tfma.rn.f32 \t%f1, %f2, %f3, %f1;\n" * 7 + b"\t// begin inline asm\n"


def run(folder):
    path = build_examples(folder, "cpu_object")
    with serving(path) as (url, _):
        yield from remote(url)
        yield from over_http(url)
        yield from commands(folder, path, url)
    yield Row("kerndex serve, until /readyz", statistics.median(until_ready(path) for _ in range(5)), unit="ms")
    yield from builds(folder)


def remote(url):
    x, y = saxpy_arrays(LARGE)
    with (
        kerndex.connect(url, backend="cpu") as session,
        running([sys.executable, "-m", "benchmarks.socket_peer"]) as (port, _),
        socket.create_connection(("127.0.0.1", int(port))) as bare,
    ):
        saxpy, landing = session.kernel("demo.saxpy"), y.copy()

        def bare_exchange():
            bare.sendall(x)
            bare.sendall(landing)
            bare.recv_into(landing, 0, socket.MSG_WAITALL)

        times = race({"ours": repeating(lambda: saxpy(x=x, y=y, a=2.0)), "bare": repeating(bare_exchange)}, 3)
        check(y, 2 * x * 3 * 16)
    yield Row("remote launch, 32 MiB up, 16 back", times["ours"] / 1e3, "bare socket", times["bare"] / 1e3, "ms")

    def first_result():
        time.sleep(0.6)  # For the next spare worker to be ready.
        started = time.perf_counter()
        with kerndex.connect(url, backend="cpu") as session:
            check(session.kernel("demo.sum")(np.ones(3, np.float32)), 3)
        return (time.perf_counter() - started) * 1e3

    yield Row("connect, load and first launch", statistics.median(first_result() for _ in range(5)), unit="ms")


def over_http(url):
    for n, calls in ((256, 200), (1 << 20, 1)):
        for kind in ("msgpack", "json"):
            taken = race({"": repeating(launch_request(url, n, kind))}, calls, 5)[""]
            yield Row(f"HTTP launch, n = {n:,}, {kind}", taken / 1e3, unit="ms")


def commands(folder, path, url):
    launch = ["demo.sum", "--backend", "cpu", "x=[1,2]"]
    for label, words in [
        ("ls FILE", ["ls", path]),
        ("ls URL", ["ls", url]),
        ("run FILE", ["run", path, *launch]),
        ("run URL", ["run", url, *launch]),
        ("build, up to date", ["build", EXAMPLES / "kernels.toml", "--format", "cpu", "-o", folder / "again.kdx"]),
    ]:
        yield Row(f"kerndex {label}", statistics.median(timed(*words) for _ in range(5)) * 1e3, unit="ms")


def until_ready(path):
    started = time.perf_counter()
    with serving(path) as (url, _):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        while time.perf_counter() < started + 60:
            connection.request("GET", "/readyz")
            if json.load(connection.getresponse())["status"] == "ready":
                return (time.perf_counter() - started) * 1e3
            time.sleep(0.005)
    raise TimeoutError("the server did not become ready")


def builds(folder):
    script = "import kerndex, sys; kerndex.build(*sys.argv[1:]); print(open('/proc/self/status').read())"
    for count, size in ((1000, 4096), (23_000, 187_000)):
        (project := folder / "project").mkdir()
        with (project / "kernels.toml").open("w") as manifest:
            for number in range(count):
                with (project / f"{number}.ptx").open("wb") as file:
                    file.write(PTX % (number, STEP * (size // len(STEP))))
                manifest.write(
                    f'[[kernel]]\ntarget = "k{number}"\nversion = 1\nargs = ["x: inout f32[n]", "n: u32"]\n'
                    f'grid = ["ceil_div(n, 256)"]\n'
                    f'[[kernel.build]]\nformat = "cuda_ptx"\nfile = "{number}.ptx"\nentry = "k"\n'
                )
        path, started = project / "many.kdx", time.perf_counter()
        status = subprocess.check_output([sys.executable, "-c", script, project / "kernels.toml", path], text=True)
        label = f"{count:,} kernels, {path.stat().st_size / 1e6:,.0f} MB"
        yield Row(f"build, {label}", time.perf_counter() - started, unit="s")
        yield Row(f"build, {label}, peak memory", int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6, unit="MB")
        yield Row(f"kerndex verify, {label}", timed("verify", path), unit="s")
        yield Row(f"kerndex ls, {label}", timed("ls", path), unit="s")
        yield Row(f"kerndex serve, {label}, until /readyz", until_ready(path) / 1e3, unit="s")
        shutil.rmtree(project)
