import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest
from support import assert_problem, eventually, floats, serving, write

SAXPY = "/v1/kernels/demo.saxpy/1"
PAYLOAD = f"{SAXPY}/cpu_object/payload"
JSON = {"Content-Type": "application/json"}
MSGPACK = {"Content-Type": "application/msgpack"}


def test_the_list_comes_in_pages(server, registry):
    listed, after = [], ""
    while after is not None:
        page = server.request(f"/v1/kernels?prefix=test.&limit=7&after={after}").json()
        assert 0 < len(page["kernels"]) <= 7
        listed += [tuple(key.values()) for key in page["kernels"]]
        after = page["next"]
    assert listed == list(registry.keys("test."))


def test_a_record_comes_as_json_or_msgpack(server, registry):
    artifact = registry.find("test.write", 2)
    expected = {**artifact.record, "variants": [artifact.arch]}
    assert server.request("/v1/kernels/test.write/latest/cpu_object").json() == expected
    packed = server.request("/v1/kernels/test.write/2/cpu_object", headers={"Accept": "application/msgpack"})
    assert msgpack.unpackb(packed.body) == expected


@pytest.mark.parametrize("headers", [{}, {"Connection": "close"}])
def test_a_payload_has_validators_and_ranges(server, registry, headers):
    artifact = registry.find("demo.saxpy", 1)
    data, tag = bytes(artifact.payload), f'"{artifact.sha256}"'

    def get(path=PAYLOAD, method=None, **more):
        return server.request(path, method=method, headers=headers | {k.replace("_", "-"): v for k, v in more.items()})

    whole, head = get(), get(method="HEAD")
    assert (whole.body, whole.headers["ETag"], whole.headers["Accept-Ranges"]) == (data, tag, "bytes")
    assert (head.body, head.headers["Content-Length"]) == (b"", str(len(data)))
    assert get(If_None_Match=f'"other", W/{tag}').status == 304
    for asked, part in [("4-9", data[4:10]), ("10-", data[10:]), ("-5", data[-5:]), ("1-99999999", data[1:])]:
        reply = get(Range=f"bytes={asked}", If_Range=tag)
        assert (reply.status, reply.body) == (206, part)
    assert get(Range="bytes=4-9").headers["Content-Range"] == f"bytes 4-9/{len(data)}"
    assert get(Range="bytes=4-9", If_Range='"older"').body == get(Range="bytes=9-4").body == data
    assert_problem(get(Range=f"bytes={len(data)}-"), 416, "argument_mismatch")
    assert "no-cache" in get(PAYLOAD.replace("/1/", "/latest/")).headers["Cache-Control"]
    assert "immutable" in get(f"{PAYLOAD}?sha256={artifact.sha256}").headers["Cache-Control"]
    assert_problem(get(f"{PAYLOAD}?sha256=0"), 404, "not_found")
    assert_problem(get(f"{PAYLOAD}?arch=sm_80"), 404, "not_found", artifact.arch)


def test_pipelined_requests_are_answered_in_order(server):
    paths = [PAYLOAD, "/healthz", PAYLOAD, "/nothing"]
    requests = "".join(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n" for path in paths)
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sock:
        sock.sendall(requests[:-2].encode() + b"Connection: close\r\n\r\n")
        replies = sock.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [(reply[:3], b"ELF" in reply) for reply in replies] == [
        (b"200", True),
        (b"200", False),
        (b"200", True),
        (b"404", False),
    ]


def test_an_offer_of_http2_is_declined_and_its_body_read(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    for n in (1, 100_000):
        body = {"backend": "cpu", "args": {"x": [1] * n}}
        assert server.request("/v1/kernels/demo.sum/1/launch", body, offer).json()["outputs"] == {"total": [n]}
    assert server.request(PAYLOAD, None, offer).body == server.request(PAYLOAD).body


def test_a_large_payload_arrives_whole_and_a_damaged_one_not_at_all(tmp_path):
    large = np.random.default_rng(0).bytes(5_000_001)
    write(tmp_path / "r.kdx", (large, {"target": "large"}), (b"fragile", {"target": "small"}))
    (tmp_path / "r.kdx").write_bytes((tmp_path / "r.kdx").read_bytes().replace(b"fragile", b"Fragile"))
    with serving(tmp_path / "r.kdx") as server:
        assert server.request("/v1/kernels/large/1/cuda_ptx/payload").body == large
        assert_problem(server.request("/v1/kernels/small/1/cuda_ptx/payload"), 500, "corrupt")


def test_lookup_answers_many_keys(server, registry):
    keys = [["demo.saxpy", 1, "cpu_object"], ["nothing", 1, "cpu_object"], ["test.write", "latest", "cpu_object"]]
    first, absent, last = msgpack.unpackb(server.request("/v1/lookup", msgpack.packb({"keys": keys}), MSGPACK).body)[
        "artifacts"
    ]
    assert (first["payload"], absent, last["version"]) == (registry.find(*keys[0]).payload, None, 2)
    assert first["sha256"] == hashlib.sha256(first["payload"]).hexdigest()
    assert_problem(server.request("/v1/lookup", {"keys": keys * 2000}), 422, "limit_exceeded", "6000 keys")


def test_a_launch_in_json(server, backend):
    answer = server.request(f"{SAXPY}/launch", {"backend": backend, "args": {"x": [1, 2], "y": [0, 0], "a": 2}}).json()
    assert (answer["outputs"], answer["grid"], answer["block"]) == ({"y": [2, 4]}, [1, 1, 1], [256, 1, 1])
    assert answer["timings"].keys() == {"queue", "load", "bind", "run"}


def test_a_launch_in_msgpack(server, backend):
    def array(*values):
        return {"dtype": "f32", "shape": [len(values)], "data": floats(*values).tobytes()}

    def launch(**args):
        return server.request(f"{SAXPY}/launch", msgpack.packb({"backend": backend, "args": args}), MSGPACK)

    assert msgpack.unpackb(launch(x=array(1, 2), y=array(1, 1), a=2).body)["outputs"] == {"y": array(3, 5)}
    assert msgpack.unpackb(launch(x=array(), y=array(), a=2).body)["outputs"] == {"y": array()}
    assert_problem(
        launch(x={**array(1, 2), "dtype": "i32"}, y=array(1, 1), a=2), 422, "argument_mismatch", "x holds int32"
    )
    assert_problem(launch(x={**array(1), "shape": [2]}, y=array(1, 1), a=2), 422, "argument_mismatch", "takes 8 bytes")


@pytest.mark.parametrize(
    ("dtype", "values", "phrase"),
    [
        ("u64", [[2**64 - 1, 0]], None),
        ("f32", [["NaN", "Infinity", "-Infinity", 0.5]], None),
        ("bf16", [[1.5], [-2]], None),
        ("bool", [[True, False]], None),
        ("u64", [[2**64]], "does not fit u64"),
        ("u8", [[-1]], "does not fit u8"),
        ("i32", [[2.5]], "2.5 is not i32"),
        ("i32", [[True]], "True is not i32"),
        ("f32", [[1e40]], "does not fit f32"),
        ("f8e4m3", [[1000]], "does not fit f8e4m3"),
        ("f32", [["1"]], "'1' is not f32"),
        ("f32", [[None]], "None is not f32"),
        ("f32", [[1], [1, 2]], "ragged"),
    ],
)
def test_json_arrays_are_exact_or_refused(server, dtype, values, phrase):
    reply = server.request(f"/v1/kernels/test.copy_{dtype}/1/launch", {"backend": "cpu", "args": {"x": values}})
    if phrase:
        assert_problem(reply, 422, "argument_mismatch", phrase)
    else:
        assert reply.json()["outputs"] == {"y": values}


@pytest.mark.parametrize("args", ['"x": [1e999], "a": 1', '"x": [1], "a": -1e999'])
def test_a_json_number_past_f64_is_not_taken_for_infinity(server, args):
    body, headers = f'{{"backend": "cpu", "args": {{{args}}}}}', {"Content-Type": "application/json"}
    assert_problem(server.request("/v1/kernels/test.scale/1/launch", body, headers), 422, "argument_mismatch", "f64")


@pytest.mark.parametrize(("accept", "n"), [("application/json", 2**24 + 1), ("application/msgpack", 2**26 + 1)])
def test_outputs_too_large_for_an_answer_are_refused(server, accept, n):
    reply = server.request(
        "/v1/kernels/test.forgetful/1/launch", {"backend": "cpu", "args": {"n": n}}, {"Accept": accept}
    )
    assert_problem(reply, 422, "limit_exceeded", "the outputs take")


def test_more_launches_than_workers_wait_their_turn(server):
    def launch(number):
        return server.request(f"{SAXPY}/launch", {"backend": "cpu", "args": {"x": [number], "y": [0], "a": 2}})

    with ThreadPoolExecutor(16) as pool:
        assert [reply.json()["outputs"]["y"] for reply in pool.map(launch, range(100))] == [[2 * n] for n in range(100)]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "code", "phrase"),
    [
        ("/nothing", None, {}, 404, "not_found", "/nothing"),
        ("/v1/kernels/nothing/1/cpu_object", None, {}, 404, "not_found", "nothing"),
        (f"{SAXPY}/metal_msl/payload", None, {}, 404, "not_found", "it has: cpu_object"),
        ("/v1/kernels/demo.saxpy/one/cpu_object", None, {}, 422, "argument_mismatch", "'one'"),
        ("/v1/kernels?limit=0", None, {}, 422, "argument_mismatch", "limit"),
        ("/v1/kernels?after=x", None, {}, 422, "argument_mismatch", "not a key"),
        ("/v1/lookup", None, {}, 405, "argument_mismatch", "GET"),
        ("/v1/connect", None, {}, 422, "argument_mismatch", "upgrade"),
        ("/v1/kernels/nothing/1/launch", {"backend": "cpu"}, {}, 404, "not_found", "nothing"),
        (f"{SAXPY}/launch", {"args": {}}, {}, 422, "argument_mismatch", "backend"),
        (f"{SAXPY}/launch", {"backend": "cpu", "deadline": 0}, {}, 422, "argument_mismatch", "deadline"),
        (f"{SAXPY}/launch", {"backend": "tpu"}, {}, 409, "unavailable", "tpu"),
        (f"{SAXPY}/launch", {"backend": "cpu", "args": {"\ud800": 1}}, {}, 422, "argument_mismatch", ""),
        (
            f"{SAXPY}/launch",
            {"backend": "cpu", "args": {"x": [1], "y": [1], "a": 1, "n": 9}},
            {},
            422,
            "argument_mismatch",
            "n = 9",
        ),
        (f"{SAXPY}/launch", b"{", {"Content-Type": "application/json"}, 422, "argument_mismatch", "not valid"),
        (f"{SAXPY}/launch", b'{"args": NaN}', JSON, 422, "argument_mismatch", '"NaN"'),
        (f"{SAXPY}/launch", {"backend": "cpu", "args": [1]}, {}, 422, "argument_mismatch", "must be an object"),
        (f"{SAXPY}/launch", b"\xc1", MSGPACK, 422, "argument_mismatch", "not valid"),
        (f"{SAXPY}/launch", b"{}", {"Content-Type": "text/plain"}, 415, "argument_mismatch", "Content-Type"),
        (f"{SAXPY}/launch", b"", {**MSGPACK, "Content-Length": str(1 << 40)}, 413, "limit_exceeded", "bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_every_error_is_a_problem(server, path, body, headers, status, code, phrase):
    assert_problem(server.request(path, body, headers), status, code, phrase)


def test_health_workers_and_schema(server):
    assert server.request("/healthz").status == 200
    assert eventually(lambda: server.request("/readyz").json().get("backends"))["cpu"] == "ready"
    workers = server.workers()
    assert workers[0].keys() == {"backend", "index", "device", "node", "pid", "state"}
    assert server.process.pid not in [worker["pid"] for worker in workers]
    assert "/v1/kernels/{target}/{version}/launch" in server.request("/openapi.json").json()["paths"]


def test_the_server_itself_loads_no_kernel_and_no_driver(server, backend):
    server.request(f"{SAXPY}/launch", {"backend": backend, "args": {"x": [1], "y": [0], "a": 2}})
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "memfd:kerndex " not in maps
    assert "libcuda" not in maps
