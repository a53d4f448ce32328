"""`map`: many independent launches, in order, each with its own result or error."""

import itertools
import threading
import weakref

import numpy as np
import pytest
from support import FOR_EVER, eventually, floats, one, refused, serving

import kerndex


def codes(results):
    return [(each.code, each.index) if isinstance(each, kerndex.Error) else each.tolist() for each in results]


def test_results_come_in_order_and_a_refusal_is_only_its_own_calls(session):
    scale = session.kernel("test.scale")
    calls = [{"x": floats(n), "a": 2} for n in range(200)]
    assert codes(session.map(scale, calls)) == [[2 * n] for n in range(200)]
    y = floats(0)
    mixed = [(floats(1), y, 1, 3), {"x": np.ones(1), "a": 1}, floats(1), {"x": floats(1)}, {1: 1}, calls[4]]
    assert codes(session.map("test.scale", mixed)) == [[3], *(("argument_mismatch", n) for n in range(1, 5)), [8]]
    assert (y.tolist(), [*session.map(scale, [])]) == ([3], [])
    with refused("not_found"):
        session.map("test.absent", [])
    with refused("argument_mismatch", "workers is 0"):
        session.map(scale, calls, workers=0)
    with refused("argument_mismatch", "batch"), session.batch():
        session.map(scale, calls)


def test_a_composed_pipeline_and_resident_inputs(server, backend):
    with kerndex.connect(server.url, backend) as remote:
        stages = [{"kernel": "test.scale.v1", "args": {"x": x, "y": y, "a": "a"}} for x, y in ("xt", "ty")]
        twice = remote.pipeline(args=["x: in f32[n]", "y: out f32[n]", "a: f32"], scratch=["t: f32[n]"], stages=stages)
        x = remote.put(floats(1, 2, 3))
        assert codes(remote.map(twice, ({"x": x[1:], "a": n} for n in range(20)))) == [
            [2 * n * n, 3 * n * n] for n in range(20)
        ]
        x.write(floats(5, 5, 5))
        written, result = remote.map(twice, [{"x": floats(1, 1, 1), "y": x, "a": 1}, {"x": x, "a": 1}])
        assert ("y must be a host array" in str(written), type(result), result.tolist()) == (True, np.ndarray, [5] * 3)
        x.free()
        assert codes(remote.map(twice, [{"x": x, "a": 1}])) == [("buffer_lost", 0)]


def test_a_crash_or_an_overrun_fails_one_call_and_spares_the_sessions_buffers(server, backend):
    with kerndex.connect(server.url, backend, deadline=1) as remote:
        kept = remote.put(one() + 7)
        results = codes(remote.map("test.crash", ((one(), 8 * (n in (3, 4))) for n in range(12)), workers=2))
        assert results == [("kernel_crashed", n) if n in (3, 4) else results[0] for n in range(12)]
        assert type(results[0]) is list
        assert codes(remote.map("test.spin", [(one(), FOR_EVER)])) == [("deadline_exceeded", 0)]
        assert kept.numpy()[0] == 7


def test_all_workers_take_part_and_end_with_the_session(registry_path):
    with serving(registry_path, "--workers", "3") as server:
        with kerndex.connect(server.url, "cpu") as remote:
            results, pids = remote.map("test.threads", itertools.repeat({"n": 1, "microseconds": 1000})), set()
            eventually(lambda: pids.add(next(results)[0]) or len(pids) == 3)
            results.close()
            eventually(lambda: not any(each.name == "kerndex.map" for each in threading.enumerate()))
            assert len(server.pids("connected")) <= 4
        eventually(lambda: not server.pids("connected"))


def test_endless_calls_take_bounded_memory(server):
    taken = []

    def calls():
        while True:
            taken.append(weakref.ref(x := np.ones(1000, np.float32)))
            yield {"x": x, "a": 1}

    with kerndex.connect(server.url, "cpu") as remote:
        for given, _ in enumerate(itertools.islice(remote.map("test.scale", calls(), workers=2), 300), 1):
            assert len(taken) - given <= 8
            assert sum(each() is not None for each in taken) <= 12


def test_leaving_early_stops_what_runs_and_an_error_among_the_calls_comes_in_its_place(server):
    def calls():
        yield one(), 1
        raise KeyError("mine")

    with kerndex.connect(server.url, "cpu", deadline=1000) as remote:
        results = remote.map("test.spin", [(one(), 1), (one(), FOR_EVER)])
        next(results)
        results.close()
        results = remote.map("test.spin", calls())
        assert not isinstance(next(results), kerndex.Error)
        with pytest.raises(KeyError, match="mine"):
            next(results)


def test_it_makes_do_with_the_connections_that_it_gets_and_says_when_it_has_none(registry_path):
    with serving(registry_path, "--limit", "connections=2") as server, kerndex.connect(server.url, "cpu") as remote:
        write = remote.kernel("test.write")
        with kerndex.connect(server.url, "cpu"):
            assert codes(remote.map(write, [()] * 3, workers=4)) == [("overloaded", n) for n in range(3)]
        assert codes(remote.map(write, [()] * 50, workers=4)) == [[2]] * 50
        server.process.kill()
        assert codes(remote.map(write, [()] * 3, workers=2)) == [("unreachable", n) for n in range(3)]
