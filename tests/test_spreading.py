"""One machine with several devices, and with several HTTP processes."""

import http.client
import os
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    FOR_EVER,
    assert_problem,
    cli,
    eventually,
    install,
    is_alive,
    needs_gpu,
    one,
    pushed,
    refused,
    serving,
    write,
)

import kerndex

CARDS = """
import os, time, kerndex

class Card:
    device, devices = kerndex.Device("Card", "any", ("test.card",)), 3

    def __init__(self, index):
        if str(index) == os.environ.get("BROKEN_CARD"):
            raise OSError("it has fallen off the bus")
        self.index = index

    def load(self, payload, format):
        pass

    def launch(self, module, call):
        time.sleep(call.params[1])
        return [call.outputs[0] + self.index]
"""


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """A registry for a backend with three devices, whose kernel tells which one it ran on."""
    install(tmp_path, "cards", "card = cards:Card")
    (tmp_path / "cards.py").write_text(CARDS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    build = {"format": "test.card", "arch": "any", "payload": b"-", "entry": "k"}
    kernel = {"target": "k", "version": 1, "args": ["y: zeroed i32[1]", "seconds: f64"], "build": [build]}
    kerndex.build(kernel, tmp_path / "k.kdx")
    return tmp_path / "k.kdx"


def card(server, seconds=0, backend="card"):
    return server.launch("k", backend, seconds=seconds).json()["outputs"]["y"][0]


def test_every_device_is_used_and_a_busy_one_is_passed_over(cards):
    with serving(cards) as server, ThreadPoolExecutor(8) as threads:
        assert card(server) == 0
        assert server.request("/v1/workers").json()["capacity"]["card"] == 3
        assert Counter(threads.map(lambda _: card(server, 0.05), range(30))).keys() == {0, 1, 2}
        slow = [threads.submit(card, server, 1.5, "card:1") for _ in range(2)]
        eventually(lambda: server.metric("queue_depth", backend="card") == 1)
        assert {card(server) for _ in range(10)} == {0, 2}
        assert [each.result() for each in slow] == [1, 1]
        remotes = [kerndex.connect(server.url, "card") for _ in range(3)]
        assert sorted(each.kernel("k")(seconds=0)[0] for each in remotes) == [0, 1, 2]
        assert sorted(each["index"] for each in server.workers("connected")) == [0, 1, 2]
        assert {each[0] for each in remotes[0].map("k", [{"seconds": 0.05}] * 60)} == {0, 1, 2}
        assert_problem(server.launch("k", "card:3", seconds=0), 409, "unavailable", "it has 3 devices")


@pytest.mark.parametrize("broken", [0, 1])
def test_a_broken_device_gets_no_work_but_what_names_it(cards, broken):
    with serving(cards, "--pass-env", "BROKEN_CARD", BROKEN_CARD=str(broken)) as server:
        assert {card(server) for _ in range(10)} == {0, 1, 2} - {broken}
        eventually(lambda: server.request("/readyz").status == 200)
        assert_problem(server.launch("k", f"card:{broken}", seconds=0), 409, "unavailable", "fallen off")


@needs_gpu
def test_a_server_has_workers_on_every_gpu(server):
    from kerndex.launch.cuda_driver import count_gpus

    eventually(lambda: server.request("/readyz").status == 200)
    assert server.request("/v1/workers").json()["capacity"]["cuda"] == count_gpus()
    assert {each["index"] for each in server.workers() if each["backend"] == "cuda"} == {*range(count_gpus())}
    assert server.launch("test.write", f"cuda:{count_gpus() - 1}").status == 200


def http_processes(server):
    pid = server.process.pid
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return {
        each for each in children if is_alive(each) and b"office.branch" in Path(f"/proc/{each}/cmdline").read_bytes()
    }


def payload(server, target="k"):
    reply = server.request(f"/v1/kernels/{target}/1/cuda_ptx/payload")
    return reply.body if reply.status == 200 else None


@pytest.mark.usefixtures("cache", "publisher")
def test_all_processes_change_to_a_new_registry_at_once(tmp_path):
    write(path := tmp_path / "live.kdx", (b"0", {}))
    done = threading.Event()

    def watch():
        seen = []
        while not done.is_set():
            seen.append(int(payload(server)))  # Each on a new socket, and so from any process.
        return seen

    with serving(path, "--processes", "3") as server, ThreadPoolExecutor(2) as threads:
        watchers = [threads.submit(watch) for _ in range(2)]
        try:
            for number in range(1, 4):
                write(path, (b"%d" % number, {}))
                eventually(lambda number=number: payload(server) == b"%d" % number)
            for number in range(4, 12):
                pushed(server, (b"%d" % number, {}), rebuilt=True)
                assert {payload(server) for _ in range(20)} == {b"%d" % number}
        finally:
            done.set()
        assert all(seen == sorted(seen) for seen in (each.result() for each in watchers))
        with refused("conflict"):
            pushed(server, (b"rival", {}))
        assert [server.metric("reloads_total"), server.metric("pushes_total", outcome="ok")] == [3, 8]
        assert (len(server.events("reloaded")), len(server.events("pushed"))) == (3, 8)


def test_counts_and_limits_are_the_whole_servers(registry_path, backend):
    options = "--processes", "3", "--workers", "1", "--limit", "queue=2,connections=2"
    with serving(registry_path, *options) as server, ThreadPoolExecutor(3) as threads:
        for _ in range(50):
            assert server.request("/v1/kernels/demo.saxpy/1/cpu_object/payload").status == 200
            assert server.launch("test.write", backend).status == 200
        assert {(server.metric("lookups_total"), server.metric("launches_total")) for _ in range(10)} == {(50, 50)}
        naps = [threads.submit(server.launch, "test.nap", y=[0], microseconds=500_000) for _ in range(3)]
        eventually(lambda: server.metric("queue_depth") == 2)
        assert_problem(server.launch("test.write"), 503, "overloaded", "`queue` is 2")
        assert [each.result().status for each in naps] == [200] * 3
        remotes = [kerndex.connect(server.url, backend) for _ in range(2)]
        assert [each.kernel("test.write")()[0] for each in remotes] == [2, 2]
        with refused("overloaded", "`connections` is 2"):
            kerndex.connect(server.url, backend)
        assert "cannot listen" in cli("serve", registry_path, "--port", server.port, *options).stderr


@pytest.mark.usefixtures("cache", "publisher")
def test_a_process_that_dies_is_replaced_and_no_total_falls(tmp_path):
    with serving(tmp_path / "live.kdx", "--create", "--processes", "2") as server:
        pushed(server, (b"pushed", {}))
        assert {payload(server) for _ in range(40)} == {b"pushed"}
        assert server.metric("lookups_total") == 40
        for pid in (first := http_processes(server)):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_alive, first)))
        assert {payload(server) for _ in range(40)} == {b"pushed"}
        assert [server.metric("lookups_total"), server.metric("process_exits_total")] == [80, 2]
        os.kill(frozen := min(http_processes(server)), signal.SIGSTOP)
        assert ({payload(server) for _ in range(20)}, is_alive(frozen)) == ({b"pushed"}, False)
        second = http_processes(server)
        server.process.kill()
        eventually(lambda: len(second) == 2 and not any(map(is_alive, second)))


def test_a_hang_up_stops_its_launch_and_a_drain_lets_one_finish(registry_path):
    with serving(registry_path, "--processes", "2") as server, ThreadPoolExecutor(2) as threads:
        client = http.client.HTTPConnection("127.0.0.1", server.port)
        body = f'{{"backend": "cpu", "args": {{"y": [0], "turns": {FOR_EVER}}}}}'
        client.request("POST", "/v1/kernels/test.spin/1/launch", body, {"Content-Type": "application/json"})
        (pid,) = eventually(lambda: server.pids("busy"))
        client.close()
        eventually(lambda: not is_alive(pid))
        assert server.metric("launches_total", outcome="abandoned") == 1

        nap, processes = kerndex.connect(server.url, "cpu").kernel("test.nap"), http_processes(server)
        calls = threads.submit(nap, one(), 10**6), threads.submit(server.launch, "test.nap", y=[0], microseconds=10**6)
        eventually(lambda: server.pids("busy"))
        server.process.terminate()
        assert (calls[0].result()[0], calls[1].result().status, server.process.wait(20)) == (1, 200, 0)
        assert not any(map(is_alive, processes))
