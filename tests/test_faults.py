"""Crashes, overruns and hang-ups cost one call and one worker, and nothing else."""

import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import FOR_EVER, assert_problem, eventually, floats, is_alive, needs_gpu, one, refused, serving

import kerndex
from kerndex.service.channel import Channel

CAUSES = {"cpu": "SIGSEGV", "cuda": "CUDA_ERROR_ILLEGAL_ADDRESS"}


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


@pytest.mark.parametrize(
    ("name", "args", "phrases"),
    [
        ("test.leave", {"status": 3}, ["exited with status 3"]),
        ("test.leave", {"status": 0}, ["exited with status 0"]),
        ("test.fail", {"y": [0]}, ["SIGABRT", "Assertion `*y' failed"]),
        ("test.divide", {"y": [0]}, ["SIGFPE"]),
        ("test.recurse", {"y": [0]}, ["SIGSEGV"]),
        ("test.scribble", {"y": [0]}, []),
        ("test.pause_self", {"y": [0]}, ["stopped by a signal"]),
    ],
)
def test_every_way_to_die_is_a_crash_with_its_cause(server, name, args, phrases):
    reply = server.launch(name, **args)
    for phrase in (name, *phrases):
        assert_problem(reply, 500, "kernel_crashed", phrase)
    if name != "test.scribble":  # Which writes to the client's socket too.
        with kerndex.connect(server.url, backend="cpu") as remote:
            kernel, count, resident = remote.kernel(name), remote.kernel("test.nap"), remote.put(one())
            with refused("kernel_crashed", name, *phrases) as caught, remote.batch():
                count(resident, 0)
                kernel(args.get("status", one()))
                count(resident, 0)
            assert (caught.value.index, count(one(), 0)) == (1, 1)
    assert server.launch("test.nap", y=[0], microseconds=0).json()["outputs"] == {"y": [1]}


@needs_gpu
def test_a_trap_on_the_gpu_is_a_crash(server):
    with kerndex.connect(server.url, backend="cuda") as remote:
        with refused("kernel_crashed", "test.trap.v1: ", "CUDA_ERROR_"):
            remote.kernel("test.trap")(one())
        assert remote.kernel("test.write")()[0] == 2


def test_a_runaway_allocation_is_stopped_at_the_limit(registry_path):
    with serving(registry_path, "--limit", "memory=400MiB") as server, kerndex.connect(server.url, "cpu") as remote:
        with refused("kernel_crashed", "test.hoard.v1: ", "bytes of memory", "`memory` is 419430400"):
            remote.kernel("test.hoard")(one())
        assert_problem(server.launch("test.hoard", y=[0]), 500, "kernel_crashed", "bytes of memory")
        assert remote.kernel("test.write")()[0] == 2


def test_http_launches_outlive_crashes_and_deadlines_and_the_server_stays_ready(server, backend):
    eventually(lambda: server.request("/readyz").status == 200)
    assert_problem(server.launch("test.crash", backend, y=[0], where=8), 500, "kernel_crashed", CAUSES[backend])
    assert server.request("/readyz").status == 200
    assert_problem(server.launch("test.spin", backend, 0.3, y=[0], turns=FOR_EVER), 504, "deadline_exceeded")
    assert server.request("/readyz").status == 200
    assert server.launch("test.crash", backend, y=[0], where=0).json()["outputs"] == {"y": [1]}


@pytest.mark.parametrize("padding", [0, 300_000])
def test_a_client_that_hangs_up_gives_its_worker_back(registry_path, backend, padding):
    body = json.dumps({"backend": backend, "args": {"y": [0], "turns": FOR_EVER}, "deadline": 1000}) + " " * padding
    head = (
        f"POST /v1/kernels/test.spin/1/launch HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    )
    with serving(registry_path, "--workers", "1") as server:
        with server.socket() as running, server.socket() as waiting:
            running.sendall(f"{head}\r\n\r\n{body}".encode())
            (pid,) = eventually(lambda: server.pids("busy", backend))
            waiting.sendall(f"{head}\r\n\r\n{body}".encode())
            eventually(lambda: server.metric("queue_depth") == 1)
        assert server.launch("test.spin", backend, y=[0], turns=3).json()["outputs"] == {"y": [3]}
        eventually(lambda: not is_alive(pid))
        assert server.metric("launches_total", outcome="abandoned") == 2
        if not padding:
            with server.socket() as pipelining:
                pipelining.sendall(f"{head}\r\n\r\n{body}".encode() * 2)
                (pid,) = eventually(lambda: server.pids("busy", backend))
            eventually(lambda: not is_alive(pid))


def test_a_killed_worker_fails_the_call_that_it_had_and_no_other(registry_path):
    with serving(registry_path, "--workers", "1") as server, ThreadPoolExecutor(2) as threads:
        doomed = threads.submit(server.launch, "test.spin", y=[0], turns=FOR_EVER)
        (pid,) = eventually(lambda: server.pids("busy"))
        queued = threads.submit(server.launch, "test.spin", y=[0], turns=2)
        eventually(lambda: server.metric("queue_depth") == 1)
        os.kill(pid, signal.SIGKILL)
        assert_problem(doomed.result(), 500, "kernel_crashed", "SIGKILL")
        assert queued.result().json()["outputs"] == {"y": [2]}
        # A worker that has died idle is sent the next launch before the server can know.
        pid = server.launch("test.threads", n=1, microseconds=0).json()["outputs"]["ids"][0]
        os.kill(pid, signal.SIGSTOP)
        assert server.launch("test.spin", y=[0], turns=4).json()["outputs"] == {"y": [4]}


def test_a_worker_that_dies_between_calls_costs_only_its_buffers(server):
    with kerndex.connect(server.url, backend="cpu") as remote:
        threads, buffer = remote.kernel("test.threads"), remote.put(one())
        os.kill(pid := int(threads(n=1, microseconds=0)[0]), signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{pid}"))
        time.sleep(0.3)
        assert threads(n=1, microseconds=0)[0] != pid
        with refused("buffer_lost"):
            buffer.numpy()


def test_a_worker_that_dies_in_the_middle_of_a_reply_is_a_crash(server, monkeypatch):
    with kerndex.connect(server.url, backend="cpu") as remote:
        pid, large = remote.kernel("test.threads")(n=1, microseconds=0)[0], remote.zeros(1 << 26, "u8")
        read_into = Channel.read_into
        with monkeypatch.context() as patch, refused("kernel_crashed", "incomplete"):
            patch.setattr(Channel, "read_into", lambda *given: os.kill(pid, signal.SIGKILL) or read_into(*given))
            large.numpy()
        assert remote.kernel("test.write")()[0] == 2


def test_a_server_that_goes_silent_is_unreachable_in_bounded_time(registry_path, monkeypatch):
    monkeypatch.setattr("kerndex.service.client.link._GRACE", 0.5)
    with serving(registry_path) as server, kerndex.connect(server.url, backend="cpu", deadline=0.5) as remote:
        spin = remote.kernel("test.spin")
        server.process.send_signal(signal.SIGSTOP)
        try:
            with refused("unreachable", "no answer for 1 s"):
                spin(one(), FOR_EVER)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert spin(one(), 3) == 3


def test_ctrl_c_at_any_moment_never_gives_a_call_anothers_reply(server):
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    armed, interrupted, usual = False, 0, signal.signal(signal.SIGUSR1, interrupt)
    with kerndex.connect(server.url, backend="cpu") as remote:
        scale, main = remote.kernel("test.scale"), threading.main_thread().ident
        while interrupted < 12:
            number = interrupted + 1
            try:
                assert scale(floats(number), a=1)[0] == number
                timer = threading.Timer(0.002 + number % 7 / 5000, signal.pthread_kill, [main, signal.SIGUSR1])
                armed = True
                timer.start()
                for each in itertools.count():
                    assert scale(floats(each), a=-1)[0] == -each
            except KeyboardInterrupt:
                armed, interrupted = False, interrupted + 1
    signal.signal(signal.SIGUSR1, usual)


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
