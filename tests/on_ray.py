"""A server whose workers are on a Ray cluster with a head and two nodes. test_ray.py runs this."""

import errno
import os
import signal
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from clusters import ADDRESS, cluster
from support import FOR_EVER, HAS_GPU, KERNDEX, assert_problem, eventually, one, read_reply, refused, serving, writing

import kerndex

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "a2V5",
    "Sec-WebSocket-Protocol": "kerndex.v1",
}


@pytest.fixture(scope="module")
def add_node(registry_path):
    with cluster(hidden=registry_path.parent) as add:
        yield add


@pytest.fixture(scope="module")
def nodes(add_node):
    return [add_node(), add_node()]


def capacity(server, kind="cpu"):
    return server.request("/v1/workers").json()["capacity"].get(kind)


@contextmanager
def on_ray(path, *options, **environment):
    with serving(path, "--ray", ADDRESS, *options, **environment) as server:
        eventually(lambda: capacity(server) == 2, 90)
        yield server


def test_work_is_spread_over_confined_workers_on_nodes_that_cannot_see_the_registry(registry_path, nodes, tmp_path):
    with on_ray(registry_path, KERNDEX_PUBLISH_TOKEN="p") as server, ThreadPoolExecutor(4) as threads:
        assert server.request("/readyz").json()["backends"] == {"cpu": "ready"}
        naps = [threads.submit(server.launch, "test.nap", y=[n], microseconds=500_000) for n in range(4)]
        busy = eventually(lambda: len(found := server.workers("busy")) == 2 and found)
        assert sorted([node.has(each["pid"]) for node in nodes] for each in busy) == [[False, True], [True, False]]
        assert [len(node) for node in {each["node"] for each in busy}] == [56, 56]
        assert [each.result().json()["outputs"]["y"] for each in naps] == [[1], [2], [3], [4]]

        with kerndex.connect(server.url, "cpu") as first, kerndex.connect(server.url, "cpu", deadline=0.5) as second:
            assert len({each["node"] for each in server.workers("connected")}) == 2
            assert first.link._channel.socket.getpeername()[1] == server.port
            x = np.arange(1 << 23, dtype=np.float32)
            assert (first.kernel("test.scale")(first.put(x), a=2).numpy() == 2 * x).all()
            path = np.frombuffer(b"/etc/passwd\0", np.uint8)
            assert first.kernel("test.attempt")(text=path, what=0, number=0)[0] == errno.EACCES
            with refused("kernel_crashed", "SIGSEGV"):
                second.kernel("test.crash")(one(), 8)
            with refused("deadline_exceeded"):
                second.kernel("test.spin")(one(), FOR_EVER)
            results = first.map("test.nap", ((np.array([n], np.int32), 0) for n in range(100)))
            assert [each[0] for each in results] == [*range(1, 101)]
        eventually(lambda: not server.workers("connected"))
        assert_problem(server.launch("test.crash", y=[0], where=8), 500, "kernel_crashed", "SIGSEGV")
        assert_problem(server.launch("test.write", "cuda"), 409, "unavailable", "the Ray cluster has no GPU")
        assert_problem(server.launch("test.write", "cuda:1"), 409, "unavailable", "Ray chooses the GPU")
        assert [server.metric("launches_total", transport=way, outcome="ok") for way in ("http", "connection")] == [
            4,
            102,
        ]
        assert {len(each["node"]) for each in server.events("worker_ended")} == {56}

        for value in (7, 8):
            kerndex.build(writing(tmp_path, value), tmp_path / "k.kdx")
            kerndex.push(tmp_path / "k.kdx", server.url, token="p", rebuilt=True)
            assert [server.launch("k").json()["outputs"]["y"] for _ in range(4)] == [[value]] * 4

        last = threads.submit(server.launch, "test.nap", y=[0], microseconds=1_000_000)
        eventually(lambda: server.workers("busy"))
        server.process.terminate()
        assert (last.result().status, server.process.wait(30)) == (200, 0)


def test_a_ticket_takes_one_connection_straight_to_its_node(registry_path, nodes):
    def present(url):
        with socket.create_connection((url.hostname, url.port)) as sock:
            sock.sendall(f"GET {url.path}?{url.query} HTTP/1.1\r\nSec-WebSocket-Key: a2V5\r\n\r\n".encode())
            return read_reply(sock).status

    with on_ray(registry_path, "--ray-direct", "--processes", "2") as server:
        with kerndex.connect(server.url, "cpu") as remote:
            assert remote.link._channel.socket.getpeername()[1] != server.port
            assert remote.kernel("test.write")()[0] == 2
            with refused("kernel_crashed"):
                remote.kernel("test.crash")(one(), 8)
            assert remote.kernel("test.write")()[0] == 2
        assert server.launch("test.write").status == 200
        url = urlsplit(server.request("/v1/connect?backend=cpu", headers=UPGRADE).headers["Location"])
        assert [*map(present, (url._replace(query="ticket=00"), url, url))] == [401, 101, 401]


def test_a_lost_node_fails_only_its_own_calls_and_a_new_one_is_used(registry_path, nodes, add_node):
    stop = threading.Event()

    def keep_launching():
        outcomes = Counter()
        while not stop.is_set():
            answer = server.launch("test.nap", y=[5], microseconds=50_000).json()
            outcomes[answer.get("code") or answer["outputs"]["y"][0]] += 1
        return outcomes

    with on_ray(registry_path) as server, ThreadPoolExecutor(8) as threads:
        remotes = []
        for _ in nodes:
            before = server.pids("connected")
            remotes.append((kerndex.connect(server.url, "cpu"), *(server.pids("connected") - before)))
        (doomed, _), (safe, _) = sorted(remotes, key=lambda each: nodes[1].has(each[1]))
        kept, lost = safe.put(one() + 3), doomed.put(one())
        call = threads.submit(doomed.kernel("test.nap"), one(), 20_000_000)
        load = [threads.submit(keep_launching) for _ in range(6)]
        try:
            eventually(lambda: server.metric("queue_depth") == 4)
            counted = server.metric("kernel_seconds_count")
            nodes[0].end()
            with refused("unreachable", "lost the connection to the node"):
                call.result()
            assert (safe.kernel("test.nap")(kept, 0).numpy()[0], doomed.kernel("test.write")()[0]) == (4, 2)
            with refused("buffer_lost"):
                lost.numpy()
            assert (server.request("/readyz").status, capacity(server), server.metric("actors_lost_total")) == (
                200,
                1,
                1,
            )
            assert server.metric("kernel_seconds_count") > counted
            nodes[0] = add_node()
            eventually(lambda: any(map(nodes[0].has, server.pids("busy"))), 90)
        finally:
            stop.set()
        outcomes = sum((each.result() for each in load), Counter())
        assert (outcomes.keys(), outcomes["unreachable"]) == ({6, "unreachable"}, 1)


def test_an_actor_that_dies_or_hangs_is_replaced(registry_path, nodes):
    def actor_of(worker):
        with open(f"/proc/{worker}/stat") as facts:
            return int(facts.read().rpartition(")")[2].split()[1])

    with on_ray(registry_path) as server, ThreadPoolExecutor(2) as threads:
        os.kill(actor_of(min(server.pids())), signal.SIGKILL)
        eventually(lambda: server.events("actor_lost"))
        eventually(lambda: capacity(server) == 2, 90)

        os.kill(actor_of(min(server.pids())), signal.SIGSTOP)
        replies = [*threads.map(lambda _: server.launch("test.nap", y=[0], microseconds=300_000), range(2))]
        assert sorted(reply.status for reply in replies) == [200, 502]
        assert {server.launch("test.write").status for _ in range(4)} == {200}
        eventually(lambda: capacity(server) == 2, 90)


@pytest.mark.skipif(HAS_GPU, reason="its node claims GPUs that it lacks")
def test_each_gpu_that_ray_counts_gets_an_actor(registry_path, nodes, add_node):
    with on_ray(registry_path) as server:
        node = add_node(cpus=0, gpus=2)
        told = ("backend_ready", "backend_absent")
        eventually(
            lambda: sum(each["event"] in told and each["backend"] == "cuda" for each in server.events()) >= 2, 90
        )
        assert server.request("/readyz").status == 200
        assert_problem(server.launch("test.write", "cuda"), 409, "unavailable", "NVIDIA")
        node.end()


def test_a_signal_stops_a_server_that_has_no_head_to_talk_to(registry_path, nodes, add_node):
    with subprocess.Popen([*KERNDEX, "serve", registry_path, "--port", "0", "--ray", "127.0.0.1:6399"]) as joining:
        threading.Event().wait(3)
        joining.terminate()
        assert joining.wait(10) == -signal.SIGTERM
    with on_ray(registry_path) as server:
        add_node.head.end()
        eventually(lambda: '"ray_failed"' in server.log.read_text())
        server.process.terminate()
        assert server.process.wait(10) == 0
