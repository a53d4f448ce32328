"""`kerndex init` and `kerndex doctor`."""

import json
import shlex
import shutil
import tomllib

import pytest
from support import EXAMPLES, HAS_GPU, KERNELS, cli, needs_nvcc, nvcc, ptx

import kerndex
from kerndex.registry.toolchain import find_nvcc

SAXPY = ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"]


def drafted(folder, *words):
    """The kernels of a draft, which must build as it stands."""
    result = cli("init", *words, cwd=folder)
    assert result.returncode == 0, result.stderr
    kerndex.build(folder / "kernels.toml", folder / "k.kdx")
    return {each["target"]: each for each in tomllib.loads((folder / "kernels.toml").read_text())["kernel"]}


@pytest.mark.parametrize("environment", [{}, {"NVCC": "no-such-nvcc"}], ids=["as it is", "without nvcc"])
def test_a_new_project_works_by_the_commands_that_it_prints(tmp_path, environment):
    commands = cli("init", "-o", "my project/k.toml", cwd=tmp_path, **environment).stdout.splitlines()[1:]
    results = [cli(*shlex.split(command)[1:], cwd=tmp_path, **environment) for command in commands]
    assert results[-1].stdout == "y = [12. 14.]\n"
    assert len(kerndex.open(tmp_path / "k.kdx").artifacts("demo.saxpy")) == 1 + bool(find_nvcc() and not environment)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "saxpy.cu").write_text("mine")
    assert "saxpy.cu would be overwritten" in cli("init", cwd=tmp_path).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("saxpy.cu", "mine")]
    (tmp_path / "kernels.toml").write_text("mine")
    assert cli("init", EXAMPLES / "saxpy.c", cwd=tmp_path).returncode == 1
    assert "[[kernel]]" in cli("init", EXAMPLES / "saxpy.c", "-o", "-", cwd=tmp_path).stdout
    assert (tmp_path / "kernels.toml").read_text() == "mine"


@needs_nvcc
def test_twins_in_c_and_cuda_become_one_kernel_that_runs(tmp_path, backend):
    folder = shutil.copytree(EXAMPLES, tmp_path / "my sóurces")
    kernel = drafted(tmp_path, folder / "saxpy.c", folder / "saxpy.cu")["saxpy"]
    assert (kernel["args"], [each["source"] for each in kernel["build"]]) == (
        SAXPY,
        ["my sóurces/saxpy.c", "my sóurces/saxpy.cu"],
    )
    assert (
        cli("run", "k.kdx", "saxpy", "--backend", backend, "x=[1]", "y=[1]", "a=2", cwd=tmp_path).stdout == "y = [3.]\n"
    )


def test_a_draft_has_the_compilers_types_and_marks_its_guesses(tmp_path):
    (tmp_path / "k.c").write_text(
        "#include <kerndex.h>\ntypedef REAL real;\nstatic void hidden(int n) {}\nint helper(int n) { return n; }\n"
        "void one(const real* x, void* y, long count, int units, _Bool on) {}\n"
        "void two(const float* a, float* c, int m, int n, const kdx_grid* g) {}\n"
        "void packed(void* const* params, int32_t n) {}"
    )
    kernels = drafted(tmp_path, "k.c", "--flag", "-DREAL=double")
    assert kernels["one"]["args"] == ["x: in f64[count]", "y: inout u8[*]", "count: i64", "units_: i32", "on: bool"]
    assert kernels["two"]["args"][:2] == ["a: in f32[*]", "c: inout f32[*]"]
    assert (list(kernels), kernels["two"]["build"][0]["abi"]) == (["one", "packed", "two"], "grid")
    assert all("# check" in line for line in (tmp_path / "kernels.toml").read_text().splitlines() if "[*]" in line)


@needs_nvcc
@pytest.mark.parametrize("suffix", [".c", ".cu", ".ptx"])
def test_drafts_of_every_kind_of_parameter_build(tmp_path, suffix):
    shutil.copy(KERNELS / "probes.c", tmp_path)
    text = '#include "probes.c"\n' + (suffix != ".c") * (
        "__global__ void twice(int* y) { *y = 1; }__global__ void twice(float* y, Span span) { *y = span.skip; }"
    )
    (tmp_path / f"k{suffix}").write_bytes(nvcc(tmp_path, text, "-ptx") if suffix == ".ptx" else text.encode())
    kernels = drafted(tmp_path, f"k{suffix}")
    assert [arg.partition(": ")[2].partition("[")[0] for arg in kernels["scale"]["args"]] == [
        "in f32",
        "inout f32",
        "u32",
        "f32",
    ]
    assert len(kernels["structs"]["build"][0]["params"]) == 3
    assert suffix == ".c" or {"twice", "twice_2"} <= kernels.keys()


def test_ptx_tells_its_block_and_which_pointers_it_never_uses(tmp_path):
    body = "ld.param.b64 %rd1, [y]; ld.param.b32 %r1, [a]; mul.f32 %r2, %r1, %r1;"
    body += "@%p1 st.global.b32 [ %rd1 + 0 ], { %r2 };"
    (tmp_path / "k.ptx").write_bytes(ptx(".param .u64 .ptr y, .param .b32 a, .param .u64 .ptr z", ".reqntid 128", body))
    kernel = drafted(tmp_path, "k.ptx")["k"]
    assert (kernel["args"], kernel["block"]) == (["y: inout f32[*]", "a: f32"], [128])
    assert kernel["build"][0]["params"] == ["y", "a", "u64: 0"]


@pytest.mark.parametrize(
    ("name", "text", "phrase"),
    [
        ("k.c", "int f(void) { return 1; }", "no entry was found"),
        ("k.c", "void f(", "did not compile"),
        ("k.ptx", "hello", "not PTX"),
        ("k.ptx", ptx(".param .u64 y, .param .u64 y").decode(), "have one name"),
        ("k.ptx", ptx(".param .b8 y[999999999]").decode(), "the limit is 4096"),
        ("k.py", "", "from a .c, .cpp, .cu or .ptx file"),
    ],
)
def test_a_file_that_cannot_be_drafted_leaves_no_manifest(tmp_path, name, text, phrase):
    (tmp_path / name).write_text(text)
    result = cli("init", name, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "kernels.toml").exists()) == (1, False)
    assert name in result.stderr
    assert phrase in result.stderr


def test_doctor_tries_each_format(registry):
    report = json.loads(cli("doctor", "--json").stdout)
    assert report["devices"]["cpu"]["arch"] == registry.on("cpu").device.arch
    assert report["formats"]["cpu_object"] == {"build": "ok", "run": {"cpu": "ok"}}
    assert bool(report["gpu_problem"]) != HAS_GPU
    for format in ("cuda_ptx", "cuda_cubin") if find_nvcc() else ():
        assert report["formats"][format]["build"] == "ok"
        assert report["formats"][format]["run"].get("cuda:0") == ("ok" if HAS_GPU else None)


def test_doctor_says_what_is_missing_or_broken():
    result = cli("doctor", CC="false", NVCC="no-such-nvcc")
    assert result.returncode == 0
    for phrase in ("does not build: saxpy.c did not compile", "does not build: saxpy.cu needs nvcc", "not found"):
        assert phrase in result.stdout
