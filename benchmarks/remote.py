"""Remote launches: small ones beside TVM RPC, large ones beside a bare socket, and HTTP ones beside FastAPI."""

import os
import socket
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import tvm
from tvm import rpc

import kerndex
from benchmarks.harness import (
    LARGE,
    build_examples,
    check,
    launch_body,
    launch_request,
    poster,
    running,
    saxpy_arrays,
    serving,
)
from benchmarks.local import build_for_tvm
from benchmarks.timing import Row, race, repeating

CALLS, ROUNDS = 2000, 15
BATCH = 100


@contextmanager
def tvm_session(folder):
    library = build_for_tvm(folder)
    server = rpc.Server(host="127.0.0.1", silent=True)  # Its default is every interface.
    try:
        session = rpc.connect("127.0.0.1", server.port)
        session.upload(str(library))
        yield session, session.load_module(library.name)
    finally:
        server.terminate()


def run(folder):
    path = build_examples(folder, "cpu_object")
    with serving(path) as (url, _), kerndex.connect(url, backend="cpu") as remote:
        with tvm_session(folder) as peer:
            yield from compare(remote, *peer)
        yield from large(url, remote)
        yield over_http(url)
    # Nobody is woken on another core then, which is most of TVM's time. No client of another machine has that.
    with on_one_core(), serving(path) as (url, _), kerndex.connect(url, "cpu") as remote, tvm_session(folder) as peer:
        for row in compare(remote, *peer):
            yield row._replace(work=f"{row.work}; all on one core", at_most=None, number=None)


@contextmanager
def on_one_core():
    os.sched_setaffinity(0, {min(cores := os.sched_getaffinity(0))})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def compare(remote, session, module):
    x, y = saxpy_arrays()
    saxpy, resident, by_value = remote.kernel("demo.saxpy", 1), module["resident"], module["by_value"]
    dx, dy, batched_y, their_y = remote.put(x), remote.put(y), remote.put(y), y.copy()
    tx, ty = (tvm.runtime.tensor(array, session.cpu()) for array in (x, y))

    def ours_resident(calls):
        for _ in range(calls):
            saxpy(x=dx, y=dy, a=2.0)

    def tvm_resident(calls):
        for _ in range(calls):
            resident(tx, ty, 2.0)

    def ours_arrays(calls):
        for _ in range(calls):
            saxpy(x=x, y=y, a=2.0)

    def tvm_arrays(calls):
        nonlocal their_y
        for _ in range(calls):
            their_y = np.frombuffer(by_value(x.tobytes(), their_y.tobytes(), 2.0), np.float32)

    def ours_batched(calls):
        with remote.batch():
            for _ in range(calls):
                saxpy(x=dx, y=batched_y, a=2.0)

    times = race(
        {side: side for side in (ours_resident, tvm_resident, ours_arrays, tvm_arrays)}, CALLS, ROUNDS, group=1
    )
    times |= race({ours_batched: ours_batched}, CALLS, ROUNDS, group=BATCH)
    for result in (dy.numpy(), ty.numpy(), y, their_y, batched_y.numpy()):
        check(result, 2 * x * CALLS * (ROUNDS + 1))
    peer = "TVM RPC", times[tvm_resident]
    yield Row("remote launch, resident buffers", times[ours_resident], *peer, at_most=0.5, number=1)
    yield Row(
        "remote launch, arrays both ways", times[ours_arrays], "TVM RPC", times[tvm_arrays], at_most=0.5, number=2
    )
    yield Row(f"remote launch, in batches of {BATCH}", times[ours_batched], *peer, at_most=0.1, number=3)


def large(url, remote):
    x, y = saxpy_arrays(LARGE)
    with (
        kerndex.connect(url, "cpu", shared_memory=False) as plain,
        running([sys.executable, "-m", "benchmarks.socket_peer"]) as (port, _),
        socket.create_connection(("127.0.0.1", int(port))) as bare,
    ):
        landing = y.copy()

        def exchange():
            bare.sendall(x)
            bare.sendall(landing)
            bare.recv_into(landing, 0, socket.MSG_WAITALL)

        sides = {each: partial(each.kernel("demo.saxpy"), x=x, y=y, a=2.0) for each in (plain, remote)}
        times = race({name: repeating(call) for name, call in {**sides, bare: exchange}.items()}, 8, ROUNDS, group=1)
    check(y, 2 * x * 2 * 8 * (ROUNDS + 1))
    floor = "bare socket", times[bare] / 1e3, "ms"
    yield Row("remote launch, large, over TCP", times[plain] / 1e3, *floor, at_most=1.25, number=4)
    yield Row("remote launch, large, shared memory", times[remote] / 1e3, *floor, at_most=0.35, number=5)


def over_http(url):
    with running([sys.executable, "-m", "benchmarks.fastapi_peer"]) as (peer, _):
        echo = poster(peer, launch_body())
        assert echo(decoded=True) == launch_body()
        times = race({"ours": repeating(launch_request(url)), "echo": repeating(echo)}, 500, 31, group=1)
    return Row("HTTP launch, small, msgpack", times["ours"], "FastAPI echo", times["echo"], at_most=1.0, number=6)
