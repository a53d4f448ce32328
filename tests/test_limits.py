"""Each limit refuses quickly and by name, lets in what is just within it, and leaves the server working."""

import contextlib
import json
import os
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from support import FOR_EVER, ROOT, assert_problem, cli, eventually, one, read_reply, refused, serving, write

import kerndex
from kerndex.service.settings import Limits
from kerndex.service.wire import PREFIX

JSON, MSGPACK = {"Content-Type": "application/json"}, {"Content-Type": "application/msgpack"}
COPY = "/v1/kernels/test.copy_u8/1/launch"
POST = f"POST {COPY} HTTP/1.1\r\nContent-Type: application/json\r\n".encode()


@pytest.fixture(scope="module")
def tight(registry_path):
    limits = "head=2KiB, body=1MiB, buffered=1500000, elements=1000, nesting=3, keys=5, allocation=200000"
    options = ["--limit", "resident=300000", "--limit", "gpu-resident=300000"]
    with serving(registry_path, *options, KERNDEX_LIMITS=limits) as server:
        yield server


def test_the_docs_state_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name in Limits.model_fields if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("bdy=1", "did you mean 'body'"),
        ("body", "needs a value"),
        ("body=much", "cannot be 'much'"),
        ("slow=0", "slow"),
        ("memory=1", "memory"),
    ],
)
def test_a_wrong_limit_stops_the_start(tmp_path, word, phrase):
    assert phrase in cli("serve", tmp_path / "absent.kdx", "--limit", word).stderr


def test_a_body_is_refused_on_its_word_or_as_soon_as_it_is_too_long(tight):
    with tight.socket() as sock:
        sock.sendall(POST + b"Content-Length: 1048577\r\n\r\n")
        assert_problem(read_reply(sock), 413, "limit_exceeded", "`body` is 1048576")
    with tight.socket() as sock:
        sock.sendall(POST + b"Transfer-Encoding: chunked\r\n\r\n" + b"10000\r\n%b\r\n" % bytes(1 << 16) * 17)
        assert_problem(read_reply(sock), 413, "limit_exceeded", "`body`")
    body = json.dumps({"backend": "cpu", "args": {"x": [[1]]}}).encode().ljust(1 << 20)
    assert tight.request(COPY, body, JSON).json()["outputs"] == {"y": [[1]]}


def test_a_head_has_an_end(tight):
    assert tight.request("/healthz", headers={"X": "x" * 1900}).status == 200
    for path, headers in [("/healthz", {"X": "x" * 2048}), ("/healthz?" + "x" * 2048, {})]:
        assert_problem(tight.request(path, headers=headers), 431, "limit_exceeded", "`head` is 2048")
    with tight.socket() as sock:
        sock.sendall(POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nTrailer: " + b"x" * 9000)
        assert_problem(read_reply(sock), 431, "limit_exceeded")
    with tight.socket() as sock:
        sock.sendall(b"\x16\x03\x01 this is not HTTP\r\n\r\n")
        assert_problem(read_reply(sock), 400, "argument_mismatch", "not valid HTTP")


@pytest.mark.parametrize(("headers", "encode"), [(JSON, json.dumps), (MSGPACK, msgpack.packb)], ids=["json", "msgpack"])
def test_lists_are_bounded_in_depth_and_length(tight, headers, encode):
    def launch(x):
        return tight.request(
            COPY, encode({"backend": "cpu", "args": {"x": x}}), {**headers, "Accept": "application/json"}
        )

    assert launch([[1]] * 1000).json()["outputs"] == {"y": [[1]] * 1000}
    for x in ([[1] * 1001], [[1] * 100_000], [[1] * 100] * 1000, [[]] * 100_000):
        assert_problem(launch(x), 422, "limit_exceeded", "`elements` is 1000")
    assert_problem(launch([[[1]]]), 422, "argument_mismatch")
    assert_problem(launch([[[[1]]]]), 422, "limit_exceeded", "`nesting` is 3")


@pytest.mark.parametrize("depth", [300, 2000, 400_000])
def test_any_depth_is_refused_as_too_deep(server, depth):
    text = b'{"backend": "cpu", "args": {"x": %b%b}}' % (b"[" * depth, b"]" * depth)
    packed = msgpack.packb({"backend": "cpu", "args": {"x": None}})[:-1] + b"\x91" * depth + b"\x01"
    for body, headers in ((text, JSON), (packed, MSGPACK)):
        assert_problem(server.request(COPY, body, headers), 422, "limit_exceeded", "`nesting`")


def test_a_lookup_has_so_many_keys(tight):
    key = ["demo.saxpy", 1, "cpu_object"]
    assert tight.request("/v1/lookup", {"keys": [key] * 5}).status == 200
    assert_problem(tight.request("/v1/lookup", {"keys": [key] * 6}), 422, "limit_exceeded", "`keys` is 5")
    assert_problem(tight.request("/v1/lookup", {"keys": [key] * 1000}), 413, "limit_exceeded", "`keys` is 5")


def test_scalars_cannot_ask_for_much_memory(tight, backend):
    def launch(n):
        return tight.request(
            "/v1/kernels/test.forgetful/1/launch",
            {"backend": backend, "args": {"n": n}},
            {"Accept": MSGPACK["Content-Type"]},
        )

    assert launch(50_000).status == 200
    for n in (50_001, 2**32 - 1):
        assert_problem(launch(n), 422, "limit_exceeded", "`allocation` is 200000")
    with kerndex.connect(tight.url, backend=backend) as remote:
        forgetful = remote.kernel("test.forgetful")
        for n in (50_001, 2**32 - 1):
            with refused("limit_exceeded", "`allocation` is 200000"):
                forgetful(n=n)
        with refused("limit_exceeded", "`allocation`"):
            remote.kernel("test.scale")(np.ones(5_000_000, np.float32), a=1)
        assert [forgetful(n=50_000).size for _ in range(3)] == [50_000] * 3


def test_a_connections_buffers_are_bounded_and_freeing_makes_room(tight, backend):
    with kerndex.connect(tight.url, backend=backend) as remote:
        first, second = remote.zeros(150_000, "u8"), remote.put(np.ones(150_000, np.uint8))
        for make in (lambda: remote.zeros(0, "u8"), lambda: remote.put(one()), lambda: remote.zeros(2**40, "f64")):
            with refused("limit_exceeded", "resident` is 300000"):
                make()
        first.free()
        for _ in range(5):
            remote.zeros(150_000, "u8")  # Dropped at once, so the next has its room.
        assert second.numpy().all()
    assert tight.metric("refusals_total", cause="resident" if backend == "cpu" else "gpu_resident") == 3


def test_what_the_other_limits_let_in_stays_within_the_memory_limit(registry_path):
    with serving(registry_path, "--limit", "memory=500MiB") as server, kerndex.connect(server.url, "cpu") as remote:
        for megabytes in (200, 170, 140, 110, 200):
            buffer = remote.put(np.ones(megabytes * 10**6, np.uint8))
            assert buffer[:10].numpy().all()
            buffer.free()
        with refused("limit_exceeded", "`resident`"):
            remote.put(np.zeros(400 << 20, np.uint8))
        most = (500 << 20) // 256
        assert server.launch("test.scale", x=[0.1] * most, a=1).status == 200
        assert_problem(server.launch("test.scale", x=[0.1] * (most + 1), a=1), 422, "limit_exceeded", "`elements`")


def test_bodies_that_the_server_holds_are_bounded(tight):
    with tight.socket() as sock:
        sock.sendall(POST + b"Content-Length: 1000000\r\n\r\n" + b" " * 900_000)
        eventually(lambda: tight.metric("buffered_bytes") >= 900_000)
        with tight.socket() as second:
            second.sendall(POST + b"Content-Length: 700000\r\n\r\n")
            assert_problem(reply := read_reply(second), 503, "overloaded", "`buffered` is 1500000")
        assert (reply.headers["Retry-After"], tight.launch("test.write").status) == ("1", 200)
    eventually(lambda: tight.metric("buffered_bytes") == 0)


def test_answers_that_nobody_reads_stop_launches_and_show_in_readiness(registry_path):
    body = msgpack.packb({"backend": "cpu", "args": {"n": 8_000_000}})
    head = (
        b"POST /v1/kernels/test.forgetful/1/launch HTTP/1.1\r\nContent-Type: application/msgpack\r\nContent-Length: %d"
    )
    with serving(registry_path, "--limit", "body=32MiB,buffered=40MiB") as server:
        with server.socket() as first, server.socket() as second:
            for sock in (first, second):
                sock.sendall(head % len(body) + b"\r\n\r\n" + body)
            eventually(lambda: server.metric("buffered_bytes") > 64_000_000)
            assert_problem(server.launch("test.write"), 503, "overloaded", "`buffered`")
            assert_problem(server.request("/readyz"), 503, "overloaded", "too many bodies")
        eventually(lambda: server.launch("test.write").status == 200)


def test_a_full_queue_refuses_and_look_ups_go_on(registry_path):
    with serving(registry_path, "--workers", "1", "--limit", "queue=2") as server, ThreadPoolExecutor(3) as threads:
        first = threads.submit(server.launch, "test.spin", y=[0], turns=FOR_EVER)
        (pid,) = eventually(lambda: server.pids("busy"))
        waiting = [threads.submit(server.launch, "test.write") for _ in range(2)]
        eventually(lambda: server.metric("queue_depth") == 2)
        assert_problem(reply := server.launch("test.write"), 503, "overloaded", "`queue` is 2")
        assert (reply.headers["Retry-After"], server.metric("refusals_total", cause="queue")) == ("1", 1)
        assert_problem(server.request("/readyz"), 503, "overloaded", "its queue is full")
        assert kerndex.open(server.url).find("demo.saxpy").payload
        with kerndex.connect(server.url, backend="cpu") as remote:
            assert remote.kernel("test.write")()[0] == 2
        os.kill(pid, signal.SIGKILL)
        assert [each.result().status for each in (first, *waiting)] == [500, 200, 200]
        eventually(lambda: server.request("/readyz").status == 200)


def test_connections_and_sockets_are_counted(registry_path):
    with serving(registry_path, "--limit", "connections=2,sockets=3") as server:
        first, second = (kerndex.connect(server.url, backend="cpu") for _ in range(2))
        with refused("overloaded", "`connections` is 2"):
            kerndex.connect(server.url, backend="cpu")
        assert server.launch("test.write").status == 200
        first.close()
        eventually(lambda: len(server.pids("connected")) == 1)
        with kerndex.connect(server.url, backend="cpu"), server.socket(), server.socket(), server.socket():
            assert_problem(reply := server.request("/healthz"), 503, "overloaded", "`sockets` is 3")
            assert (reply.headers["Retry-After"], second.kernel("test.write")()[0]) == ("1", 2)
        eventually(lambda: server.request("/healthz").status == 200)


@pytest.fixture(scope="module")
def impatient(registry_path):
    with serving(registry_path, "--limit", "slow=0.5,idle=2") as server:
        yield server


@pytest.mark.parametrize("start", [b"GET /healthz HTTP/1.1\r\nX: ", POST + b"Content-Length: 1000\r\n\r\n"])
def test_a_trickle_does_not_keep_a_socket(impatient, start):
    with impatient.socket() as sock:
        sock.sendall(start)
        while not select.select([sock], [], [], 0.05)[0]:
            sock.send(b" ")
        assert_problem(read_reply(sock), 408, "limit_exceeded", "`slow` is 0.5")


def test_a_silent_socket_is_closed_but_a_long_launch_or_upload_is_not(impatient):
    with impatient.socket() as sock:
        assert sock.recv(1) == b""
    assert impatient.launch("test.nap", y=[0], microseconds=1_500_000).status == 200
    with impatient.socket() as sock:
        body = json.dumps({"backend": "cpu", "args": {"x": [[1]]}}).encode().ljust(1_500_000)
        sock.sendall(POST + b"Content-Length: %d\r\n\r\n" % len(body))
        for start in range(0, len(body), 50_000):
            sock.sendall(body[start : start + 50_000])
            time.sleep(0.05)
        assert read_reply(sock).status == 200


def test_a_client_that_stops_reading_is_dropped_and_one_that_reads_slowly_is_not(tmp_path):
    write(tmp_path / "k.kdx", (bytes(40 << 20), {}))
    with serving(tmp_path / "k.kdx", "--limit", "slow=1") as server, server.socket() as stuck, server.socket() as slow:
        for sock in (stuck, slow):
            sock.sendall(b"GET /v1/kernels/k/1/cuda_ptx/payload HTTP/1.1\r\nConnection: close\r\n\r\n")
        taken = 0
        while not server.metric("refusals_total", cause="slow"):
            taken += len(slow.recv(1 << 18))
            time.sleep(0.05)
        assert taken + sum(map(len, iter(lambda: slow.recv(1 << 20), b""))) > 40 << 20
        with contextlib.suppress(ConnectionResetError):
            assert sum(map(len, iter(lambda: stuck.recv(1 << 20), b""))) < 40 << 20


def test_a_connection_that_stalls_or_idles_gives_its_worker_back(impatient):
    with kerndex.connect(impatient.url, backend="cpu") as remote:
        nap = remote.kernel("test.nap")
        assert nap(one(), 2_500_000) == 1
        buffer = remote.put(one())
        eventually(lambda: impatient.metric("worker_exits_total", reason="idle"))
        assert nap(one(), 0) == 1
        with refused("buffer_lost"):
            buffer.numpy()
        channel = remote.link._channel
        channel.socket.send(PREFIX.pack(100, 0))
        assert "`slow` is 0.5" in channel.receive()[0]["detail"]
