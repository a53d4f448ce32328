"""Backends from other packages: the example, installed with pip, and others that misbehave."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
from catalogue import SCALE
from support import EXAMPLES, assert_problem, cli, floats, install, refused, serving

import kerndex

BROKEN = {
    "needy": "import a_package_that_is_missing",
    "garbled": "def (",
    "quits": "raise SystemExit(1)",
    "fails": "def Backend(index): raise OSError('no such card')",
    "hollow": "Backend = lambda index: object()",
}
SHORT = """
import kerndex
class Backend:
    device = kerndex.Device("short", "any", ("webassembly_module",))
    def __init__(self, index): pass
    def load(self, payload, format): pass
    def launch(self, module, call): return [call.outputs[0][:-1]]
"""


def searching(*folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder for PYTHONPATH, with the example among packages that are wrong in every way."""
    pytest.importorskip("wasmtime")
    folder = tmp_path_factory.mktemp("backends")
    site, example = folder / "site", shutil.copytree(EXAMPLES / "wasm_backend", folder / "example")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, example], check=True)
    install(site, "twin", "wasm = kerndex_wasm:Wasm\ncpu = needy:Backend\nshared = short:Backend")
    install(site, "rival", "shared = hollow:Backend")
    for name, text in {**BROKEN, "short": SHORT}.items():
        (site / f"{name}.py").write_text(text)
        install(site, f"kerndex_{name}", f"{name} = {name}:Backend")

    kernel = runpy.run_path(example / "demo.py")["KERNEL"]
    kernel["build"].append({"format": "cpu_object", "source": EXAMPLES / "saxpy.c", "entry": "saxpy"})
    stage = {"kernel": "demo.saxpy.v1", "args": {"x": "x", "y": "y", "a": "a"}}
    twice = {"target": "demo.twice", "version": 1, "args": kernel["args"], "stages": [stage, stage]}
    kerndex.build([kernel, twice], folder / "wasm.kdx")
    return site


def run(site, backend, source="wasm.kdx"):
    return cli(
        "run",
        source,
        "demo.twice",
        "--backend",
        backend,
        "x=[1,2]",
        "y=[10,10]",
        "a=2",
        cwd=site.parent,
        PYTHONPATH=searching(site),
    )


def test_the_example_launches_locally_and_passes_the_gate(site):
    told = run(site, "wasm")
    assert (told.stdout, told.stderr) == ("y = [14. 18.]\n", "")
    shown = cli("show", "wasm.kdx", "demo.saxpy", cwd=site.parent, PYTHONPATH=searching(site)).stdout
    assert "chosen       on Wasmtime (wasm32)" in shown
    words = ["conform", "wasm.kdx", "demo.saxpy", "--backend", "wasm", "--size", "256KiB", "--strict"]
    assert "on Wasmtime: 1 passed, 0 failed" in cli(*words, cwd=site.parent, PYTHONPATH=searching(site)).stdout


def test_the_example_launches_on_confined_workers_for_a_client_that_lacks_it(site):
    with (
        serving(site.parent / "wasm.kdx", PYTHONPATH=searching(site)) as server,
        kerndex.connect(server.url, "wasm") as remote,
    ):
        saxpy, x, y = remote.kernel("demo.saxpy"), np.arange(100_000, dtype=np.float32), np.zeros(200_000, np.float32)
        saxpy(x=x, y=y[::2], a=2)
        np.testing.assert_array_equal(y.reshape(-1, 2), np.stack([2 * x, 0 * x], 1))
        dx, dy = remote.put(floats(1, 2)), remote.zeros(2, "f32")
        with remote.batch():
            for _ in range(5):
                remote.kernel("demo.twice")(x=dx, y=dy, a=1)
        assert dy.numpy().tolist() == [10, 20]
        with refused("argument_mismatch", "x holds float64"):
            saxpy(x=np.ones(1), y=floats(1), a=1)
        assert server.launch("demo.saxpy", "wasm", x=[1], y=[1], a=2).json()["outputs"] == {"y": [3]}
        assert {each["device"] for each in server.workers("connected")} == {"Wasmtime (wasm32)"}

        assert_problem(
            server.launch("demo.saxpy", "short", x=[1], y=[1], a=2), 500, "kernel_crashed", "float32[0] for y"
        )
        assert_problem(server.launch("demo.saxpy", "needy"), 409, "unavailable", "needs a_package_that_is_missing")
        assert_problem(server.launch("demo.saxpy", "tpu"), 409, "unavailable", "kerndex.backends")
        assert server.request("/readyz").status == 200
        assert server.launch("demo.saxpy", x=[1], y=[1], a=2).json()["outputs"] == {"y": [3]}


@pytest.mark.parametrize(
    ("backend", "phrase"),
    [
        ("needy", "the needy backend of kerndex_needy needs a_package_that_is_missing: install that"),
        ("garbled", "of kerndex_garbled is broken: SyntaxError"),
        ("quits", "is broken: SystemExit"),
        ("fails", "does not open: OSError('no such card')"),
        ("hollow", "it has no method load"),
        ("shared", "both have a backend called shared: uninstall one"),
        ("wasm:1", "there is only one device"),
        ("wsam", "did you mean 'wasm'?"),
        ("vulkan", "install a package that has the entry point vulkan in the group kerndex.backends"),
    ],
)
def test_a_broken_or_missing_backend_says_why(site, backend, phrase):
    assert (said := run(site, backend).stderr).startswith("error (unavailable): ")
    assert phrase in said


def test_broken_backends_break_no_other(site, tmp_path):
    install(tmp_path, "damaged", "no equals sign")
    words = ["run", "wasm.kdx", "demo.saxpy", "--backend", "wasm", "x=[1]", "y=[1]", "a=1"]
    assert cli(*words, cwd=site.parent, PYTHONPATH=searching(tmp_path, site)).stdout == "y = [2.]\n"
    assert run(site, "cpu").stdout == "y = [14. 18.]\n"
    report = cli("doctor", PYTHONPATH=searching(site))
    assert (report.returncode, "Wasmtime: wasm32" in report.stdout) == (0, True)
    assert all(f"{name:<13} none: " in report.stdout for name in BROKEN)


class Scripted:
    """It does whatever a test has put in `script`."""

    device = kerndex.Device("Script", "v2", ("test.script",))
    script = None

    def __init__(self, index):
        pass

    def load(self, payload, format):
        if payload == b"bad":
            raise ValueError("no good")
        return bytes(payload), format

    def launch(self, module, call):
        return Scripted.script(module, call)


@pytest.fixture
def scripted(tmp_path):
    kerndex.register_backend("scripted", Scripted)

    def load(script, args=SCALE, payloads=(("any", b"code"),), **fields):
        builds = [{"format": "test.script", "arch": arch, "payload": data, "entry": "k"} for arch, data in payloads]
        kerndex.build({"target": "k", "version": 1, "args": args, **fields, "build": builds}, tmp_path / "k.kdx")
        Scripted.script, session = script, kerndex.open(tmp_path / "k.kdx").on("scripted")
        return session, session.kernel("k")

    return load


def test_registering_twice_is_harmless_and_replacing_is_refused():
    for _ in range(2):
        kerndex.register_backend("scripted", Scripted)
    for name in ("scripted", "cpu"):
        with refused("conflict", f"another backend called {name}"):
            kerndex.register_backend(name, lambda index: Scripted(index))
    with refused("argument_mismatch", "lower case"):
        kerndex.register_backend("My Backend", Scripted)


def test_a_backend_gets_its_params_as_dense_arrays_and_typed_scalars(scripted):
    seen = []

    def script(module, call):
        x, _, (bias, stride), reference, eps = call.params
        seen.extend(
            [module, call.entry, call.geometry.grid, bias, repr((stride, eps)), reference.tolist(), x.flags.writeable]
        )
        return [2 * x]

    args = ["x: in f32[m, n]", "bias: in f32[n]?", "y: out f32[m, n]", "a: i16"]
    fields = {
        "params": ["x", "y", ["bias", "i64: stride(x, 0)"], "&a", "eps"],
        "static": ["eps: f32 = 0.5"],
        "grid": "m",
    }
    _, kernel = scripted(script, args, [("any", b"plain"), ("v2", b"tuned"), ("v3", b"newer")], **fields)
    assert kernel(x=np.arange(8, dtype=np.float32).reshape(2, 4)[:, :2], a=-3).tolist() == [[0, 2], [8, 10]]
    assert seen == [(b"tuned", "test.script"), "k", (2, 1, 1), None, "(np.int64(2), np.float32(0.5))", [-3], False]
    assert scripted(script, payloads=[("any", b"plain"), ("v2", b"bad")])[1].variant.arch == "any"
    with refused("unavailable", "v2 does not load: ValueError('no good')", "v3 is for v3"):
        scripted(script, payloads=[("v2", b"bad"), ("v3", b"newer")])


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        (lambda y, z: [y + 1], "returned 1 outputs, but the kernel has 2: y, z"),
        (lambda y, z: [y + 1, z, z], "returned 3 outputs"),
        (lambda y, z: None, "returned a NoneType, in place of a list"),
        (lambda y, z: np.stack([y, z]), "returned a ndarray, in place of a list"),
        (lambda y, z: [y + 1, z[:1]], "returned float32[1] for z, which is float32[2]"),
        (lambda y, z: [y + 1, z[None]], "returned float32[1, 2] for z"),
        (lambda y, z: [y + 1, z.astype(np.float64)], "returned float64[2] for z"),
        (lambda y, z: [y + 1, [1, 2]], "returned a list for z"),
        (lambda y, z: sys.exit(3), "failed: SystemExit(3)"),
        (lambda y, z: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_a_wrong_reply_is_caught_before_any_output_changes(scripted, reply, phrase):
    _, kernel = scripted(lambda module, call: reply(*call.outputs), ["y: inout f32[n]", "z: inout f32[n]"])
    y, z = floats(1, 2), floats(3, 4)
    with refused("kernel_crashed", f"k.v1: the scripted backend {phrase}"):
        kernel(y, z)
    assert (y.tolist(), z.tolist()) == ([1, 2], [3, 4])
    Scripted.script = lambda module, call: call.outputs[::-1]
    assert [each.tolist() for each in kernel(y, z)] == [[3, 4], [1, 2]]


def test_a_backends_state_is_kept_within_the_caches_bounds(scripted, monkeypatch):
    class State:
        pass

    alive, made = weakref.WeakSet(), []

    def make():
        alive.add(state := State())
        made.append(1)
        return state

    def script(module, call):
        call.cached(int(call.params[2]), make, size=1000)
        call.cached("too large to keep", object, size=1 << 40)
        call.scratch(np.uint32(1 << 20))[:] = 1
        return call.outputs

    session, kernel = scripted(script)
    monkeypatch.setattr(session.modules, "max_payload_bytes", 3500)
    for n in (1, 2, 1, 2, *range(3, 20)):
        kernel(np.ones(n, np.float32), a=1)
    gc.collect()
    assert (len(made), len(alive), session.modules.stats().payload_bytes) == (19, 3, 3000)
    assert (session.pool.stats().used_bytes, session.pool.stats().hits >= 20) == (0, True)
    monkeypatch.setattr(session.pool, "max_used_bytes", 1000)
    with refused("limit_exceeded"):
        kernel(floats(1), a=1)


def test_a_format_of_ones_own_is_served_and_a_slip_in_ours_is_still_caught(scripted, tmp_path):
    scripted(None)
    with serving(tmp_path / "k.kdx") as server:
        assert kerndex.open(server.url).get("k", 1, "test.script").payload == b"code"
    with refused("invalid_artifact", "did you mean 'cuda_ptx'"):
        kerndex.build(
            {"target": "k", "version": 1, "args": [], "build": [{"format": "cuda_ptz", "entry": "k"}]}, tmp_path / "x"
        )
