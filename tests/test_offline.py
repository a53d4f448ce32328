"""The cache of fetched kernels: shared, damaged, full, and all that there is."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from hosts import hosting
from support import cli, eventually, refused, serving, write, writing

import kerndex

pytestmark = pytest.mark.usefixtures("cache")

FETCH = """
import hashlib, sys, kerndex
for name in sys.argv[2:]:
    print(hashlib.sha256(kerndex.open(sys.argv[1]).find(name, 1, "cuda").payload).hexdigest())
"""


def fetching(url, *names):
    return subprocess.Popen([sys.executable, "-c", FETCH, url, *names], stdout=subprocess.PIPE, text=True)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "ledger"]


def test_eight_processes_share_an_empty_cache_and_one_is_killed_halfway(tmp_path, cache):
    digest = (
        write(path := tmp_path / "k.kdx", (np.random.default_rng(0).bytes(8 << 20), {})).find("k", 1, "cuda").sha256
    )
    halfway, go_on = [], threading.Event()

    def answer(request):
        status, body, headers = request.range_of(path)
        request.reply(status, body[: 4 << 20], Content_Length=len(body), **headers)
        if len(body) > 4 << 20:
            halfway.append(request)
            go_on.wait(60)
            request.wfile.write(body[4 << 20 :])

    with hosting(answer) as host:
        victim, *others = (fetching(f"{host.url}/k.kdx", "k") for _ in range(8))
        eventually(lambda: len(halfway) == 8)
        victim.kill()
        go_on.set()
        assert [each.communicate()[0].strip() for each in (victim, *others)] == ["", *[digest] * 7]
        assert [each.name for each in files(cache / "payloads")] == [digest]
        for damage in (lambda data: data[:1000], lambda data: data[:-1] + bytes([data[-1] ^ 1])):
            halfway.clear()
            (cache / "payloads" / digest).write_bytes(damage((cache / "payloads" / digest).read_bytes()))
            for _ in range(2):
                assert fetching(f"{host.url}/k.kdx", "k").communicate()[0].strip() == digest
            assert len(halfway) == 1


@pytest.mark.parametrize("kind", ["server", "static"])
def test_a_full_read_only_cache_works_with_no_server(tmp_path, cache, monkeypatch, kind):
    kernels = [writing(tmp_path, 1), writing(tmp_path, 2, version=2), writing(tmp_path, 3, target="unfetched")]
    kerndex.build([*kernels, writing(tmp_path, 4, target="unasked")], path := tmp_path / "k.kdx")
    with serving(path) if kind == "server" else hosting(lambda request: request.send_range(path)) as host:
        url = host.url + "/k.kdx" * (kind == "static")
        assert [kerndex.open(url).kernel("k", version, backend="cpu")()[0] for version in (1, 2)] == [1, 2]
        assert kerndex.open(url).find("unfetched")
        kerndex.lock(url, tmp_path / "kerndex.lock", kernels="k.v1")
    monkeypatch.setenv("KERNDEX_OFFLINE", "1")
    # Root ignores modes, so the program is also denied the right to do that.
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    script = f"""
import ctypes, socket, kerndex
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(4, 4, 0, 0, 0, 0))
socket.socket.connect = None
print([int(kerndex.open({url!r}).kernel(name, backend="cpu")()[0]) for name in ("k.v1", "k.v2", "k")])
print(int(kerndex.open({url!r}, lock={str(tmp_path / "kerndex.lock")!r}).kernel("k", backend="cpu")()[0]))
"""
    try:
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1, 2, 2]\n1\n"
    finally:
        subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert [key.name for key in kerndex.open(url).keys()] == ["k.v1", "k.v2", "unfetched.v1"]  # noqa: SIM118
    for name, missing in [("k.v3", "k.v3"), ("unasked", "unasked"), ("unfetched", "unfetched.v1 cpu_object")]:
        with refused("unreachable", missing, "is not in the cache", "KERNDEX_OFFLINE"):
            bytes(kerndex.open(url).find(name).payload)
    assert "KERNDEX_OFFLINE" in cli("pull", url, "-o", tmp_path / "part.kdx").stderr


def test_without_its_server_a_version_comes_from_the_cache_but_the_latest_does_not(tmp_path, monkeypatch):
    write(tmp_path / "k.kdx", (b"right", {}))
    monkeypatch.setattr("kerndex.registry.remote.endpoint.time.sleep", lambda seconds: None)
    with serving(tmp_path / "k.kdx") as server:
        assert kerndex.open(server.url).find("k", None, "cuda").payload == b"right"
    assert kerndex.open(server.url).find("k", 1, "cuda").payload == b"right"
    with refused("unreachable", "k.v1 is cached"):
        kerndex.open(server.url).find("k", None, "cuda")


def test_a_withdrawn_version_does_not_come_back_offline(tmp_path, monkeypatch):
    write(path := tmp_path / "k.kdx", (b"good", {}), (b"bad", {"version": 2}))
    with hosting(lambda request: request.send_range(path)) as host:
        assert kerndex.open(url := f"{host.url}/k.kdx").find("k", None, "cuda").payload == b"bad"
        write(path, (b"good", {}))
        assert kerndex.open(url).find("k", None, "cuda").payload == b"good"
    monkeypatch.setenv("KERNDEX_OFFLINE", "true")
    assert kerndex.open(url).find("k", None, "cuda").payload == b"good"
    with refused("unreachable", "not in the cache"):
        kerndex.open(f"{host.url}/another.kdx").find("k", None, "cuda")


def test_the_cache_stays_within_its_size_and_drops_the_longest_unused(tmp_path, cache, monkeypatch):
    sizes = {f"k{i}": 100_000 for i in range(40)} | {"huge": 2_000_000}
    registry = write(tmp_path / "k.kdx", *((os.urandom(size), {"target": name}) for name, size in sizes.items()))
    digests = {name: registry.find(name, 1, "cuda").sha256 for name in sizes}
    monkeypatch.setenv("KERNDEX_CACHE_SIZE", "1MB")
    with serving(tmp_path / "k.kdx") as server:
        orders = [[*np.random.default_rng(seed).permutation([*sizes])] for seed in range(4)]
        for order, process in [(order, fetching(server.url, *order)) for order in orders]:
            assert process.communicate()[0].split() == [digests[name] for name in order]
        assert 500_000 < sum(each.stat().st_size for each in files(cache)) <= 1_000_000
        kept = cache / "payloads" / digests["k0"]
        assert kerndex.open(server.url).find("k0", 1, "cuda").payload
        os.link(kept, tmp_path / "first")
        for name in sizes:
            assert all(kerndex.open(server.url).find(each, 1, "cuda").payload for each in (name, "k0"))
            threading.Event().wait(0.005)  # Files' times are coarse.
    assert kept.samefile(tmp_path / "first")
    assert not (cache / "payloads" / digests["k1"]).exists()


def test_a_cache_that_cannot_be_made_costs_only_time(server, monkeypatch):
    monkeypatch.setenv("KERNDEX_CACHE", "/dev/null/cache")
    assert kerndex.open(server.url).kernel("test.write", backend="cpu")()[0] == 2


@pytest.mark.parametrize("name", ["KERNDEX_OFFLINE", "KERNDEX_CACHE_SIZE"])
def test_a_setting_that_makes_no_sense_is_named(server, monkeypatch, name):
    monkeypatch.setenv(name, "plenty")
    with refused("argument_mismatch", name, "plenty"):
        kerndex.open(server.url)


def test_what_was_only_looked_at_or_refused_does_not_displace_what_has_worked(tmp_path, monkeypatch):
    write(path := tmp_path / "k.kdx", (b"worked", {}))
    with hosting(lambda request: request.send_range(path)) as host:
        kerndex.lock(url := f"{host.url}/k.kdx?release=1", lock := tmp_path / "kerndex.lock")
        assert kerndex.open(url, lock=lock).find("k", 1, "cuda").payload == b"worked"
        write(path, (b"rebuilt", {}), (b"newer", {"version": 2}))
        with refused("untrusted"):
            kerndex.open(url, lock=lock).find("k", 1, "cuda")
        assert cli("show", url, "k").returncode == 0
        assert kerndex.open(url.replace("release=1", "release=2")).find("k", 1, "cuda").payload == b"rebuilt"
    monkeypatch.setenv("KERNDEX_OFFLINE", "1")
    assert [kerndex.open(url, lock=each).find("k", None, "cuda").payload for each in (lock, None)] == [b"worked"] * 2
