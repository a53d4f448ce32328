"""Small remote launches, beside TVM RPC."""

from contextlib import contextmanager

import numpy as np
import tvm
from tvm import rpc

import kerndex
from benchmarks.harness import Row, build_examples, check, race, saxpy_arrays, serving
from benchmarks.local import build_for_tvm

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
    with (
        serving(build_examples(folder, "cpu_object")) as (url, _),
        kerndex.connect(url, backend="cpu") as remote,
        tvm_session(folder) as (session, module),
    ):
        yield from compare(remote, session, module)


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
        for _ in range(calls // BATCH):
            with remote.batch():
                for _ in range(BATCH):
                    saxpy(x=dx, y=batched_y, a=2.0)

    sides = [ours_resident, tvm_resident, ours_arrays, tvm_arrays, ours_batched]
    times = race({side: side for side in sides}, CALLS, ROUNDS)
    for result in (dy.numpy(), ty.numpy(), y, their_y, batched_y.numpy()):
        check(result, 2 * x * CALLS * (ROUNDS + 1))
    yield Row("remote launch, resident buffers", times[ours_resident], "TVM RPC", times[tvm_resident], at_most=0.5)
    yield Row(
        "remote launch, arrays both ways", times[ours_arrays], "TVM RPC, as bytes", times[tvm_arrays], at_most=0.5
    )
    yield Row(f"remote launch, in batches of {BATCH}", times[ours_batched], "TVM RPC", times[tvm_resident], at_most=0.1)
