"""The conformance gate catches planted bugs of each kind, and never passes what it has not checked."""

import json

import numpy as np
import pytest
from support import cli, refused, variant

import kerndex
from kerndex.formats.dtypes import DTYPES
from kerndex.formats.trials import Range, Reference
from kerndex.launch.arrays import numpy_dtype
from kerndex.launch.conformance.cases import Cases
from kerndex.launch.conformance.data import arguments
from kerndex.launch.conformance.judging import mismatch
from kerndex.registry.toolchain import HOST_FAMILY, find_nvcc

RIGHT = "if (i < n) { y[i] = 2 * x[i]; z[i] = k[i] ^ 5; }"
BUGS = {
    "right": (RIGHT, None, None),
    "close": (f"{RIGHT} if (i < n && isnormal(y[i]) && fabsf(y[i]) < 9) y[i] = nextafterf(y[i], 0);", None, None),
    "far": (f"{RIGHT} if (i < n && isnormal(y[i])) y[i] *= 1.000001f;", "mismatch", 1),
    "integer": (f"{RIGHT} if (i == 299 && i < n) z[i] += 1;", "mismatch", 300),
    "nan": (f"{RIGHT} if (i < n && x[i] != x[i]) y[i] = 0;", "mismatch", None),
    "large": (f"{RIGHT} if (i < n && i >= 100000) y[i] = 2 * x[i - 65536];", "mismatch", 100_001),
    "misaligned": (f"{RIGHT} if (i < n && (size_t)x % 16) y[i] = 0;", "mismatch", 1),
    "past": (f"{RIGHT} if (i == n) y[i] = 0;", "out_of_bounds", 1),
    "before": (f"{RIGHT} if (i == 70 && i < n) z[-1] = 0;", "out_of_bounds", 71),
    "tail": (f"if (n % 192 != 1 || n < 192 || i + 1 < n) {RIGHT}", "unwritten", 193),
    "remainder": (f"if (n < 5000 || i < n / 8 * 8) {RIGHT}", "unwritten", None),
    "both_past": (f"{RIGHT} if (i == n) z[i] = k[i];", "out_of_bounds", 1),
    "stale": (f"float old = i < n ? y[i] : 0; {RIGHT} if (i < n) y[i] += 0 * old;", "mismatch", 1),
    "scribble": (f"{RIGHT} if (i == 5 && i < n) ((int*)k)[i] ^= 1;", "input_changed", 6),
    "crash": (f"{RIGHT} if (n > 2 && i == 0) *(volatile float*)8 = 1;", "crashed", 3),
    "hang": (f"{RIGHT} while (*(volatile unsigned*)k == *(volatile unsigned*)k) {{}}", "deadline", 1),
}
PARAMETERS = "const float* x, const int* k, float* y, int* z, unsigned n"
ARGS = ["x: in f32[n]", "k: in i32[n]", "y: out f32[n]", "z: out i32[n]", "n: u32"]


def registry_of(folder, bodies, **fields):
    """A kernel for each body, which thread `i` runs, and `ref` to judge them."""
    bodies = {**bodies, "ref": RIGHT}
    loop = "for (unsigned i = 0; i < (n + 191) / 192 * 192; i++)"
    thread = "unsigned i = blockIdx.x * 192 + threadIdx.x;"
    (folder / "k.c").write_text(
        "#include <math.h>\n#include <stddef.h>\n"
        + "".join(f"void k_{name}({PARAMETERS}) {{ {loop} {{ {body} }} }}\n" for name, body in bodies.items())
    )
    (folder / "k.cu").write_text(
        "#define isnormal(v) (fabsf(v) > 1e-37f && fabsf(v) < 1e38f)\n"
        + "".join(
            f'extern "C" __global__ void k_{name}({PARAMETERS}) {{ {thread} {body} }}\n'
            for name, body in bodies.items()
        )
    )
    common, kernels = {"version": 1, "args": ARGS, "grid": "ceil_div(n, 192)", "block": 192}, []
    for name in bodies:
        builds = [{"format": "cpu_object", "source": folder / "k.c", "entry": f"k_{name}"}]
        builds += [{"format": "cuda_ptx", "source": folder / "k.cu", "entry": f"k_{name}"}] * bool(
            find_nvcc() and name != "ref"
        )
        judged = {"reference": {"kernel": "ref.v1", "ulp": 1}, **fields} if name != "ref" else {}
        kernels.append({**common, "target": name, "build": builds, **judged})
    kerndex.build(kernels, folder / "k.kdx")
    return folder / "k.kdx"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return registry_of(tmp_path_factory.mktemp("bugs"), {name: body for name, (body, _, _) in BUGS.items()})


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_at_its_smallest_size(planted, backend, name):
    _, fault, smallest = BUGS[name]
    certificate = kerndex.conform(planted, backend, kernels=name, size=4 << 20, deadline=1 if name == "hang" else 10)
    (result,) = certificate["results"]
    assert (result["status"], result["fault"], certificate["passed"]) == (
        "failed" if fault else "passed",
        fault,
        not fault,
    )
    if smallest:
        assert (result["failing_input"]["sizes"], f"n = {smallest}," in result["reason"]) == ({"n": smallest}, True)
    if not fault:
        assert (result["cases"] > 40, result["largest_bytes"] > 3 << 20, result["left_out"]) == (True, True, 0)


@pytest.mark.skipif(HOST_FAMILY != "x86-64", reason="it sets a register of x86")
def test_a_kernel_that_leaves_another_float_mode_fails_and_spoils_no_other(tmp_path):
    flush = "\n#ifndef __CUDACC__\n__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);\n#endif\n"
    bodies = {"a": flush + RIGHT, "b": f"{RIGHT} if (i < n && fabsf(y[i]) < 1e-38f) y[i] = 0;"}
    results = kerndex.conform(registry_of(tmp_path, bodies), "cpu", size=1 << 16)["results"]
    assert [each["fault"] for each in results] == ["float_mode", "mismatch", None]


def test_the_command_fails_names_the_input_and_saves_it(planted, tmp_path):
    run = cli(
        "conform", planted, "integer", "right", "--backend", "cpu", "--size", "1MB", "--save", "bad", cwd=tmp_path
    )
    assert (run.returncode, run.stderr) == (1, "")
    assert "z[299] is " in run.stdout
    assert "1 passed, 1 failed" in run.stdout
    saved = dict(np.load(next((tmp_path / "bad").iterdir())))
    wrong, right = (kerndex.open(planted).kernel(name, backend="cpu")(**saved)[1] for name in ("integer", "ref"))
    assert np.flatnonzero(wrong != right).tolist() == [299]


def test_inputs_narrow_what_is_tried(tmp_path):
    lookup = "if (i < n) { y[i] = 2 * x[i] + 0 * sqrtf(x[k[i]]); z[i] = k[i] ^ 5; }"
    inputs = {"k": {"min": 0, "max": "n - 1"}, "x": {"min": 1e-6, "max": 1e6}, "n": {"max": 500}}
    for narrowed, status in ((inputs, "passed"), ({"k": inputs["k"]}, "failed"), ({"x": inputs["x"]}, "failed")):
        path = registry_of(tmp_path, {"lookup": lookup}, inputs=narrowed)
        (result,) = kerndex.conform(path, "cpu", kernels="lookup", size=1 << 20)["results"]
        assert (result["status"], result["largest_bytes"] <= 8000) == (status, True)
    for wrong, phrase in [
        ({"q": {"min": 0}}, "no such argument"),
        ({"k": {"max": 0.5}}, "not an integer"),
        ({"x": {"min": 2, "max": 1}}, "above max"),
    ]:
        with refused("invalid_artifact", phrase):
            registry_of(tmp_path, {"lookup": lookup}, inputs=wrong)
    with refused("invalid_artifact", "this build has no ref.v2"):
        registry_of(tmp_path, {"lookup": lookup}, reference={"kernel": "ref.v2"})
    with refused("invalid_artifact", "must have the same args"):
        registry_of(tmp_path, {"lookup": lookup}, args=[*ARGS[:3], "z: inout i32[n]", "n: u32"])


def test_what_could_not_be_checked_never_passes(tmp_path):
    (tmp_path / "k.c").write_text("void k(int* y) { *y = 1; } void crash(int* y) { __builtin_trap(); }")

    def kernel(target, entry="k", **fields):
        build = {"format": "cpu_object", "source": tmp_path / "k.c", "entry": entry}
        return {"target": target, "version": 1, "args": ["y: out i32[1]"], "build": [build], **fields}

    sized = ["y: out i32[1]", "n: u32"]
    (tmp_path / "n.c").write_text("void k(int* y, unsigned n) { *y = n; }")
    counting = {
        "args": sized,
        "build": [{"format": "cpu_object", "source": tmp_path / "n.c", "entry": "k"}],
        "grid": "n + 1",
    }
    metal = [{"format": "metal_msl", "payload": b"x", "entry": "k"}]
    reasons = {
        "alone": (kernel("alone", reference={"ulp": 4}), "names no reference"),
        "any": (kernel("any", args=["y: out i32[*]"], reference={}), "give it a shape in `inputs`"),
        "huge": (
            kernel("huge", args=["y: out i32[n]"], bounds={"n": {"min": 10**6}}, reference={}),
            "no case could run",
        ),
        "metal": (kernel("metal", build=metal), "no variant runs"),
        "misjudged": (kernel("misjudged", reference={"kernel": "broken.v1"}), "its reference fails"),
        "wider": (kernel("wider", **counting, reference={"kernel": "narrow.v1"}), "its reference refuses"),
        "unjudged": (kernel("unjudged", reference={"kernel": "metal.v1"}), "no reference that runs here"),
    }
    own = kernel("own", args=["y: out i32[*]"], reference={"ulp": 0}, inputs={"y": {"shape": [1]}})
    own["build"] += metal
    narrow = kernel("narrow", **counting, bounds={"n": {"max": 9}})
    kerndex.build(
        [*(each for each, _ in reasons.values()), kernel("broken", "crash"), own, narrow], path := tmp_path / "k.kdx"
    )
    for name, (_, reason) in reasons.items():
        (result,) = (certificate := kerndex.conform(path, "cpu", kernels=name, size=1000))["results"]
        assert (result["status"], reason in result["reason"], certificate["passed"]) == ("unchecked", True, True), (
            result
        )
    assert [cli("conform", path, name, "--backend", "cpu", "--strict").returncode for name in ("alone", "own")] == [
        1,
        0,
    ]
    assert "reference  own.v1" in cli("conform", path, "own", "--backend", "cpu").stdout


def test_a_certificate_is_void_once_a_digest_or_the_device_changes(tmp_path):
    def check():
        return cli("conform", path, "--check", tmp_path / "c.json")

    path = registry_of(tmp_path, {"a": RIGHT})
    assert (
        cli("conform", path, "--backend", "cpu", "--size", "10kB", "--strict", "-o", tmp_path / "c.json").returncode
        == 0
    )
    certificate = json.loads((tmp_path / "c.json").read_text())
    assert certificate["results"][0]["sha256"] == kerndex.open(path).find("a").sha256
    assert "holds" in check().stdout
    for bodies, fields in [
        ({"a": f"{RIGHT} if (n == 7777777) *y = 0;"}, {}),
        ({"a": RIGHT}, {"inputs": {"n": {"max": 1}}}),
    ]:
        registry_of(tmp_path, bodies, **fields)
        assert (check().returncode, "void: a.v1 cpu_object" in check().stderr) == (1, True)
    registry_of(tmp_path, {"a": RIGHT})
    for changed, code, phrase in [
        ({"device": {**certificate["device"], "name": "Another"}}, "conflict", "it is for"),
        ({"results": certificate["results"][1:]}, "conflict", "is new"),
        ({"passed": False}, "conflict", "did not pass"),
        ({"results": 3}, "argument_mismatch", "not a certificate"),
    ]:
        with refused(code, phrase):
            kerndex.check_certificate(certificate | changed, path)


def test_sizes_cover_bounds_and_block_edges_and_obey_conditions():
    bounds = {"m": {"min": 3, "opt": 77, "max": 5000}, "h": {"multiple_of": 4}}
    kernel = variant(args=["x: inout u8[m, h, g]"], bounds=bounds, where=["h % g == 0"], grid=["ceil_div(m, 96)"])
    cases = Cases([kernel], 1 << 24, 0).all()
    assert {3, 77, 95, 96, 97, 193, 5000} <= {case.sizes["m"] for case in cases}
    for case in cases:
        kernel.contract.check_values(case.sizes)
    remainders = Cases([variant(args=["x: inout u8[n]"], where=["n % 16 == 7"])], 1 << 20, 0).all()
    assert {7, 23, 39, 1031} <= {case.sizes["n"] for case in remainders}
    assert 1 << 23 < cases[-1].size <= 1 << 24
    assert cases == Cases([kernel], 1 << 24, 0).all() != Cases([kernel], 1 << 24, 1).all()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_dtype_gets_data_within_its_range_and_is_judged(dtype):
    kernel = variant(args=[f"x: inout {dtype}[n]"], bounds={"n": {"min": 3000}})
    is_float = dtype.name[0] == "f" or dtype.name == "bf16"
    for case in Cases([kernel], 1 << 15, 0).all()[:4]:
        kernel.inputs = {}
        x = arguments(kernel, case)["x"]
        assert (x.dtype, np.isnan(x.astype(float)).any()) == (numpy_dtype(dtype), is_float and case.is_special)
        assert mismatch("x", dtype, x, x.copy(), Reference()) is None
        kernel.inputs = {"x": Range(0.3, 1.1) if is_float else Range(1, 1)}
        x = arguments(kernel, case)["x"]
        assert 0.3 <= x.astype(float).min() <= x.astype(float).max() <= 1.1
        (other := x.copy()).view(f"u{dtype.size}")[7] += 2
        assert "x[7]" in mismatch("x", dtype, x, other, Reference(ulp=1 if is_float else 9))
        assert (mismatch("x", dtype, x, other, Reference(ulp=2)) is None) == is_float
