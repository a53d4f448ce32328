"""Whatever a file or a client holds, the answer is right or a kerndex error, and nothing dies."""

import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import suppress

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import floats, refused, serving, thorough, write

import kerndex
from kerndex.registry import layout
from kerndex.service.channel import Channel
from kerndex.service.wire import MAX_REQUEST_HEADER, PREFIX

NUMBERS = st.sampled_from([0, 1, 2, 3, -1, 8, 255, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, -(2**63)])
WORDS = ["launch", "kernel", "put", "zeros", "read", "write", "shape", "dtype", "data", "f32", "u8", "bf16", "", "\0"]
anything = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | st.sampled_from(WORDS) | st.binary(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)


def mutated(value):
    """The value, with a few of its parts replaced by anything."""
    if isinstance(value, list):
        whole = st.tuples(*map(mutated, value)).map(list)
    elif isinstance(value, dict):
        whole = st.fixed_dictionaries({name: mutated(each) for name, each in value.items()})
    else:
        whole = st.just(value)
    return st.integers(0, 11).flatmap(lambda die: anything if die == 11 else whole)


@pytest.fixture(scope="module")
def small(registry_path):
    with serving(registry_path, "--limit", "resident=64MiB,allocation=64MiB") as server:
        yield server
        assert server.metric("worker_exits_total", reason="crash") == 0


@pytest.fixture(scope="module")
def remote(small):
    with kerndex.connect(small.url, backend="cpu") as connected:
        yield connected


def raw(remote):
    remote.kernel("test.write")
    channel = Channel(socket.socket(fileno=os.dup(remote.link._channel.socket.fileno())))
    channel.patience = lambda: 20
    return channel


OPERATIONS = [
    ["kernel", "test.scale", 1],
    ["zeros", 1, "f32", [2]],
    ["put", 2, "f32", [2]],
    ["read", [1, 4, 1]],
    ["write", 2],
    ["launch", "test.scale.v1", [1, {"shape": [2]}, None, 2.0]],
    ["launch", "test.scale.v1", [{"shape": [1]}, [2, 0, 1], 1, 2]],
    ["launch", "test.add_bias.v1", [1, None, 2, None]],
]


@thorough
@given(
    st.lists(st.sampled_from(OPERATIONS), max_size=4).flatmap(lambda some: mutated([False, some, [2]])),
    st.binary(max_size=24),
)
def test_any_request_on_a_connection_gets_one_reply(remote, header, body):
    channel = raw(remote)
    with channel.socket:
        channel.send([False, [["zeros", 1, "f32", [2]], ["zeros", 2, "f32", [2]]], []])
        channel.send(header, [memoryview(body)])
        channel.send([False, [["zeros", 3, "u8", [1]], ["read", 3]], []])
        _, (problem, *_), last = channel.receive(), channel.receive(), channel.receive()
        assert problem is None or (problem["status"] < 500 and "last" not in problem), problem
        assert (last, channel.read_body()) == ([None, 0, None], b"\0")


@pytest.mark.parametrize(
    ("header", "code"),
    [
        ([False, [["launch", "test.scale.v1", [1, {"shape": [2]}, 1000, 1.0]]], []], "argument_mismatch"),
        ([False, [["launch", "test.scale.v1", [{"shape": [9]}, None, None, 1.0]]], []], "argument_mismatch"),
        ([False, [["launch", "test.scale.v1", [1, None, None, 1.0]]], []], "argument_mismatch"),
        ([False, [["read", [1, 4, 2]]], []], "argument_mismatch"),
        ([False, [["read", 99]], []], "buffer_lost"),
        ([False, [["dance"]], []], "argument_mismatch"),
    ],
)
def test_a_worker_checks_requests_for_itself(remote, header, code):
    channel = raw(remote)
    with channel.socket:
        channel.send([False, [["zeros", 1, "f32", [2]]], []])
        channel.send(header)
        assert (channel.receive()[0], channel.receive()[0]["code"]) == (None, code)


@pytest.mark.parametrize(
    "data",
    [
        PREFIX.pack(MAX_REQUEST_HEADER + 1, 0),
        PREFIX.pack(1, 0) + b"\xc1",
        PREFIX.pack(0, 0),
        PREFIX.pack(3, 0) + b"\x81\x90\x01",
        PREFIX.pack(5000, 0) + b"\x91" * 5000,
        PREFIX.pack(5, 0) + b"\xdd\xff\xff\xff\xff",
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=lambda data: data[:14].hex(),
)
def test_bytes_that_are_no_frame_end_the_connection_with_a_reason(small, data):
    with kerndex.connect(small.url, backend="cpu") as remote:
        channel = raw(remote)
        with channel.socket:
            channel.socket.sendall(data)
            problem = channel.receive()[0]
        assert (problem["code"], problem["last"]) == ("argument_mismatch", True)


@thorough
@given(mutated([None, 1, None]) | mutated([kerndex.NotFound("x").to_problem(), 0, None]), st.binary(max_size=12))
def test_any_reply_gives_the_client_a_result_or_a_kerndex_error(remote, header, body):
    scale, link = remote.kernel("test.scale"), remote.link
    ours, theirs = socket.socketpair()
    real, link._channel, link._trusted_until = link._channel, Channel(ours), float("inf")
    with ours, theirs, suppress(kerndex.Error):
        theirs.sendall(PREFIX.pack(len(packed := msgpack.packb(header)), len(body)) + packed + body)
        theirs.shutdown(socket.SHUT_WR)
        assert scale(floats(1), a=1).tobytes() == body[:4]
    link._channel = real


ARRAY = {"dtype": "f32", "shape": [2], "data": bytes(8)}
CALLS = [
    ("test.scale", {"x": [1, 2], "y": ARRAY, "n": 2, "a": 1.5}),
    ("test.copy_bf16", {"x": [[1], [2]]}),
    ("test.min_max", {"x": [1], "low": 0, "high": None}),
    ("test.structs", {"x": ARRAY, "n": 1, "by": 1, "shift": 1}),
    ("demo.matmul", {"a": [], "b": [[1]], "m": 0, "n": 1, "k": 1}),
]


@thorough
@given(st.data())
def test_any_launch_over_http_is_answered_below_500(small, data):
    name, args = data.draw(st.sampled_from(CALLS))
    body = msgpack.packb(data.draw(mutated({"backend": "cpu", "args": args})))
    headers = {"Content-Type": "application/msgpack", "Accept": data.draw(st.sampled_from(["*/*", "application/json"]))}
    reply = small.request(f"/v1/kernels/{name}/1/launch", body, headers)
    assert reply.status in (200, 409, 422), reply.body


def test_schemathesis_finds_no_failure(small, tmp_path):
    if not (program := shutil.which("schemathesis", path=os.path.dirname(sys.executable))):
        pytest.skip("schemathesis is not installed")
    # Real names, so that requests get past the look-up.
    (tmp_path / "real.toml").write_text('[parameters]\n"path.target" = "demo.saxpy"\n"path.version" = "1"\n')
    (tmp_path / "hooks.py").write_text(
        "import msgpack, schemathesis\n@schemathesis.serializer('application/msgpack')\n"
        "def pack(context, value):\n    return msgpack.packb(value, default=str, unicode_errors='replace')"
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    examples = str(max(thorough.max_examples // 15, 1))
    for configuration in ([], ["--config-file", "real.toml"]):
        words = [*configuration, "run", f"{small.url}/openapi.json", "-c", checks, "-n", examples, "--seed", "1"]
        result = subprocess.run(
            [program, *words],
            cwd=tmp_path,
            env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-5000:]


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "k.kdx"
    args = ["x: in f32[n]"]
    write(path, *((b"payload %d" % i, {"target": f"k{i % 3}", "arch": f"sm_8{i}", "args": args}) for i in range(5)))
    return path, path.read_bytes()


@thorough
@given(st.randoms(use_true_random=False))
def test_a_file_whose_checksums_all_pass_still_gives_only_kerndex_errors(intact, random):
    """A forger can make any checksum pass. The answers are then his, but the reader must not fail in other ways."""

    class Passing(int):
        __eq__, __ne__, __hash__ = lambda *_: True, lambda *_: False, int.__hash__

        def __xor__(self, other):
            return Passing(int(self) ^ other)

    path, data = intact[0], bytearray(intact[1])
    for _ in range(random.randint(1, 4)):
        at = random.randrange(len(layout.MAGIC), len(data) - 8)
        huge = struct.pack("<Q", random.choice([0, 1, len(data) - 1, len(data), 2**32 - 1, 2**63, 2**64 - 1]))
        data[at : at + 8] = huge if random.random() < 0.3 else bytes([random.randrange(256)]) + data[at + 1 : at + 8]
    path.unlink()
    path.write_bytes(data)
    with pytest.MonkeyPatch.context() as patch, suppress(kerndex.Error):
        real = layout.checksum
        for module in ("reader", "index"):
            patch.setattr(f"kerndex.registry.{module}.checksum", lambda *given: Passing(real(*given)))
        patch.setattr(layout, "is_sealed", lambda *_: True)
        registry = kerndex.open(path)
        for use in (
            lambda: list(registry.keys()),
            lambda: list(registry.verify()),
            lambda: [(each.variant, bytes(each.payload)) for i in range(4) for each in registry.artifacts(f"k{i}")],
            lambda: [
                (found := registry.find(f"k{i}", 1, "cuda_ptx")) and (found.payload, found.arch) for i in range(4)
            ],
            lambda: registry.choose("k1", device="sm_86"),
        ):
            with suppress(kerndex.Error):
                use()


def test_a_sealed_slot_that_points_far_past_the_end_is_corrupt(intact, tmp_path):
    data = bytearray(intact[1])
    header = layout.Header(*layout.HEADER.unpack_from(data))
    for index, at in enumerate(range(header.name_table, header.key_list, layout.NAME_SLOT_SIZE)):
        tag, size, _, check = layout.NAME_SLOT.unpack_from(data, at)
        fields = layout.NAME_SLOT.pack(tag, size, 2**64 - 1, check)
        data[at : at + layout.NAME_SLOT_SIZE] = layout.seal(fields, header.identity ^ index)
    data[header.key_table : header.name_table] = b"\xff" * (header.name_table - header.key_table)
    (tmp_path / "k.kdx").write_bytes(data)
    with refused("corrupt", "the record of k1"):
        kerndex.open(tmp_path / "k.kdx").find("k1", 1, "cuda_ptx")
