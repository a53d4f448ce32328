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


def test_a_call_is_taken_as_it_is_though_its_dict_and_its_arrays_are_used_again(session):
    def calls():
        call, kept = {"x": floats(0), "a": np.array(0.0)}, session.put(floats(0))
        for n in range(40):
            call["x"][0], call["a"][()] = n, n + 1
            yield call
            kept.write(floats(n))
            yield {"x": kept, "a": 1}

    results = [np.asarray(each)[0] for each in session.map("test.scale", calls())]
    assert results == [each for n in range(40) for each in (n * (n + 1), n)]


def test_calls_that_could_race_for_an_output_are_refused(server):
    table, y = np.zeros((3, 50), np.float32), floats(0)
    with kerndex.connect(server.url, "cpu") as remote:
        assert all(each.any() for each in remote.map("demo.saxpy", ((floats(1, 1, 1), y, 3, 1) for y in table.T)))
        results = codes(remote.map("demo.saxpy", [(floats(1), y, 1, 1)] * 2 + [(y, floats(0), 1, 1)]))
        assert (results, table.sum()) == ([[1], ("argument_mismatch", 1), ("argument_mismatch", 2)], 150)


def test_closing_the_session_ends_its_maps(registry_path):
    with serving(registry_path) as server:
        with kerndex.connect(server.url, "cpu", deadline=1000) as remote:
            next(results := remote.map("test.spin", [(one(), turns) for turns in (1, FOR_EVER, FOR_EVER)]))
        eventually(lambda: not server.pids("connected"))
        with refused("unreachable", "the session was closed"):
            next(results)


def test_calls_wait_for_a_server_that_restarts(registry_path):
    with serving(registry_path) as first, kerndex.connect(first.url, "cpu") as remote:
        outcomes = codes([next(results := remote.map("test.write", [()] * 400, workers=2))])
        first.process.terminate()
        first.process.wait()
        with serving(registry_path, "--port", str(first.port)):
            outcomes += codes(results)
    assert (len(outcomes), outcomes.count([2]) >= 396) == (400, True)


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


def test_it_makes_do_with_the_connections_that_it_gets_and_says_when_it_has_none(registry_path, monkeypatch):
    monkeypatch.setattr("kerndex.service.client.mapping._PATIENCE", 0.5)
    with serving(registry_path, "--limit", "connections=2") as server, kerndex.connect(server.url, "cpu") as remote:
        write = remote.kernel("test.write")
        with kerndex.connect(server.url, "cpu"):
            assert codes(remote.map(write, [()] * 3, workers=4)) == [("overloaded", n) for n in range(3)]
        assert codes(remote.map(write, [()] * 50, workers=4)) == [[2]] * 50
        server.process.kill()
        assert codes(remote.map(write, [()] * 3, workers=2)) == [("unreachable", n) for n in range(3)]
