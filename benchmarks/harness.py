"""The servers, registries and requests that the suites share."""

import http.client
import json
import os
import resource
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgpack
import numpy as np

import kerndex
from benchmarks.timing import Row
from kerndex.formats.variant import Variant
from kerndex.registry.writer import Item, write_registry

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
KERNDEX = [sys.executable, "-m", "kerndex"]
SMALL, LARGE = 256, 1 << 22
SIZES = ((1000, 4096), (10_000, 4096), (100_000, 4096), (23_000, 187_000))
"""Kernels, and the bytes of each."""


class Missing(Exception):
    """A suite cannot run on this machine."""


def saxpy_arrays(n=SMALL):
    """Small whole numbers, so that any count of launches up to a million has an exact result."""
    return np.random.default_rng(n).integers(1, 4, n, np.int8).astype(np.float32), np.zeros(n, np.float32)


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
    def spell(array):
        return array.tolist() if kind == "json" else {"dtype": "f32", "shape": [n], "data": array.tobytes()}

    x, y = map(spell, saxpy_arrays(n))
    return {"backend": "cpu", "args": {"x": x, "y": y, "a": 2}}


def poster(url, request, kind="msgpack", kernel="demo.saxpy"):
    connection, headers = (
        http.client.HTTPConnection(url.removeprefix("http://")),
        {"Content-Type": f"application/{kind}"},
    )
    body, path = (
        json.dumps(request).encode() if kind == "json" else msgpack.packb(request),
        f"/v1/kernels/{kernel}/1/launch",
    )

    def post(decoded=False):
        connection.request("POST", path, body, headers)
        answer = (response := connection.getresponse()).read()
        assert response.status == 200, answer
        return (json.loads if kind == "json" else msgpack.unpackb)(answer) if decoded else answer

    return post


def launch_request(url, n=SMALL, kind="msgpack"):
    """What makes one saxpy launch over HTTP. Its answer is checked here."""
    y = (post := poster(url, launch_body(n, kind), kind))(decoded=True)["outputs"]["y"]
    check(y if kind == "json" else np.frombuffer(y["data"], np.float32), 2 * saxpy_arrays(n)[0])
    return post


def get(connection, route):
    connection.request("GET", route)
    with connection.getresponse() as response:
        assert response.status == 200
        return response.read()


def await_ready(url):
    connection, give_up = http.client.HTTPConnection(url.removeprefix("http://")), time.monotonic() + 60
    while time.monotonic() < give_up:
        connection.request("GET", "/readyz")
        if json.load(connection.getresponse())["status"] == "ready":
            return
        time.sleep(0.005)
    raise TimeoutError(f"{url} did not become ready")


def until_ready(path):
    """Seconds."""
    started = time.perf_counter()
    with serving(path) as (url, _):
        await_ready(url)
        return time.perf_counter() - started


def growth(runs):
    """Rows from the work, amount and unit that each of `SIZES` yields. Ten times as many may cost about ten times."""
    earlier = {}
    for count, size, results in runs:
        for work, amount, unit in results:
            earlier[work, count, size] = amount
            tenth = earlier.get((work, count // 10, size))
            peer = {"peer": "a tenth as many", "theirs": tenth, "at_most": 12} if tenth else {}
            yield Row(f"{work}; {count:,} kernels of {size // 1000} KB", amount, unit=unit, **peer)
