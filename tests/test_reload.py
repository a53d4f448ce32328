"""A server whose file is rebuilt under it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cli, eventually, pushed, refused, serving, write, writing

import kerndex

pytestmark = pytest.mark.usefixtures("cache", "publisher")


def payload(server, target="k"):
    reply = server.request(f"/v1/kernels/{target}/1/cuda_ptx/payload")
    return reply.body if reply.status == 200 else None


def test_a_rebuilt_file_is_picked_up_and_no_request_is_dropped(tmp_path):
    for value in range(1, 5):
        kerndex.build(writing(tmp_path, value), tmp_path / f"{value}.kdx")
    shutil.copy(tmp_path / "1.kdx", path := tmp_path / "live.kdx")
    done = threading.Event()

    def ask(way):
        seen = []
        while not done.is_set():
            seen.append(int(way()))
        return [*seen, int(way())]

    with serving(path) as server, kerndex.connect(server.url, "cpu") as remote, ThreadPoolExecutor() as pool:
        pushed(server, (b"pushed", {"target": "p"}))
        ways = [
            lambda: server.launch("k").json()["outputs"]["y"][0],
            lambda: remote.kernel("k")()[0],
            lambda: kerndex.open(server.url).kernel("k", backend="cpu")()[0],
        ]
        clients = [pool.submit(ask, way) for way in ways]
        try:
            for value, replace in ((2, shutil.copy), (3, shutil.move), (4, shutil.copy)):
                replace(tmp_path / f"{value}.kdx", path)
                eventually(lambda value=value: len(server.events("reloaded")) == value - 1)
        finally:
            done.set()
        for seen in (each.result() for each in clients):
            assert (seen, seen[-1]) == (sorted(seen), 4)
        assert payload(server, "p") == b"pushed"


def test_a_record_from_before_a_reload_still_gets_its_payload(tmp_path):
    write(path := tmp_path / "live.kdx", (b"old", {}))
    with serving(path) as server:
        held = kerndex.open(server.url).find("k", 1, "cuda")
        write(path, (b"new", {"target": "renamed"}))
        eventually(lambda: payload(server) is None)
        assert held.payload == b"old"


def test_a_damaged_or_missing_file_leaves_the_old_one_served(tmp_path):
    write(path := tmp_path / "live.kdx", (b"old", {}))
    write(tmp_path / "new.kdx", (b"new", {}), (b"fragile", {"target": "z"}))
    whole = (tmp_path / "new.kdx").read_bytes()
    with serving(path) as server:
        for count, damaged in enumerate([whole[:-9], whole.replace(b"fragile", b"Fragile"), b"", None], 1):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            eventually(lambda count=count: len(server.events("reload_refused")) == count)
            assert (payload(server), server.metric("stale")) == (b"old", 1)
        assert "payload of z/1/cuda_ptx" in server.events("reload_refused")[1]["cause"]
        path.write_bytes(whole)
        eventually(lambda: payload(server) == b"new")
        assert (server.metric("stale"), server.metric("reloads_total", outcome="refused")) == (0, 4)


def test_a_file_that_conflicts_with_a_push_waits_until_that_is_settled(tmp_path):
    write(path := tmp_path / "live.kdx", (b"old", {}))
    with serving(path) as server:
        pushed(server, (b"pushed", {"target": "p"}))
        for count, fields in enumerate([{"args": ["n: u32"], "arch": "sm_90"}, {}], 1):
            write(path, (b"new", {}), (b"rival", {"target": "p", **fields}))
            eventually(lambda count=count: len(server.events("reload_refused")) == count)
            assert "conflicts with what was pushed: p.v1" in server.events("reload_refused")[-1]["cause"]
            assert (payload(server), payload(server, "p")) == (b"old", b"pushed")
            assert "error (conflict)" in cli("serve", path, "--port", "0").stderr
        kerndex.push(path, server.url, rebuilt=True)
        assert (payload(server), payload(server, "p"), server.metric("stale")) == (b"new", b"rival", 0)


def test_what_was_pushed_stays_though_the_file_had_it_and_then_drops_it(tmp_path):
    write(path := tmp_path / "live.kdx", (b"both", {}))
    with serving(path) as server:
        assert pushed(server, (b"both", {})).unchanged == 1
        write(path, (b"other", {"target": "other"}))
        eventually(lambda: payload(server, "other"))
        assert payload(server) == b"both"
        (tmp_path / "live.kdx.d/0000000001.kdx").unlink()
        eventually(lambda: payload(server) is None)


def test_a_held_kernel_is_never_launched_under_another_contract(tmp_path):
    kerndex.build(writing(tmp_path, "a - b", scalars="ab"), path := tmp_path / "live.kdx")
    with serving(path) as server, kerndex.connect(server.url, "cpu") as remote:
        held = remote.kernel("k")
        kerndex.build(writing(tmp_path, "a - b", scalars="ba"), path)
        eventually(lambda: server.events("reloaded"))
        assert remote.kernel("k")(a=5, b=3)[0] == held(a=5, b=3)[0] == 2
        remote.link.drop()
        with refused("conflict", "k.v1", "ask the session for the kernel again"):
            held(a=5, b=3)


def test_the_operator_hears_when_a_push_overrides_the_file_or_its_removal_leaves_a_conflict(tmp_path):
    with serving(path := tmp_path / "live.kdx", "--create") as server:
        pushed(server, (b"first", {}))
        pushed(server, (b"second", {}), rebuilt=True)
        for count, (built, overridden) in enumerate([(b"first", ["k.v1 cuda_ptx sm_80"]), (b"second", [])]):
            write(path, (built, {}))
            event = eventually(lambda count=count: server.events("reloaded")[count:])[0]
            assert (event["overridden_by_pushes"], payload(server)) == (overridden, b"second")
        (tmp_path / "live.kdx.d/0000000002.kdx").unlink()
        eventually(lambda: server.metric("stale") and server.events("push_removed"))
        pushed(server, (b"second", {}), rebuilt=True)
        assert server.metric("stale") == 0


def test_a_pipeline_whose_stage_has_gone_fails_only_its_own_launches(tmp_path):
    kerndex.build([writing(tmp_path, 1, "gone"), writing(tmp_path, 2)], path := tmp_path / "live.kdx")
    with serving(path) as server, kerndex.connect(server.url, "cpu") as remote:
        stale, sound = (
            remote.pipeline(args=["y: out i32[1]"], stages=[{"kernel": f"{name}.v1", "args": {"y": "y"}}])
            for name in ("gone", "k")
        )
        kerndex.build(writing(tmp_path, 2), path)
        eventually(lambda: server.events("reloaded"))
        remote.link.drop()
        assert sound()[0] == 2
        with refused("not_found", "gone"):
            stale()
