"""Large arrays between a client and a worker on one machine."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from support import eventually, is_alive, refused, serving

import kerndex
from kerndex.service import area

SECRET = "ab" * 16


def areas():
    return len(re.findall("/memfd:kerndex-[0-9a-f]{32} ", Path("/proc/self/maps").read_text()))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_every_kind_of_array_arrives_whole_either_way(server, backend, shared_memory):
    before = areas()
    with kerndex.connect(server.url, backend, shared_memory=shared_memory) as remote:
        scale, saxpy, forgetful = map(remote.kernel, ("test.scale", "demo.saxpy", "test.forgetful"))
        for n in (50_001, 50_001, 50_001, 900_007, 900_007, 900_007, 40_000):
            x, wide = np.arange(n, dtype=np.float32), np.ones(2 * n, np.float32)
            np.testing.assert_array_equal(scale(x, a=2), 2 * x)
            saxpy(x=x[::-1], y=wide[::2], a=1)
            np.testing.assert_array_equal(wide.reshape(n, 2), np.stack([x[::-1] + 1, np.ones(n)], 1))
            assert not forgetful(n=n)[1:].any()
            with remote.batch():
                kept, doubled = remote.put(x), scale(x, a=2)
                kept.write(doubled)
            np.testing.assert_array_equal(kept.numpy(), 2 * x)
        assert areas() == before + shared_memory
    assert areas() == before


def test_a_crash_leaves_the_arrays_as_they_were_and_a_new_worker_shares_anew(registry_path):
    x, before = np.ones(100_000, np.float32), areas()
    with serving(registry_path) as server, kerndex.connect(server.url, "cpu") as remote:
        saxpy, y = remote.kernel("demo.saxpy"), 0 * x
        stages = [("demo.saxpy.v1", {"x": "x", "y": "y", "a": 1.0}), ("test.crash.v1", {"y": "t", "where": 8})]
        doomed = remote.pipeline(
            args=["x: in f32[n]", "y: inout f32[n]", "t: inout i32[1]"],
            stages=[{"kernel": name, "args": args} for name, args in stages],
        )
        for turn in (1, 2, 3):
            for _ in range(3):
                saxpy(x=x, y=y, a=1)
            assert areas() == before + 1
            if turn == 2:
                os.kill(pid := min(server.pids("connected")), signal.SIGKILL)
                eventually(lambda pid=pid: not is_alive(pid) and not server.pids("connected"))
            else:
                with refused("kernel_crashed"):
                    doomed(x, y, np.zeros(1, np.int32))
            assert {*y} == {3 * turn}
        eventually(lambda: server.metric("transfer_bytes_total", direction="out") == 9 * y.nbytes)


def test_arrays_past_what_a_worker_may_keep_take_the_socket(registry_path):
    x, before = np.ones(1 << 22, np.float32), areas()
    with serving(registry_path, "--limit", "memory=400MiB") as server, kerndex.connect(server.url, "cpu") as remote:
        scale = remote.kernel("test.scale")
        for n, count in [(len(x), 0), (100_000, 1), (len(x), 1)]:
            assert all((scale(x[:n], a=2) == 2).all() for _ in range(3))
            assert areas() == before + count


def test_a_client_maps_only_sealed_memory_that_bears_its_own_secret(tmp_path):
    (tmp_path / "mine").write_bytes(bytes(4096))
    right, other = area.create(SECRET, 4096), area.create("cd" * 16, 4096)
    unsealed, file = os.memfd_create(f"kerndex-{SECRET}"), os.open(tmp_path / "mine", os.O_RDWR)
    os.ftruncate(unsealed, 4096)
    found = [area.find(SECRET, 4096, os.getpid(), each) for each in (right, other, unsealed, file, 9999, "../..")]
    assert [*map(bool, found)] == [True, *[False] * 5]
    assert not area.find(SECRET, 8192, os.getpid(), right)
    for descriptor in (right, other, unsealed, file):
        os.close(descriptor)


def test_an_interrupt_while_the_area_grows_leaves_no_stale_one(server, monkeypatch):
    def interrupted(*given):
        raise KeyboardInterrupt

    x = np.ones(100_000, np.float32)
    with kerndex.connect(server.url, "cpu") as remote:
        scale = remote.kernel("test.scale")
        for size in (1, 1, 1, 10):
            scale(np.tile(x, size), a=1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(area, "find", interrupted)
            scale(np.tile(x, 10), a=1)
        assert [scale(x, a=a)[-1] for a in (2, 3)] == [2, 3]
