"""Crashes, overruns and hang-ups cost one call and one worker, and nothing else."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import eventually, floats, is_alive, refused, serving, write

import kerndex
from kerndex.registry.snapshot import IN_BACKGROUND_FROM
from kerndex.service.channel import Channel

FOR_EVER = 2**63
CAUSES = {"cpu": "SIGSEGV", "cuda": "CUDA_ERROR_ILLEGAL_ADDRESS"}


def one():
    return np.zeros(1, np.int32)


def test_a_crash_costs_the_buffers_but_not_the_connection_or_the_neighbours(server, backend):
    with kerndex.connect(server.url, backend=backend) as remote, kerndex.connect(server.url, backend=backend) as other:
        crash, old, theirs = remote.kernel("test.crash"), remote.put(one()), other.put(floats(7))
        with refused("kernel_crashed", "test.crash.v1: ", CAUSES[backend]):
            crash(old, 8)
        assert crash(one(), 0) == crash(remote.put(one()), 0).numpy() == 1
        for use in (old.numpy, lambda: crash(old, 0)):
            with refused("buffer_lost"):
                use()
        assert theirs.numpy() == 7


@pytest.mark.parametrize("before", [2, 150])
def test_a_crash_in_a_batch_has_its_index_and_earlier_results_arrive(server, backend, before):
    with kerndex.connect(server.url, backend=backend) as remote:
        crash, resident, early, late = remote.kernel("test.crash"), remote.put(one()), one(), one()
        with refused("kernel_crashed", "test.crash.v1: ") as caught, remote.batch():
            crash(early, 0)
            for _ in range(before - 1):
                crash(resident, 0)
            crash(resident, 8)
            crash(late, 0)
            remote.put(np.zeros(20_000_000, np.uint8))
        assert (caught.value.index, early, late) == (before, 1, 0)


def test_an_endless_kernel_meets_its_deadline(server, backend):
    with kerndex.connect(server.url, backend=backend, deadline=0.5) as remote:
        spin = remote.kernel("test.spin")
        with refused("deadline_exceeded", "0.5 s"):
            spin(one(), FOR_EVER)
        assert spin(one(), 3) == 3


def test_the_deadline_is_for_each_launch(server):
    with kerndex.connect(server.url, backend="cpu", deadline=1) as remote:
        nap, count = remote.kernel("test.nap"), remote.put(one())
        with remote.batch():
            for _ in range(25):
                nap(count, 60_000)
        assert count.numpy() == 25


def test_closing_inside_a_batch_runs_what_was_queued(server):
    remote = kerndex.connect(server.url, backend="cpu")
    leave = remote.kernel("test.leave")
    with refused("kernel_crashed", "status 4"), remote.batch():
        leave(4)
        remote.close()


def test_a_kernel_that_exits_is_a_crash(server):
    with kerndex.connect(server.url, backend="cpu") as remote, refused("kernel_crashed", "exited with status 3"):
        remote.kernel("test.leave")(3)


def test_http_launches_outlive_crashes_and_deadlines(server, backend):
    def launch(name, deadline=30, **args):
        return server.request(f"/v1/kernels/{name}/1/launch", {"backend": backend, "args": args, "deadline": deadline})

    crashed = launch("test.crash", y=[0], where=8)
    assert (crashed.status, crashed.json()["code"]) == (500, "kernel_crashed")
    assert CAUSES[backend] in crashed.json()["detail"]
    late = launch("test.spin", 0.3, y=[0], turns=FOR_EVER)
    assert (late.status, late.json()["code"]) == (504, "deadline_exceeded")
    assert launch("test.crash", y=[0], where=0).json()["outputs"] == {"y": [1]}


def test_ctrl_c_leaves_no_stale_reply_and_no_spinning_worker(server):
    others = {worker["pid"] for worker in server.workers("connected")}
    with kerndex.connect(server.url, backend="cpu") as remote:
        spin = remote.kernel("test.spin")
        (pid,) = {worker["pid"] for worker in server.workers("connected")} - others
        threading.Timer(0.3, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            spin(one(), FOR_EVER)
        assert spin(one(), 5) == 5
        eventually(lambda: not is_alive(pid))


def test_a_worker_checks_requests_for_itself(server):
    with kerndex.connect(server.url, backend="cpu") as remote:
        x = remote.put(floats(1, 2))
        raw = Channel(socket.socket(fileno=os.dup(remote.link._channel.socket.fileno())))
        for request, code in [
            ([False, [["launch", "test.scale.v1", [x.reference, {"shape": [2]}, 1000, 1.0]]], []], "argument_mismatch"),
            ([False, [["launch", "test.scale.v1", [{"shape": [9]}, None, None, 1.0]]], []], "argument_mismatch"),
            ([False, [["read", [x.reference, 4, 2]]], []], "argument_mismatch"),
            ([False, [["launch", "test.scale.v1", [x.reference, None, None, 1.0]]], []], "argument_mismatch"),
            ([False, [["read", 99]], []], "buffer_lost"),
            ([False, [["dance"]], []], "argument_mismatch"),
            ("hello", "argument_mismatch"),
        ]:
            raw.send(request)
            assert raw.receive()[0]["code"] == code
        raw.socket.close()
        assert x.numpy().tolist() == [1, 2]


def test_a_killed_spare_is_replaced_and_idle_workers_rest(registry_path):
    def spares():
        return [worker["pid"] for worker in server.workers("idle") if worker["backend"] == "cpu"]

    def cpu_time(pid):
        return Path(f"/proc/{pid}/schedstat").read_text().split()[0]

    with serving(registry_path) as server:
        (first,) = eventually(spares)
        os.kill(first, signal.SIGKILL)
        (second,) = eventually(lambda: set(spares()) - {first})
        with kerndex.connect(server.url, backend="cpu") as remote:
            assert remote.kernel("test.write")()[0] == 2
            eventually(lambda: cpu_time(second) == (threading.Event().wait(0.2) or cpu_time(second)))
        eventually(lambda: not is_alive(second))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_server(registry_path, how):
    with serving(registry_path) as server, kerndex.connect(server.url, backend="cpu") as remote:
        kernel = remote.kernel("test.write")
        pids = [worker["pid"] for worker in server.workers()]
        server.process.send_signal(how)
        server.process.wait(30)
        eventually(lambda: not any(map(is_alive, pids)))
        with pytest.raises((kerndex.Unreachable, kerndex.Overloaded)):
            kernel()
        with refused("unreachable", server.url):
            kernel()


def test_a_worker_that_cannot_start_shows_in_readiness(registry_path, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(7)")
    with serving(registry_path, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])) as server:
        eventually(lambda: b"exited with status 7" in server.request("/readyz").body)
        assert (server.request("/readyz").status, server.request("/healthz").status) == (503, 200)
        with refused("overloaded", "could not start"):
            kerndex.connect(server.url, backend="cpu")
        (tmp_path / "numpy.py").unlink()
        eventually(lambda: server.request("/readyz").status == 200)


@pytest.mark.parametrize("size", [1000, 2 * IN_BACKGROUND_FROM])
def test_overwriting_the_file_does_not_reach_a_running_server(tmp_path, size):
    payload = np.random.default_rng(size).bytes(size)
    write(tmp_path / "live.kdx", (payload, {}))
    with serving(tmp_path / "live.kdx") as server:
        (tmp_path / "live.kdx").write_bytes(b"")
        assert server.request("/v1/kernels/k/1/cuda_ptx/payload").body == payload
