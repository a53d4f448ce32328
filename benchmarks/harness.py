"""Timing that is fair to both sides, and the servers and registries that the suites share."""

import http.client
import json
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np

import kerndex
from kerndex.formats.variant import Variant
from kerndex.registry.writer import Item, write_registry

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
KERNDEX = [sys.executable, "-m", "kerndex"]
LAUNCH = "/v1/kernels/demo.saxpy/1/launch"
SMALL, LARGE = 256, 1 << 22


class Missing(Exception):
    """A suite cannot run on this machine."""


class Row(NamedTuple):
    work: str
    ours: float
    peer: str = ""
    theirs: float = 0.0
    unit: str = "µs"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def holds(self):
        ratio = self.ours / self.theirs if self.peer else 0
        return (self.at_most is None or ratio <= self.at_most) and (self.at_least is None or ratio >= self.at_least)

    def __str__(self):
        text = f"{self.work:<58} {self.ours:>10,.2f} {self.unit:<4}"
        if self.peer:
            text += f" {self.peer:<22} {self.theirs:>10,.2f}  ratio {self.ours / self.theirs:.3f}"
        if self.at_most or self.at_least:
            target = f"<= {self.at_most}" if self.at_most else f">= {self.at_least}"
            text += f", target {target}: {'holds' if self.holds else 'MISSED'}"
        return text


def race(sides, calls, rounds=15, after=None):
    """Each side's median microseconds a call. Sides take turns, so that a drifting machine favours none.

    A side is a function that makes `calls` calls. The first round warms up; `after` runs off the clock.
    """
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            started = time.perf_counter()
            side(calls)
            times[name].append((time.perf_counter() - started) / calls * 1e6)
            if after:
                after()
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def repeating(call):
    def side(calls):
        for _ in range(calls):
            call()

    return side


def saxpy_arrays(n=SMALL):
    """Small whole numbers, so that any count of launches up to a million has an exact result."""
    return np.random.default_rng(n).integers(1, 4, n).astype(np.float32), np.zeros(n, np.float32)


def check(actual, expected):
    np.testing.assert_array_equal(actual, expected)


def build_examples(folder, *formats):
    kerndex.build(EXAMPLES / "kernels.toml", folder / "demo.kdx", formats=formats)
    return folder / "demo.kdx"


def target(number):
    return f"bench.kernel{number:07d}"


def payload(number, size):
    return number.to_bytes(8, "little") * (size // 8)


def write_many(path, keys, size, then=()):
    fields = {"version": 1, "format": "cuda_ptx", "arch": "sm_80", "entry": "k", "args": ["x: inout f32[n]", "n: u32"]}
    numbers = range(keys) if isinstance(keys, int) else keys
    write_registry(
        path, chain((Item(Variant({**fields, "target": target(i)}), [payload(i, size)]) for i in numbers), then)
    )
    return path


def timed(*words, **environment):
    """Seconds for one command."""
    started = time.perf_counter()
    subprocess.run([*KERNDEX, *words], check=True, capture_output=True, env=os.environ | environment)
    return time.perf_counter() - started


@contextmanager
def running(command, **environment):
    """A server that prints its URL at the end of its first line. Yields that, and the process."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=os.environ | environment) as server:
        try:
            yield server.stdout.readline().split()[-1], server
        finally:
            server.terminate()


@contextmanager
def nginx(root, sendfile="off"):
    """One worker with its files kept open. On loopback, sendfile is often the slower way."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin:{ROOT}/.venv/nginx/usr/sbin")
    if not program:
        raise Missing("nginx is not installed (it is a system package)")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        Path(folder, "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; "
            f"{''.join(f'{kind}_temp_path {folder}; ' for kind in kinds)} sendfile {sendfile}; tcp_nopush on; "
            f"output_buffers 2 1m; keepalive_requests 1000000000; open_file_cache max=30000 inactive=1h; "
            f"open_file_cache_valid 1h; server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
        with subprocess.Popen([program, "-e", "stderr", "-c", f"{folder}/nginx.conf"]) as process:
            try:
                time.sleep(0.3)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()


def serving(registry, *options, **environment):
    return running([*KERNDEX, "serve", registry, "--port", "0", "--log-level", "error", *options], **environment)


def launch_body(n=SMALL, kind="msgpack"):
    x, y = saxpy_arrays(n)
    if kind == "json":
        return json.dumps({"backend": "cpu", "args": {"x": x.tolist(), "y": y.tolist(), "a": 2}}).encode()
    raw = {name: {"dtype": "f32", "shape": [n], "data": each.tobytes()} for name, each in (("x", x), ("y", y))}
    return msgpack.packb({"backend": "cpu", "args": {**raw, "a": 2}})


def poster(url, body, kind="msgpack"):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def post():
        connection.request("POST", LAUNCH, body, {"Content-Type": f"application/{kind}"})
        return connection.getresponse().read()

    return post


def launch_request(url, n=SMALL, kind="msgpack"):
    """What makes one saxpy launch over HTTP. Its answer is checked here."""
    post = poster(url, launch_body(n, kind), kind)
    y = (json.loads if kind == "json" else msgpack.unpackb)(post())["outputs"]["y"]
    check(y if kind == "json" else np.frombuffer(y["data"], np.float32), 2 * saxpy_arrays(n)[0])
    return post
