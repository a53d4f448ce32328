"""Publishing to a running server."""

import json
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
from hosts import hosting
from support import PUBLISHER, assert_problem, cli, eventually, pushed, refused, serving, write, writing

import kerndex
from kerndex.registry import layout

pytestmark = pytest.mark.usefixtures("cache", "publisher")

AS_PUBLISHER = {"Authorization": f"Bearer {PUBLISHER}", "Content-Type": "application/vnd.kerndex.registry"}


@pytest.fixture
def live(tmp_path):
    write(tmp_path / "live.kdx", (b"base", {"target": "base"}))
    with serving(tmp_path / "live.kdx") as server:
        yield server


def contents(source):
    return {str(each): bytes(each.payload) for each in kerndex.open(source).verify()}


def test_pushed_kernels_are_served_by_every_route_and_outlast_the_server(tmp_path, backend, registry_path):
    with serving(tmp_path / "live.kdx", "--create") as server:
        assert list(kerndex.open(server.url).keys()) == []
        assert "added" in cli("push", registry_path, server.url).stdout
        assert server.launch("test.scale", backend, x=[1], a=3).json()["outputs"] == {"y": [3]}
        with kerndex.connect(server.url, backend=backend) as remote:
            assert remote.kernel("test.write")()[0] == 2
        found = server.request("/v1/lookup", {"keys": [["test.write", 1, "cpu"], ["test.write.v2", 2, "cpu"]]})
        assert [each["version"] for each in msgpack.unpackb(found.body)["artifacts"]] == [1, 2]
        assert server.metric("pushes_total", outcome="ok") == 1
        server.process.kill()
    with serving(tmp_path / "live.kdx") as server:
        assert kerndex.diff(server.url, registry_path) == []


def test_only_the_publish_token_publishes_and_it_does_nothing_else(tmp_path, monkeypatch):
    write(tmp_path / "new.kdx", (b"new", {}))
    with serving(tmp_path / "live.kdx", "--create", KERNDEX_TOKEN="launch") as server:
        for path in ("/v1/push", "/v1/push/plan", "/v1/push%0A", "/v1/%70ush"):
            for token in ("launch", ""):
                headers = {**AS_PUBLISHER, "Authorization": f"Bearer {token}"}
                reply = server.request(path, (tmp_path / "new.kdx").read_bytes(), headers)
                assert_problem(reply, 401, "unauthorized", "KERNDEX_PUBLISH_TOKEN")
        with refused("unauthorized"):
            kerndex.open(server.url, token=PUBLISHER).find("k")
        assert kerndex.open(server.url, token="launch").find("k", 1, "cuda") is None
        assert kerndex.push(tmp_path / "new.kdx", server.url).added == 1
        assert PUBLISHER not in server.log.read_text()
    assert "the same as KERNDEX_TOKEN" in cli("serve", tmp_path / "live.kdx", KERNDEX_TOKEN=PUBLISHER).stderr
    with serving(tmp_path / "live.kdx", KERNDEX_PUBLISH_TOKEN="") as server:
        for token in (PUBLISHER, " "):
            with refused("unauthorized", "publishing is off"):
                kerndex.push(tmp_path / "new.kdx", server.url, token=token)


@pytest.mark.parametrize("is_in_file", [True, False])
def test_a_published_variant_never_changes(live, tmp_path, is_in_file):
    name = {"target": "base" if is_in_file else "k"}
    assert pushed(live, (b"base", name)) == ((0, 0, 0, 1) if is_in_file else (1, 0, 0, 0))
    assert pushed(live, (b"base", name), (b"more", {**name, "arch": "sm_90", "block": [64]})) == (1, 0, 0, 1)
    before = contents(live.url)
    for payload, fields, phrase in [
        (b"other", {}, "--rebuilt"),
        (b"base", {"entry": "another"}, "entry k -> another"),
        (b"base", {"block": [32]}, "block [] -> [32]"),
        (b"base", {"args": ["n: u32"]}, "another contract"),
        (b"base", {"args": ["n: u32"], "arch": "sm_75"}, "another contract"),
        (b"base", {"args": ["n: u32"], "format": "metal_msl"}, "another contract"),
    ]:
        entries = (b"first", {"target": "a"}), (payload, name | fields), (b"last", {"target": "z"})
        with refused("conflict", f"{name['target']}.v1", phrase):
            pushed(live, *entries)
        write(tmp_path / "raw.kdx", *entries)
        assert_problem(live.request("/v1/push", (tmp_path / "raw.kdx").read_bytes(), AS_PUBLISHER), 409, "conflict")
        if "block" in fields or "args" in fields:
            with refused("conflict", "another contract"):
                pushed(live, *entries, rebuilt=True)
    assert contents(live.url) == before
    assert pushed(live, (b"base", {**name, "doc": "Now it says what it does"})) == (0, 0, 1, 0)
    assert kerndex.open(live.url).find(name["target"], 1, "cuda").record["doc"] == "Now it says what it does"


def test_latest_the_most_portable_and_listings_span_the_file_and_the_pushes(live):
    pushed(live, (b"v3", {"target": "base", "version": 3, "format": "metal_msl"}), (b"a", {"target": "a"}))
    assert live.request("/v1/kernels/base/1/cuda_ptx/payload").body == b"base"
    pushed(live, (b"older", {"target": "base", "arch": "sm_70"}), (b"v2", {"target": "base", "version": 2}))
    assert live.request("/v1/kernels/base/1/cuda_ptx/payload").body == b"older"
    assert live.request("/v1/kernels/base.v1/1/cuda_ptx/payload").body == b"older"
    registry = kerndex.open(live.url)
    assert (registry.find("base", None, "metal").version, registry.find("base", None, "cuda")) == (3, None)
    assert [key.name for key in registry.keys()] == ["a.v1", "base.v1", "base.v2", "base.v3"]  # noqa: SIM118
    for route, field, expected in [
        ("kernels?prefix=b", "kernels", 3),
        ("search?q=V3+BASE", "kernels", 1),
        ("search?q=vcuda", "kernels", 0),
        ("search?q=ptx+BASE", "kernels", 2),
        ("artifacts?prefix=", "artifacts", 5),
    ]:
        listed, after = [], ""
        while after is not None:
            page = live.request(f"/v1/{route}&limit=1&after={after}").json()
            listed, after = listed + page[field], page["next"]
        assert len({json.dumps(each) for each in listed}) == len(listed) == expected


def test_a_rebuild_replaces_the_payload_and_a_lock_file_keeps_the_old_one(tmp_path):
    def result(**options):
        return kerndex.open(server.url, **options).kernel("k", backend="cpu")()[0]

    for value in (1, 2, 3):
        kerndex.build(writing(tmp_path, value), tmp_path / f"{value}.kdx")
    kerndex.build(writing(tmp_path, 1), tmp_path / "live.kdx")
    with serving(tmp_path / "live.kdx", "--workers", "1") as server, kerndex.connect(server.url, "cpu") as remote:
        for value in (1, 2):
            assert result() == remote.kernel("k")()[0] == server.launch("k").json()["outputs"]["y"][0] == value
            kerndex.lock(server.url, tmp_path / f"{value}.lock")
            assert "1 replaced" in cli("push", tmp_path / f"{value + 1}.kdx", server.url, "--rebuilt").stdout
        with refused("conflict"):
            kerndex.push(tmp_path / "1.kdx", server.url)
    kerndex.build(writing(tmp_path, 9, target="other"), tmp_path / "live.kdx")
    with serving(tmp_path / "live.kdx") as server:
        assert [result(), result(lock=tmp_path / "1.lock"), result(lock=tmp_path / "2.lock")] == [3, 1, 2]
        assert kerndex.push(tmp_path / "1.kdx", server.url, rebuilt=True).replaced == 1
        assert [result(), result(lock=tmp_path / "2.lock")] == [1, 2]


def test_only_what_the_server_lacks_travels(live):
    large, sizes = (os.urandom(1 << 20), {}), []
    pushed(live, large)

    def answer(request):
        sizes.append(int(request.headers["Content-Length"]))
        request.relay(live.port)

    with hosting(answer) as relay:
        assert pushed(relay, large, (b"small", {"version": 2})) == (1, 0, 0, 1)
        assert pushed(relay, large) == (0, 0, 0, 1)
    assert (len(sizes), sum(sizes) < 10_000) == (3, True)


def test_a_push_whose_answer_is_lost_is_tried_again_and_stored_once(live, tmp_path):
    def answer(request):
        if request.path == "/v1/push" and len(relay.seen) == 2:
            request.reply, request.close_connection = lambda *_, **__: None, True
        request.relay(live.port)

    with hosting(answer) as relay:
        assert sum(pushed(relay, (b"once", {}))) == 1
    assert (len(relay.seen), len([*(tmp_path / "live.kdx.d").glob("*.kdx")])) == (3, 1)


def test_concurrent_pushes_to_two_servers_lose_nothing_and_one_rival_wins(live, tmp_path):
    def push(number):
        server, own = (live, twin)[number % 2], (b"%d" % number, {"target": f"k{number}"})
        try:
            return pushed(server, own, *[(b"%d" % number, {"target": "rival"})] * (number < 8)).added
        except kerndex.Conflict:
            return 0

    with serving(tmp_path / "live.kdx") as twin, ThreadPoolExecutor(12) as pool:
        added = [*pool.map(push, range(40))]
        assert (sorted(added[:8]), added[8:]) == ([0] * 7 + [2], [1] * 32)
        expected = {f"k{number}.v1 cuda_ptx sm_80": b"%d" % number for number in range(40) if added[number]}
        expected |= {"base.v1 cuda_ptx sm_80": b"base", "rival.v1 cuda_ptx sm_80": b"%d" % added.index(2)}
        eventually(lambda: contents(live.url) == contents(twin.url) == expected)


def test_a_kill_in_the_middle_of_pushes_leaves_each_whole_or_absent(tmp_path, monkeypatch):
    monkeypatch.setattr("kerndex.registry.remote.endpoint.time.sleep", lambda seconds: None)
    answered, numbers = set(), iter(range(10_000))

    def keep_pushing(server):
        with refused("unreachable"):
            for number in numbers:
                pushed(server, *((os.urandom(200_000), {"target": f"k{number}", "version": v}) for v in (1, 2, 3)))
                answered.add(f"k{number}")

    for round in range(1, 4):
        with serving(tmp_path / "live.kdx", "--create") as server, ThreadPoolExecutor(4) as pool:
            pushers = [pool.submit(keep_pushing, server) for _ in range(4)]
            eventually(lambda round=round: len(answered) > 10 * round)
            server.process.send_signal(signal.SIGKILL)
            assert [each.result() for each in pushers] == [None] * 4
    with serving(tmp_path / "live.kdx") as server:
        targets = [each.target for each in kerndex.open(server.url).verify()]
    assert answered <= set(targets)
    assert {targets.count(target) for target in targets} == {3}


def test_an_upload_that_stops_or_finds_no_room_leaves_nothing(live, tmp_path):
    entry = (os.urandom(5 << 20), {})
    write(tmp_path / "new.kdx", entry)
    head = "".join(f"{name}: {value}\r\n" for name, value in {**AS_PUBLISHER, "Content-Length": 6 << 20}.items())
    with live.socket() as sock:
        sock.sendall(f"POST /v1/push HTTP/1.1\r\n{head}\r\n".encode() + (tmp_path / "new.kdx").read_bytes())
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, (2 << 20, hard))
    with refused("limit_exceeded", "cannot store the push"):
        pushed(live, entry)
    assert ([*contents(live.url).values()], [*(tmp_path / "live.kdx.d").iterdir()]) == ([b"base"], [])
    resource.prlimit(live.process.pid, resource.RLIMIT_FSIZE, (hard, hard))
    assert pushed(live, entry).added == 1


def test_a_damaged_forged_or_oversized_upload_is_refused(tmp_path):
    write(tmp_path / "a.kdx", (b"honest", {}), (b"other!", {"target": "l"}))
    data = (tmp_path / "a.kdx").read_bytes()
    # The key table leads to another payload than the records do, and every checksum agrees.
    entry, tag = data.index(b"k/1/cuda_ptx\0") + 13, layout.checksum(b"k/1/cuda_ptx\0")
    forged = layout.EXTENT.pack(data.index(b"other!"), 6, layout.checksum(b"other!") ^ tag ^ 6)
    two_faced = data[:entry] + forged + data[entry + len(forged) :]
    with serving(tmp_path / "live.kdx", "--create", "--limit", "push=100kB") as server:
        for body in (b"", b"text", data[:-1], data.replace(b"honest", b"Honest"), two_faced):
            assert_problem(server.request("/v1/push", body, AS_PUBLISHER), 422, "corrupt", "the upload")
        with refused("limit_exceeded", "`push` is 100000"):
            pushed(server, (os.urandom(20 << 20), {}))
        assert_problem(
            server.request("/v1/push", data, {**AS_PUBLISHER, "Content-Type": "text/plain"}), 415, "argument_mismatch"
        )
        for record in ({}, {"target": "../x", "version": 1, "format": 1}, {"target": "k", "version": [1]}):
            reply = server.request("/v1/push/plan", {"artifacts": [record]}, {"Authorization": f"Bearer {PUBLISHER}"})
            assert_problem(reply, 422, "invalid_artifact")
        assert (contents(server.url), server.events("registry_damaged")) == ({}, [])


def test_more_segments_than_stay_open(live, tmp_path):
    for number in range(300):
        pushed(live, (b"%d" % number, {"version": number + 1}))
    kerndex.pull(tmp_path / "live.kdx", tmp_path / "flat.kdx")
    assert len(contents(live.url)) == 301
    assert contents(tmp_path / "flat.kdx") == contents(live.url)


def test_pushing_again_mends_a_damaged_segment_and_commands_see_the_folder(live, tmp_path):
    pushed(live, (b"fragile", {}))
    write(tmp_path / "rival.kdx", (b"rival", {}))
    assert cli("diff", tmp_path / "live.kdx", tmp_path / "rival.kdx").returncode == 1
    (segment := tmp_path / "live.kdx.d" / eventually(lambda: live.events("pushed"))[0]["files"][0]).chmod(0o644)
    with segment.open("r+b") as file:
        os.pwrite(file.fileno(), b"F", segment.read_bytes().index(b"fragile"))
    assert segment.name in cli("verify", tmp_path / "live.kdx").stderr
    pushed(live, (b"fragile", {}))
    assert contents(live.url)["k.v1 cuda_ptx sm_80"] == b"fragile"
