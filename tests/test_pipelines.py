"""Pipelines: what a build refuses, and that a call gives what its stages would one by one."""

import gc
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import cli, eventually, floats, is_alive, needs_gpu, pushed, refused, serving, write, writing

import kerndex
from kerndex.registry.toolchain import find_nvcc

VECTORS = ["x: in f32[n]", "y: out f32[n]"]


def scale(x, y, a=2.0, **more):
    return {"kernel": "test.scale.v1", "args": {"x": x, "y": y, "a": a, **more}}


def saxpy(x, y, a=1.0):
    return {"kernel": "demo.saxpy.v1", "args": {"x": x, "y": y, "a": a}}


def total(x, into):
    return {"kernel": "demo.sum.v1", "args": {"x": x, "total": into}}


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"stages": []}, "stages is empty"),
        ({"stages": [{"kernel": "test.scale"}]}, "needs a version"),
        ({"stages": [{"kernel": "test.scale.v1", "arg": {}}]}, "did you mean 'args'"),
        ({"stages": [scale("x", "y", b=1)]}, "stage 1 (test.scale.v1): it has no argument 'b'"),
        ({"stages": [scale("xs", "y")]}, "xs is neither an argument nor scratch; did you mean 'x'"),
        ({"stages": [{"kernel": "test.scale.v1", "args": {"x": "x", "y": "y"}}]}, "a is missing"),
        ({"stages": [scale("x", "y", a="x")]}, "it is a scalar, but x is a buffer"),
        ({"stages": [scale(1.0, "y")]}, "it is a buffer, but is given a scalar"),
        ({"stages": [scale("x", "y", a=True)]}, "must be a scalar of type f32"),
        ({"stages": [scale("x", "y", a=1e40)]}, "does not fit f32"),
        ({"stages": [scale("x", "y", a="c")], "args": [*VECTORS, "c: f64"]}, "it is f32, but c is f64"),
        ({"stages": [scale("x", "t"), scale("t", "y")], "scratch": ["t: f64[n]"]}, "it is f32, but t is f64"),
        ({"stages": [scale("x", "t"), scale("t", "y")], "scratch": ["t: f32[n + 1]"]}, "y has shape"),
        ({"stages": [scale("x", "y")], "args": ["x: in f32[m]", "y: out f32[n]"]}, "when m = "),
        (
            {
                "stages": [scale("x", "y")],
                "args": ["x: in f32[m]", "y: out f32[n]"],
                "where": ["m == 2 * n", "n == 768"],
            },
            "m = 1536",
        ),
        ({"stages": [scale("x", "y", a="0.5")]}, "without quotes"),
        ({"stages": [scale("x as [n, 1]", "y")]}, "but is declared [n]"),
        ({"stages": [scale("x as [2 * n]", "y")]}, "would give the shape"),
        ({"stages": [scale("x[1:n + 1]", "y")]}, "does not lie within x"),
        ({"stages": [scale("x[0, 1]", "y")]}, "a part is x[i] or x[a:b]"),
        ({"stages": [scale("x", "y"), scale("y", "x")]}, "x is declared in"),
        ({"stages": [scale("x", "y")], "args": ["x: in f32[n]?", "y: out f32[n]"]}, "x is optional"),
        ({"stages": [scale("t", "y")], "scratch": ["t: f32[n]"]}, "reads t, which nothing writes"),
        ({"stages": [scale("x", "t")], "scratch": ["t: f32[n]"]}, "no stage writes the output y"),
        ({"stages": [scale("t", "y"), scale("y", "t")], "scratch": ["t: f32[n]"]}, "form a cycle"),
        ({"stages": [saxpy("x", "y"), scale("x", "y")]}, "reads y before anything has written it"),
        ({"stages": [scale("x", "y"), saxpy("y", "y")]}, "are both y"),
        ({"stages": [scale("x", "y")], "scratch": ["x: f32[n]"]}, "x is declared twice"),
        ({"stages": [scale("x", "y")], "scratch": ["t: out f32[n]"]}, "such as 't: f32[n]'"),
        ({"stages": [scale("x", "y")], "scratch": ["t: f32[m]"]}, "m is neither"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_pipeline_is_refused_by_a_build_and_by_a_session(tmp_path, registry, fields, phrase):
    with refused("invalid_artifact", phrase):
        registry.on("cpu").pipeline(**{"args": VECTORS, **fields})
    with refused("invalid_artifact", "p.v1", phrase):
        kerndex.build(
            [*prebuilt(registry), {"target": "p", "version": 1, "args": VECTORS, **fields}], tmp_path / "p.kdx"
        )


def prebuilt(registry, formats=("cpu_object",)):
    """The kernels that these tests' pipelines use, to build them into another registry."""
    for name in ("test.scale", "demo.saxpy", "demo.sum"):
        found = [registry.get(name, 1, format) for format in formats]
        own = ("format", "arch", "entry", "params", "grid", "block", "abi")
        builds = [{**{part: each.record.get(part) for part in own}, "payload": each.payload} for each in found]
        yield {part: found[0].record[part] for part in ("target", "version", "args", "bounds", "in_place")} | {
            "build": builds
        }


def test_a_build_refuses_missing_stages_and_pipelines_without_end(tmp_path, registry):
    def calling(name, *kernels):
        stages = [{"kernel": kernel, "args": {"x": "x", "y": "y", "a": "a"}} for kernel in kernels]
        return {"target": name, "version": 1, "args": [*VECTORS, "a: f32"], "stages": stages}

    doubling = [calling(f"p{i + 1}", *[f"p{i}.v1"] * 9) for i in range(5)]
    chain = [calling(f"p{i + 1}", f"p{i}.v1") for i in range(20)]
    for pipelines, code, phrase in [
        ([calling("p", "test.scale.v2")], "invalid_artifact", "no test.scale.v2; did you mean 'test.scale.v1'"),
        ([calling("p", "q.v1"), calling("q", "p.v1")], "invalid_artifact", "p.v1 -> q.v1 -> p.v1"),
        ([calling("p0", "test.scale.v1"), *doubling], "limit_exceeded", "the limit is 4096"),
        ([calling("p0", "test.scale.v1"), *chain], "limit_exceeded", "nest more than"),
        ([calling("test.scale", "demo.saxpy.v1")], "duplicate_artifact", "both a kernel and a pipeline"),
    ]:
        with refused(code, phrase):
            kerndex.build([*prebuilt(registry), *pipelines], tmp_path / "p.kdx")


def test_a_call_gives_the_bytes_of_its_stages_whatever_changes_between_calls(session):
    listed_backwards = [total("y", "sum"), scale("t", "y", "b"), scale("x", "t", "a")]
    args = [*VECTORS, "sum: zeroed f32[1]", "a: f32", "b: f32"]
    both, one = (
        session.pipeline(args=args, scratch=["t: f32[n]"], stages=listed_backwards),
        session.kernel("test.scale"),
    )
    generator = np.random.default_rng(0)
    buffers = {n: [session.zeros(n, "f32") for _ in range(3)] for n in (1, 1000)}
    for turn in range(200):
        n, a = (1, 1000)[turn // 20 % 2], (0.0, -0.0, 0.1, np.nan)[generator.integers(4)]
        x, y = (buffers[n][i] for i in generator.permutation(3)[:2])
        x.write(values := generator.integers(1, 9, n).astype(np.float32))
        _, added = both(x=x, y=y, a=a, b=10.0)
        assert y.numpy().tobytes() == one(one(values, a=a), a=10.0).tobytes()
        np.testing.assert_allclose(added.numpy(), [y.numpy().sum()], 1e-4)
    for _ in range(3):
        assert [each.tolist() for each in both(floats(1, 0, 2, 0)[::2], a=2, b=3)] == [[6, 12], [18]]
    assert [each.tolist() for each in session.pipeline(args=VECTORS, stages=[scale("x", "y")])(floats())[None]] == [[]]
    with refused("argument_mismatch", "pipeline.v1", "x holds float64"):
        both(np.ones(2), a=1, b=1)


def test_a_repeated_call_sees_new_contents_and_rewrites_in_the_listed_order(session):
    stages = [scale("y", "t"), saxpy("x", "y", "n"), saxpy("t", "y"), total("y", "s"), saxpy("s", "all")]
    args = ["x: in f32[n]", "y: inout f32[n]", "all: inout f32[1]"]
    pipeline = session.pipeline(args=args, scratch=["t: f32[n]", "s: f32[1]"], stages=stages)
    x, y, every = session.zeros(2, "f32"), session.put(floats(1, 0)), session.zeros(1, "f32")
    again, expected, seen = pipeline.bind(x, y, every), floats(1, 0), 0
    for turn in range(6):
        x.write(floats(turn, 1))
        again() if turn % 2 else pipeline(x, y, every)
        expected = 3 * expected + 2 * floats(turn, 1)
        seen += expected.sum()
        assert (y.numpy().tolist(), every.numpy().tolist()) == (expected.tolist(), [seen])


def test_rows_ranges_and_other_shapes(session):
    stages = [scale("w[1]", "t[:k]", "inf"), scale("w[0:2] as [2 * k]", "y[0]", 1), scale("t", "y[1]", 1)]
    args = ["w: in f32[3, k]", "y: out f32[2, 2 * k]"]
    pipeline = session.pipeline(args=args, scratch=["t: f32[2 * k]"], stages=stages)
    for _ in range(3):
        assert pipeline(floats([1, 2], [3, 4], [5, 6])).tolist() == [[1, 2, 3, 4], [np.inf, np.inf, 0, 0]]
    in_part = session.pipeline(
        args=["x: in f32[1]", "y: out f32[2]"], stages=[scale("x", "y[:1]", np.float32(3), n=None)]
    )
    assert in_part(floats(1), floats(9, 9)).tolist() == [3, 0]
    overlapping = session.pipeline(args=["y: inout f32[4]"], stages=[scale("y[0:2]", "y[1:3]")])
    with refused("argument_mismatch", "stage 1 (test.scale.v1)", "overlap"):
        overlapping(floats(1, 2, 3, 4))


def test_a_stage_that_refuses_its_sizes_stops_the_call_before_anything_runs(session):
    stages = [saxpy("x", "y"), scale("x", "t[:n]"), scale("x", "u[:n]"), saxpy("t", "u")]
    scratch = [f"{name}: f32[n + 1073741824]" for name in "tu"]
    pipeline, y = session.pipeline(args=["x: in f32[n]", "y: inout f32[n]"], scratch=scratch, stages=stages), floats(1)
    with refused("argument_mismatch", "stage 4 (demo.saxpy.v1)", "above its maximum"):
        pipeline(floats(1), y)
    assert y == 1


def test_scratch_is_shared_once_dead_and_goes_back_to_the_pool(registry, backend):
    session, names = registry.on(backend), ["x", *(f"t{i}" for i in range(50)), "y"]
    stages = [scale(before, after, -1.0) for before, after in pairwise(names)]
    pipeline = session.pipeline(args=VECTORS, scratch=[f"{name}: f32[n]" for name in names[1:-1]], stages=stages)
    x, y = session.put(np.ones(1 << 18, np.float32)), session.zeros(1 << 18, "f32")
    gc.collect()
    session.pool.clear()
    before = session.pool.stats()
    for _ in range(5):
        pipeline(x, y)
    after = session.pool.stats()
    assert (after.used_bytes, after.idle_bytes, after.misses) == (before.used_bytes, 2 << 20, before.misses + 1)
    assert (y.numpy() == -1).all()


def test_stages_that_take_a_scalar_by_reference_or_run_in_clusters(session, backend, registry):
    stages = [{"kernel": "test.by_reference.v1", "args": {"y": "t", "a": "a"}}, scale("t", "y")]
    pipeline = session.pipeline(args=["y: out f32[2]", "a: f32"], scratch=["t: f32[2]"], stages=stages)
    y = session.zeros(2, "f32")
    for a in (1, 1, 1, 3):
        assert_array_equal(pipeline(y, a).numpy(), 2 * session.kernel("test.by_reference")(n=2, a=a))
    if "clusters" in registry.on(backend).device.features:
        alone = session.kernel("test.cluster_size")
        stage = {"kernel": alone.name, "args": {arg.name: arg.name for arg in alone.contract.args}}
        pipeline = session.pipeline(args=[*map(str, alone.contract.args)], stages=[stage])
        assert [pipeline(n=4)[0] for _ in range(4)] == [2] * 4


def test_eight_threads_share_a_pipeline(session):
    pipeline = session.pipeline(args=VECTORS, scratch=["t: f32[n]"], stages=[scale("x", "t"), scale("t", "y")])

    def work(number):
        x, y = session.put(np.full(50_000, number, np.float32)), session.zeros(50_000, "f32")
        return all((pipeline(x, y).numpy() == 4 * number).all() for _ in range(20))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.fixture(scope="module")
def stored(tmp_path_factory, registry):
    twice = {"target": "p.twice", "version": 1, "args": [*VECTORS, "a: f32"], "scratch": ["t: f32[n]"]}
    twice["stages"] = [scale("x", "t", "a"), scale("t", "y", "a")]
    nested = {
        "target": "p.nested",
        "version": 1,
        "args": ["x: in f32[n]", "y: zeroed f32[1]"],
        "scratch": ["t: f32[n]"],
    }
    nested["stages"] = [{"kernel": "p.twice.v1", "args": {"x": "x", "y": "t", "a": 3}}, total("t", "y")]
    folder = tmp_path_factory.mktemp("pipelines")
    half = {
        "target": "p.half",
        "version": 1,
        "args": ["y: out i32[1]"],
        "stages": [{"kernel": "k.v1", "args": {"y": "y"}}],
    }
    kernels = prebuilt(registry, ("cpu_object", "cuda_ptx") if find_nvcc() else ("cpu_object",))
    kerndex.build([*kernels, twice, nested, half, writing(folder, 1)], folder / "p.kdx")
    return folder / "p.kdx"


@pytest.mark.usefixtures("publisher", "cache")
def test_a_stored_pipeline_travels_with_its_kernels_and_is_called_every_way(stored, tmp_path, backend, monkeypatch):
    private, public = kerndex.keygen(tmp_path / "key")
    kerndex.sign(stored, private, tmp_path / "signed.kdx")
    part, lock = tmp_path / "part.kdx", tmp_path / "lock"
    assert kerndex.pull(tmp_path / "signed.kdx", part, prefix="p.nes").kernels == 4
    with serving(tmp_path / "live.kdx", "--create", "--trust", public) as server:
        kerndex.push(part, server.url)
        assert kerndex.lock(server.url, lock, kernels="p.nested").kernels == 4
        with kerndex.connect(server.url, backend, trust=public) as remote:
            for each in (kerndex.open(part).on(backend), kerndex.open(server.url, lock=lock).on(backend), remote):
                assert [each.kernel("p.nested")(floats(1, 2))[0] for _ in range(3)] == [27] * 3
        assert [server.launch("p.nested", backend, x=[1, 2]).json()["outputs"] for _ in range(3)] == [{"y": [27]}] * 3
    monkeypatch.setenv("KERNDEX_OFFLINE", "1")
    assert "y = [9.]" in cli("run", server.url, "p.nested", "--here", "--backend", backend, "x=[1]").stdout
    assert "p.twice.v1(a = 3, x = x, y = t)" in cli("show", part, "p.nested").stdout
    assert json.loads(bytes(kerndex.open(part).get("p.twice", 1, "pipeline").payload))["scratch"] == ["t: f32[n]"]


@pytest.mark.usefixtures("publisher")
def test_a_pipeline_is_available_only_where_every_stage_is(stored, tmp_path):
    assert kerndex.open(stored).choose("p.half", device="x86-64").format == "pipeline"
    with refused("unavailable", "p.half.v1: k.v1: no variant runs"):
        kerndex.open(stored).choose("p.half", device="sm_90")
    assert "rejected" in cli("show", stored, "p.half", "--device", "sm_90").stdout
    if find_nvcc():
        assert kerndex.pull(stored, tmp_path / "gpu.kdx", prefix="p.", arch="sm_90").left_out == ["k.v1", "p.half.v1"]
    alone = (b"{}", {**kerndex.open(stored).get("p.half", 1, "pipeline").record})
    with refused("not_found", "p.half.v1", "no kernel 'k'"):
        write(tmp_path / "alone.kdx", alone).kernel("p.half", backend="cpu")
    with serving(tmp_path / "live.kdx", "--create") as server, refused("invalid_artifact", "needs k.v1"):
        pushed(server, alone)


def test_a_composed_pipeline_outlives_its_worker(server):
    with kerndex.connect(server.url, "cpu") as remote:
        kept = [remote.pipeline(args=VECTORS, stages=[scale("x", "y", float(a))]) for a in range(3)]
        del kept[0]
        gc.collect()
        os.kill(pid := int(remote.kernel("test.threads")(n=1, microseconds=0)[0]), signal.SIGKILL)
        eventually(lambda: not is_alive(pid))
        remote.link.drop()
        with remote.batch():
            results = [each(floats(1)) for each in kept]
        assert results == [1, 2]


def test_on_a_shared_worker_scratch_shows_nothing_of_an_earlier_request(tmp_path, registry):
    idle = writing(tmp_path, 0, before="void idle(float* y, unsigned n) {}\n")
    idle |= {"args": ["y: out f32[n]", "n: u32"], "build": [{**idle["build"][0], "entry": "idle"}]}
    common = {"version": 1, "args": VECTORS, "scratch": ["t: f32[n]"]}
    secret = {**common, "target": "secret", "stages": [scale("x", "t"), scale("t", "y")]}
    nosy = {**common, "target": "nosy", "stages": [{"kernel": "k.v1", "args": {"y": "t"}}, scale("t", "y")]}
    kerndex.build([*prebuilt(registry), idle, secret, nosy], tmp_path / "p.kdx")
    with serving(tmp_path / "p.kdx", "--workers", "1") as server:
        assert [server.launch(name, x=[7]).json()["outputs"]["y"] for name in ("secret", "nosy")] == [[28], [0]]


@needs_gpu
def test_on_torch_streams_and_in_a_graph_of_the_callers_own(registry):
    torch = pytest.importorskip("torch")
    session = registry.on("cuda")
    pipeline = session.pipeline(args=VECTORS, scratch=["t: f32[n]"], stages=[scale("x", "t"), scale("t", "y")])
    streams = [torch.cuda.Stream() for _ in range(2)]
    pairs = [[torch.full([1 << 24], float(i), device="cuda") for _ in range(2)] for i in range(2)]
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, (x, y) in zip(streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                pipeline(x.add_(1), y)
    torch.cuda.synchronize()
    assert [set(y.unique().tolist()) for _, y in pairs] == [{40}, {44}]
    (x, y), graph = pairs[0], torch.cuda.CUDAGraph()
    session.pool.clear()
    with torch.cuda.graph(graph):
        pipeline(x, y)
    bystander = session.zeros(1 << 24, "f32")
    x.fill_(5)
    graph.replay()
    assert (set(y.unique().tolist()), bystander.numpy().any()) == ({20}, False)
    assert_array_equal(pipeline(floats(1)), [4])
