"""A server from its start to its end: spares, readiness, draining, and what it leaves behind."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import FOR_EVER, assert_problem, eventually, is_alive, one, refused, serving, write

import kerndex
from kerndex.registry.snapshot import IN_BACKGROUND_FROM


def test_killed_spares_are_replaced_and_idle_workers_rest(registry_path):
    def cpu_time(pid):
        return Path(f"/proc/{pid}/schedstat").read_text().split()[0]

    with serving(registry_path, "--spares", "3") as server:
        eventually(lambda: len(server.pids("idle")) == 3)
        for pid in (first := server.pids("idle")):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: len(server.pids("idle") - first) == 3)
        with kerndex.connect(server.url, backend="cpu") as remote:
            assert remote.kernel("test.write")()[0] == 2
            (pid,) = server.pids("connected")
            eventually(lambda: cpu_time(pid) == (threading.Event().wait(0.2) or cpu_time(pid)))
        eventually(lambda: not is_alive(pid))


def test_a_worker_that_cannot_start_backs_off_and_says_why(registry_path, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ImportError('the disk is on fire')")
    with serving(registry_path, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])) as server:

        def waits():
            return [each["retry_in"] for each in server.events("worker_start_failed") if each["backend"] == "cpu"]

        eventually(lambda: len(waits()) >= 3)
        assert all(later == 2 * earlier for earlier, later in pairwise(waits()))
        assert_problem(server.request("/readyz"), 503, "overloaded", "ImportError: the disk is on fire")
        assert (server.request("/healthz").status, server.metric("ready")) == (200, 0)
        assert server.request("/v1/kernels/demo.saxpy/1/cpu_object/payload").status == 200
        assert_problem(server.launch("test.write"), 503, "overloaded", "could not start")
        with refused("overloaded", "the disk is on fire"):
            kerndex.connect(server.url, backend="cpu")
        (tmp_path / "numpy.py").unlink()
        eventually(lambda: server.request("/readyz").status == 200)
        assert server.launch("test.write").status == 200


def test_asking_for_a_device_that_is_not_there_leaves_the_server_ready(server):
    eventually(lambda: server.request("/readyz").status == 200)
    assert_problem(server.launch("test.write", "cuda:77"), 409, "unavailable", "cuda")
    assert "cuda:77" not in server.request("/readyz").json()["backends"]
    assert b"cuda:77" not in server.request("/metrics").body


def test_without_the_cuda_extra_the_error_says_to_install_it(registry_path, tmp_path):
    (tmp_path / "cuda.py").write_text("")
    with serving(registry_path, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])) as server:
        assert_problem(server.launch("test.write", "cuda"), 409, "unavailable", "kerndex's cuda extra")
        eventually(lambda: server.request("/readyz").status == 200)


def test_sigterm_lets_running_and_queued_calls_finish(registry_path):
    with serving(registry_path, "--workers", "1") as server, ThreadPoolExecutor(3) as threads:
        resting, working = (kerndex.connect(server.url, backend="cpu") for _ in range(2))
        nap, count = working.kernel("test.nap"), working.put(one())

        def batch():
            with working.batch():
                for _ in range(200):
                    nap(count, 5000)
                return nap(one(), 0)[0]

        launches = [threads.submit(server.launch, "test.nap", y=[n], microseconds=1_000_000) for n in range(2)]
        eventually(lambda: server.metric("queue_depth") == 1)
        batched = threads.submit(batch)
        eventually(lambda: server.metric("launches_total", transport="connection"))
        for pid in (*server.pids("busy"), *server.pids("connected"), server.process.pid):
            os.kill(pid, signal.SIGTERM)  # As systemd does.
        assert [each.result().json()["outputs"]["y"] for each in launches] == [[1], [2]]
        assert (batched.result(), server.process.wait(20)) == (1, 0)
        for remote in (resting, working):
            with refused("unreachable", server.url):
                remote.kernel("test.write")
        # A GPU's first worker may become ready at any time.
        events = [each["event"] for each in server.events() if each["event"] != "backend_ready"]
        assert events[-2:] == ["draining", "stopped"]


def test_a_client_that_keeps_calling_does_not_hold_up_a_drain(registry_path):
    with serving(registry_path, "--limit", "drain=1000") as server, kerndex.connect(server.url, "cpu") as remote:
        nap = remote.kernel("test.nap")
        server.process.terminate()
        with refused("overloaded", "the server is stopping"):
            while True:
                assert nap(one(), 1000) == 1
        assert server.process.wait(20) == 0


def test_a_drain_has_an_end(registry_path):
    with serving(registry_path, "--limit", "drain=0.5") as server, ThreadPoolExecutor(2) as threads:
        spin = kerndex.connect(server.url, backend="cpu").kernel("test.spin")
        calls = threads.submit(spin, one(), FOR_EVER), threads.submit(server.launch, "test.spin", y=[0], turns=FOR_EVER)
        eventually(lambda: server.pids("busy"))
        server.process.terminate()
        with refused("overloaded", "the server is stopping"):
            calls[0].result()
        assert_problem(calls[1].result(), 503, "overloaded", "the server is stopping")
        assert server.process.wait(20) == 0
        assert [each["kernel"] for each in server.events("worker_ended")] == ["test.spin.v1"] * 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_its_server(registry_path, backend, how):
    shared, beside = set(os.listdir("/dev/shm")), set(registry_path.parent.iterdir())
    with serving(registry_path, "--limit", "drain=0.2") as server, ThreadPoolExecutor(1) as thread:
        remote = kerndex.connect(server.url, backend=backend)
        call = thread.submit(remote.kernel("test.spin"), one(), FOR_EVER)
        pids = [worker["pid"] for worker in server.workers()]
        server.process.send_signal(how)
        server.process.wait(30)
        eventually(lambda: not any(map(is_alive, pids)))
        with refused("unreachable" if how == signal.SIGKILL else "overloaded"):
            call.result()
        with refused("unreachable", server.url):
            remote.kernel("test.write")
    assert (set(os.listdir("/dev/shm")) - shared, set(registry_path.parent.iterdir())) == (set(), beside)


@pytest.mark.parametrize("size", [1000, 2 * IN_BACKGROUND_FROM])
def test_overwriting_the_file_does_not_reach_a_running_server(tmp_path, size):
    payload = np.random.default_rng(size).bytes(size)
    write(tmp_path / "live.kdx", (payload, {}))
    with serving(tmp_path / "live.kdx") as server:
        for contents in (b"", bytes(size // 2)):
            (tmp_path / "live.kdx").write_bytes(contents)
            assert server.request("/v1/kernels/k/1/cuda_ptx/payload").body == payload


def test_a_damaged_payload_is_never_run_and_spoils_no_other(registry, registry_path, tmp_path):
    data = bytearray(registry_path.read_bytes())
    data[data.index(registry.find("demo.saxpy").payload) + 100] ^= 1
    (tmp_path / "k.kdx").write_bytes(data)
    with serving(tmp_path / "k.kdx") as server, kerndex.connect(server.url, backend="cpu") as remote:
        assert_problem(server.launch("demo.saxpy", x=[1], y=[1], a=1), 500, "corrupt", "demo.saxpy")
        with refused("corrupt", "demo.saxpy"):
            remote.kernel("demo.saxpy")
        assert "demo.saxpy" in eventually(lambda: server.events("registry_damaged"))[0]["cause"]
        assert remote.kernel("test.write")()[0] == 2
