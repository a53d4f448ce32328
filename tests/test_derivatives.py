"""A kernel's derivatives are found from it wherever it goes, and the gate holds them against finite differences."""

import json

import numpy as np
import pytest
from catalogue import WAVE_BUGS, waves
from support import cli, refused, serving, write

import kerndex
from kerndex.registry.toolchain import find_nvcc

CPU = ["cpu_object"]
FORMATS = [*CPU, "cuda_ptx"] if find_nvcc() else CPU
NAMES = ["f64.wave_jvp_right.v1", "f64.wave_vjp_right.v1"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    kerndex.build(waves("f64", formats=FORMATS), path := tmp_path_factory.mktemp("waves") / "waves.kdx")
    return path


def names(registry):
    return [each.kernel for each in registry.derivatives("f64.wave")]


def test_derivatives_are_found_from_the_primal(path, backend):
    assert names(kerndex.open(path)) == NAMES
    assert kerndex.open(path).derivatives("f64.wave")[0][1:] == ("jvp", "f64.wave.v1", ("a", "x", "z"))
    assert "f64.wave_vjp_right.v1, the vjp for a, x, z" in cli("show", path, "f64.wave").stdout
    with serving(path) as server, kerndex.connect(server.url, backend) as remote:
        assert names(kerndex.open(server.url)) == NAMES
        for session in (kerndex.open(path).on(backend), remote):
            _, bar_x, _ = session.derivative("f64.wave", "vjp", wrt="x")(
                x=np.zeros(1), bar_y=np.ones(1), bar_z=np.ones(1), a=3
            )
            assert bar_x.tolist() == [3]
            assert session.derivative("f64.wave.v1", "jvp").name == NAMES[0]
            with refused("not_found", "f64.wave.v1 has no vjp with respect to y", "is for a, x, z"):
                session.derivative("f64.wave", "vjp", ["y"])
            with refused("not_found", "has no vjp"):
                session.derivative(NAMES[0], "vjp")


def test_a_pull_and_a_lock_of_a_primal_bring_them(path, tmp_path):
    kerndex.pull(path, tmp_path / "part.kdx", kernels="f64.wave")
    kerndex.lock(path, tmp_path / "lock", kernels="f64.wave")
    assert names(kerndex.open(tmp_path / "part.kdx")) == names(kerndex.open(path, lock=tmp_path / "lock")) == NAMES


def test_a_derivative_can_be_published_later_and_no_push_takes_one_away(tmp_path, publisher):
    primal, vjp, jvp = waves("f64", formats=CPU)
    for name, kernels in {"served": [primal], "vjp": [primal, vjp], "jvp": [primal, jvp], "primal": [primal]}.items():
        kerndex.build(kernels, tmp_path / f"{name}.kdx")
    assert not any(change.breaks() for change in kerndex.diff(tmp_path / "primal.kdx", tmp_path / "vjp.kdx"))
    with serving(tmp_path / "served.kdx") as server:
        assert [kerndex.push(tmp_path / f"{name}.kdx", server.url).added for name in ("vjp", "jvp")] == [1, 1]
        assert [kerndex.push(tmp_path / f"{name}.kdx", server.url).updated for name in ("vjp", "primal")] == [0, 0]
        assert names(kerndex.open(server.url)) == NAMES


def test_a_link_that_the_other_kernel_does_not_bear_out_is_not_followed(path, tmp_path):
    registry = kerndex.open(path)
    primal, jvp = (registry.get(name) for name in ("f64.wave", NAMES[0]))
    forged = {**primal.record, "derivatives": [{"kind": "vjp", "kernel": NAMES[0], "wrt": ["a", "x", "z"]}]}
    other = write(tmp_path / "forged.kdx", (bytes(primal.payload), forged), (bytes(jvp.payload), jvp.record))
    assert not other.derivatives("f64.wave")
    with refused("invalid_artifact", "does not confirm"):
        other.on("cpu").derivative("f64.wave", "vjp")


@pytest.mark.parametrize(
    ("mark", "old", "new", "phrase"),
    [
        ({"primal": "f64.wav.v1"}, "", "", "did you mean 'f64.wave.v1'"),
        ({"primal": "f64.wave"}, "", "", "needs a version"),
        ({"kind": "grad"}, "", "", "unknown kind 'grad'"),
        ({"wrt": []}, "", "", "at least one"),
        ({"wrt": ["n"]}, "", "", "n is not a floating-point input"),
        ({"wrt": ["y"]}, "", "", "y is not a floating-point input"),
        ({}, "bar_x: out", "grad_x: out", "needs an output bar_x"),
        ({}, "bar_y: in", "grad_y: in", "has nothing for it"),
        ({}, "bar_x: out", "bar_x: in", "must be a buffer that is written"),
        ({}, "x: in f64[n]", "x: inout f64[n]", "must only be read"),
        ({}, "bar_z: inout", "bar_z: out", "must be inout"),
        ({}, "bar_y: in f64[n]", "bar_y: in f32[n]", "does not go with the primal's 'y: out f64[n]'"),
        ({}, "bar_x: out f64[n]", "bar_x: out f64[n, 1]", "does not go with"),
    ],
)
def test_a_derivative_that_its_primals_call_could_not_feed_fails_the_build(tmp_path, mark, old, new, phrase):
    primal, vjp, _ = waves("f64", formats=CPU)
    vjp |= {
        "derivative": vjp["derivative"] | mark,
        "args": [arg.replace(old, new) for arg in vjp["args"]],
        "inputs": {},
    }
    with refused("invalid_artifact", "derivative", phrase):
        kerndex.build([primal, vjp], tmp_path / "k.kdx")


def test_the_gate_passes_right_derivatives_and_fails_each_wrong_one(tmp_path, backend, precision):
    kerndex.build(waves(precision, WAVE_BUGS, FORMATS), tmp_path / "k.kdx")
    certificate = kerndex.conform(tmp_path / "k.kdx", backend, kernels=f"{precision}.wave", size=1 << 18, save=tmp_path)
    results = {each["kernel"].removeprefix(f"{precision}.wave_")[:-3]: each for each in certificate["results"][1:]}
    assert {name: each["fault"] or each["status"] for name, each in results.items()} == {
        f"{kind}_{bug}": "passed" if bug == "right" else "derivative" for kind in ("vjp", "jvp") for bug in WAVE_BUGS
    }
    assert f"finite differences of {precision}.wave.v1 give" in results["vjp_scaled"]["reason"]
    assert results["vjp_scalar"]["reason"].startswith("bar_a is ")
    assert results["jvp_one_element"]["reason"].startswith("dot_y[64], for a tangent of x, is ")
    assert {*np.load(next(tmp_path.glob("*vjp_scaled*.npz")))} == {"x", "z", "n", "a"}


def test_the_gate_passes_the_derivatives_that_hawk_writes(eagle_path, backend, precision):
    primals = [f"{precision}.{name}" for name in ("energy", "centred", "squares", "total", "spread")]
    certificate = kerndex.conform(eagle_path, backend, kernels=primals, size=1 << 18)
    statuses = {each["kernel"].partition(".")[2][:-3]: each["status"] for each in certificate["results"]}
    assert certificate["passed"], [each["reason"] for each in certificate["results"] if each["fault"]]
    derived = ("energy_vjp", "energy_jvp", "centred_vjp", "squares_vjp", "total_vjp", "total_jvp", "spread_jvp")
    assert {statuses[name] for name in derived} == {"passed"}


@pytest.mark.parametrize(("without", "status"), [(1, "passed"), (777, "failed")])
def test_the_gate_leaves_optional_inputs_out(tmp_path, without, status):
    loop = "unsigned n) { for (unsigned i = 0; i < n; i++)"
    (tmp_path / "k.c").write_text(f"""
        void f(double* x, double* w, double* y, {loop} y[i] = x[i] * (w ? w[i] : 1); }}
        void vjp(double* x, double* w, double* by, double* bx, double* bw, {loop}
            bx[i] = by[i] * (w ? w[i] : {without}), bw[i] = by[i] * x[i]; }}
        void jvp(double* x, double* w, double* dx, double* dw, double* dy, {loop}
            dy[i] = dx[i] * (w ? w[i] : {without}) + dw[i] * x[i]; }}
    """)
    more = {
        "f": ["y: out"],
        "vjp": ["bar_y: in", "bar_x: out", "bar_w: out"],
        "jvp": ["dot_x: in", "dot_w: in", "dot_y: out"],
    }
    kernels = [
        {"target": name, "version": 1, "build": [{"format": "cpu_object", "source": tmp_path / "k.c", "entry": name}]}
        | {"args": ["x: in f64[n]", "w: in f64[n]?", *(f"{arg} f64[n]" for arg in args), "n: u32"]}
        | ({} if name == "f" else {"derivative": {"kind": name, "primal": "f.v1", "wrt": ["x", "w"]}})
        for name, args in more.items()
    ]
    kerndex.build(kernels, tmp_path / "k.kdx")
    for result in kerndex.conform(tmp_path / "k.kdx", "cpu", kernels=["vjp", "jvp"], size=4096)["results"]:
        assert (result["status"], "without w" in result["reason"]) == (status, status == "failed")


SMOOTH_OR_NOT = {
    "log": ("log(x)", "1 / x"),
    "root": ("sqrt(x)", "0.5 / sqrt(x)"),
    "pole": ("1 / x", "-1 / (x * x)"),
    "stairs": ("floor(8 * x)", "0"),
    "fast": ("sin(40 * x)", "40 * cos(40 * x)"),
    "cancels": ("(float)((float)(x + 100) - 100)", "1"),
    "saturates": ("tanh(9 * x)", "9 * (1 - tanh(9 * x) * tanh(9 * x))"),
    "vanishes": ("x * (1 + erf(x))", "1 + erf(x) + 1.1283791670955126 * x * exp(-x * x)"),
    "absolute": ("fabs(x)", "x > 0 ? 1 : -1"),
}


def test_the_gate_never_fails_a_right_derivative_of_a_difficult_function(tmp_path, precision):
    kernels, real = [], "double" if precision == "f64" else "float"
    for name, (value, slope) in SMOOTH_OR_NOT.items():
        for kind, seed, result in [("", "", "y"), ("vjp", "bar_y", "bar_x"), ("jvp", "dot_x", "dot_y")]:
            body = f"{result}[i] = {f'{seed}[i] * ({slope})' if kind else value}"
            parameters = f"const {real}* xs, {f'const {real}* {seed}, ' * bool(kind)}{real}* {result}, unsigned n"
            loop = f"for (unsigned i = 0; i < n; i++) {{ {real} x = xs[i]; {body}; }}"
            with (tmp_path / "k.c").open("a") as source:
                source.write(f"#include <math.h>\nvoid k_{name}{kind}({parameters}) {{ {loop} }}\n")
            buffers = [("x", "in"), *[(seed, "in")] * bool(kind), (result, "out")]
            kernel = {"target": name + kind, "version": 1}
            kernel["args"] = [*(f"{each}: {access} {precision}[n]" for each, access in buffers), "n: u32"]
            kernel["build"] = [{"format": "cpu_object", "source": tmp_path / "k.c", "entry": f"k_{name}{kind}"}]
            kernels.append(
                kernel | ({"derivative": {"kind": kind, "primal": f"{name}.v1", "wrt": ["x"]}} if kind else {})
            )
    kerndex.build(kernels, tmp_path / "k.kdx")
    results = kerndex.conform(tmp_path / "k.kdx", "cpu", size=1 << 16)["results"]
    assert {
        each["kernel"]: each["reason"] for each in results if "p.v1" in each["kernel"] and each["status"] != "passed"
    } == {}


def test_a_derivative_is_unchecked_without_its_primal_and_its_certificate_rests_on_that(path, tmp_path):
    kerndex.pull(path, tmp_path / "alone.kdx", kernels=NAMES[1])
    result = kerndex.conform(tmp_path / "alone.kdx", "cpu", size=4096)["results"][0]
    assert (result["status"], result["reason"]) == (
        "unchecked",
        "its primal cannot run here: there is no kernel 'f64.wave'",
    )
    certificate = json.loads(
        cli("conform", path, NAMES[1], "--backend", "cpu", "--size", "4KiB", "--strict", "--json").stdout
    )
    primal, *derivatives = waves("f64", formats=FORMATS)
    primal["build"][0]["flags"].append("-O0")
    kerndex.build([primal, *derivatives], tmp_path / "rebuilt.kdx")
    with refused("conflict", "f64.wave.v1 cpu_object", "has changed"):
        kerndex.check_certificate(certificate, tmp_path / "rebuilt.kdx")
