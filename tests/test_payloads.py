"""A contract is held against PTX, cubins and libraries, as each compiler writes them."""

import subprocess

import numpy as np
import pytest
from support import built, needs_clang, needs_nvcc, nvcc, ptx, refused

from kerndex.registry.toolchain import HOST_FAMILY

SAXPY = ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"]
FOUR = ".param .u64 x, .param .u64 y, .param .u32 n, .param .f32 a"
HELPERS = """.extern .shared .b8 s[]; .func outer(); .weak .func (.param .b32 r) inner(.param .b32 a) { mov.u32 %r, s; }
.func outer() { call outer; call (r), inner, (a); }"""
CUDA = """
struct Span { const float* data; char skip; };
extern "C" __global__ void other(double d, Span span, bool b) { printf("\\" // /* .entry fake( {"); }
extern "C" __global__ void k(const float* x, float* y, unsigned n, float a) { y[n] += a * x[n]; }
namespace ops { __global__ void __launch_bounds__(64) mangled(const double* x, float* y, unsigned n, float a) {} }
"""


def check_compiled(folder, build):
    """Whatever made a payload of CUDA, the same contracts agree with it and the same do not."""
    assert built(folder, build, args=SAXPY).artifacts("k")[0].entry == "k"
    fields = {"args": ["x: in f32[*]", "b: bool"], "params": ["f64: 1", ["x", "i8: 0"], "b"]}
    assert built(folder, {**build, "entry": "other"}, **fields).artifacts("k")[0].entry == "other"
    doubles = ["x: in f64[n]", *SAXPY[1:]]
    assert (
        built(folder, {**build, "entry": "mangled"}, args=doubles).artifacts("k")[0].entry == "_ZN3ops7mangledEPKdPfjf"
    )
    for entry, fields, *phrases in [
        ("k", {"args": SAXPY[:3]}, "it takes 4 parameters", "the contract passes 3"),
        ("k", {"args": [*SAXPY[:3], "a: f64"]}, "parameter 4", "a: f64: 8 bytes in place of 4"),
        ("mangled", {"args": SAXPY}, "parameter 1 is double const*, but the contract passes x: in f32[n]"),
        ("mangled", {"args": doubles, "block": [16, 8]}, "allows 64 threads", "block is [16, 8]"),
        ("fake", {}, "no such entry", "_ZN3ops7mangledEPKdPfjf"),
    ]:
        with refused("invalid_artifact", f"entry {entry}: ", *phrases):
            built(folder, {**build, "entry": entry}, **fields)


@needs_nvcc
@pytest.mark.parametrize(
    "options",
    [
        ["-ptx"],
        ["-ptx", "-G"],
        ["-ptx", "-lineinfo", "-src-in-ptx", "-rdc=true"],
        ["-cubin", "-arch=sm_80"],
        ["-cubin", "-arch=sm_90a", "-G"],
        ["-cubin", "-arch=sm_120", "-rdc=true"],
    ],
    ids=" ".join,
)
def test_what_nvcc_writes(tmp_path, options):
    payload = nvcc(tmp_path, "#include <stdio.h>" + CUDA, *options)
    check_compiled(tmp_path, {"format": f"cuda_{options[0][1:]}", "payload": payload})
    if options[0] == "-ptx":
        check_compiled(tmp_path, {"payload": payload.replace(b"\n", b"\r\n")})


def test_what_nvrtc_writes(tmp_path):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        program = nvrtc.nvrtcCreateProgram(CUDA.encode(), b"k.cu", 0, [], [])[1]
    except RuntimeError:
        pytest.skip("NVRTC is not installed")
    assert not nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_80"])[0]
    text, cubin = b" " * nvrtc.nvrtcGetPTXSize(program)[1], b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetPTX(program, text)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    assert text.endswith(b"\0")
    check_compiled(tmp_path, {"payload": text})
    check_compiled(tmp_path, {"format": "cuda_cubin", "payload": cubin})


@needs_clang
@pytest.mark.parametrize("option", ["-O2", "-g"])
def test_what_clang_writes(tmp_path, option):
    (tmp_path / "k.cu").write_text(
        "#define __global__ __attribute__((global))\n#define __launch_bounds__(n) __attribute__((launch_bounds(n)))\n"
        'extern "C" __attribute__((device)) int printf(const char*, ...);' + CUDA
    )
    words = ["--cuda-device-only", "--cuda-gpu-arch=sm_80", "-nocudainc", "-nocudalib", "-w", "-S", option]
    check_compiled(tmp_path, {"payload": subprocess.check_output(["clang++", *words, "k.cu", "-o", "-"], cwd=tmp_path)})


@needs_nvcc
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lineinfo", [False, True])
def test_what_numba_writes(tmp_path, monkeypatch, lineinfo):
    monkeypatch.setitem(vars(np), "row_stack", np.vstack)  # numba-cuda 0.30 needs it, and numpy 2.5 has dropped it.
    numba, cuda = pytest.importorskip("numba"), pytest.importorskip("numba.cuda")

    def double(y):
        y[cuda.grid(1)] *= 2

    text, _ = cuda.compile_ptx(double, numba.void(numba.float32[::1]), cc=(8, 0), lineinfo=lineinfo)
    build = {"entry": "double", "payload": text.encode()}
    # An array is its two owners, its size, its element's size, its data, and each axis's extent and stride.
    params = ["u64: 0", "u64: 0", "i64: n", "i64: 4", "y", "i64: n", "i64: 4"]
    assert built(tmp_path, build, args=["y: inout f32[n]"], params=params).artifacts("k")[0].entry.startswith("_ZN")
    with refused("invalid_artifact", "it takes 7 parameters", "passes 1"):
        built(tmp_path, build, args=["y: inout f32[n]"])


@pytest.mark.parametrize(
    ("payload", "fields", "phrases"),
    [
        (ptx(FOUR + ", .param .u32 m"), {"args": SAXPY[:3]}, ["takes 5 parameters", "passes 3 (x: in f32[n], y"]),
        (ptx(FOUR.replace("u32", "u64")), {"args": SAXPY}, ["parameter 3 is .u64 n, but the contract passes n: u32"]),
        (ptx(FOUR.replace("f32", "u32")), {"args": SAXPY}, ["parameter 4 is .u32 a, but the contract passes a: f32"]),
        (ptx(".param .f32 n"), {"args": ["n: u32"]}, ["parameter 1 is .f32 n"]),
        (ptx(".param .f64 y"), {}, ["parameter 1 is .f64 y"]),
        (ptx(".param .u64 .ptr.global.align 4 p"), {"args": ["p: u64"]}, ["parameter 1 is .u64 .ptr p"]),
        (ptx(".param .align 8 .b8 s[0x10]"), {}, ["8 bytes in place of 16"]),
        (ptx(".param .texref t"), {}, ["cannot pass the parameter '.param .texref t'"]),
        (ptx(directives=".reqntid 128"), {"block": [256]}, ["needs the block [128, 1, 1]", "block is [256]"]),
        (ptx(directives=".reqntid 128"), {}, ["block is [1]"]),
        (ptx(directives=".reqntid 16, 8"), {"block": [8, 16]}, ["needs the block [16, 8, 1]"]),
        (ptx(directives=".reqntid 128"), {"block": ["units"]}, ["block is [units]"]),
        (ptx(directives=".maxntid 8, 4, 1"), {"block": [33]}, ["allows 32 threads"]),
        (ptx(directives=".reqnctapercluster 2"), {"grid": [4], "cluster": [4]}, ["needs the cluster [2, 1, 1]"]),
        (ptx(directives=".reqnctapercluster 2"), {"grid": [3]}, ["not a multiple of the cluster"]),
        (ptx(before=".extern .shared .align 4 .b8 s[];", body="mov.u32 %r, s;"), {}, ["dynamic shared memory"]),
        (ptx(before=".extern .func (.param .b32 r) _Z1ff(.param .b32 a);", body="call _Z1ff;"), {}, ["uses f(float)"]),
        (ptx(before=".extern .global .align 4 .u32 table[4];", body="ld.u32 %r, [table];"), {}, ["uses table"]),
        (ptx(before=HELPERS, body="call outer;"), {}, ["dynamic shared memory"]),
        (ptx(version="7.0", arch="sm_90"), {}, [".version is 7.0, but .target sm_90 needs PTX 7.8"]),
        (ptx(version="8.7", arch="sm_100f"), {}, ["needs PTX 8.8"]),
        (ptx().replace(b"size 64", b"size 32"), {}, [".address_size is 32"]),
        (ptx(body="ret;\0"), {}, ["line 8 has a NUL"]),
        (ptx(before="// \0"), {}, ["line 4 has a NUL"]),
        (ptx(body="ré;"), {}, ["line 8 has a character that is not ASCII"]),
        (ptx()[:-3], {}, ["cut short"]),
        (ptx()[:-14], {}, ["cut short"]),
        (ptx(before=".entry k() {}"), {}, ["defines k twice"]),
        (ptx().replace(b".entry", b".func"), {}, ["no such entry"]),
        (ptx().decode().encode("utf-16"), {}, ["not PTX", "ASCII"]),
        (b"", {}, ["not PTX"]),
    ],
)
def test_ptx_that_disagrees_fails_the_build(tmp_path, payload, fields, phrases):
    with refused("invalid_artifact", "k.v1, build 1 (cuda_ptx): payload: ", *phrases):
        built(tmp_path, {"payload": payload}, **fields)


@pytest.mark.parametrize(
    ("payload", "fields"),
    [
        (ptx(".param .b64 y, .param .b32 a"), {"args": ["y: out i32[1]", "a: f32"]}),
        (ptx("/* .param .u32 a, */ .param .u64 // , .param .u32 b\n y"), {}),
        (ptx(before='// .entry k() {\n/* .entry k(\n) { */\n.file 1 "/* .entry k() { //"'), {}),
        (ptx(before=".visible .entry k(.param .u64 y);\n.entry k_() {}\n.entry $k {}"), {}),
        (
            ptx(directives='.pragma "nounroll";\n.reqntid 0x20, 2'),
            {"block": ["B", 2], "static": ["B: u32 = 32"], "params": ["y"]},
        ),
        (ptx(directives=".maxntid 64"), {"block": ["units"]}),
        (ptx(before=".extern .func unused();\n.extern .func free(.param .b64 p);", body="call free;"), {}),
        (ptx(before=".extern .shared .b8 s[];\n.entry other() { mov.u32 %r, s; }"), {}),
        (ptx(before=".extern .shared .b8 s[];", body="mov.u32 %r, s;"), {"shared": 0}),
        (ptx(arch="sm_75, debug") + b".section .debug_macinfo { }\0", {}),
        (ptx().rstrip(), {}),
        (ptx(before=HELPERS), {}),
    ],
)
def test_ptx_that_agrees_is_stored_as_it_is(tmp_path, payload, fields):
    assert built(tmp_path, {"payload": payload}, **fields).find("k", 1, "cuda").payload == payload


def test_what_an_editor_adds_and_the_driver_would_refuse_is_taken_out(tmp_path):
    saved = "\ufeff// Noël\n".encode() + ptx()
    assert built(tmp_path, {"payload": saved}).find("k", 1, "cuda").payload == b"// No??l\n" + ptx()


def test_what_only_the_payload_knows_goes_into_the_record(tmp_path):
    payload = ptx(".param .u64 .ptr .global .align 16 y", ".reqnctapercluster 2", version="8.0", arch="sm_90")
    record = built(tmp_path, {"payload": payload}, grid=[2]).find("k", 1, "cuda").record
    assert [record[name] for name in ("arch", "ptx_version", "align", "cluster")] == [
        "sm_90",
        "8.0",
        {"y": 16},
        [2, 1, 1],
    ]


@needs_nvcc
@pytest.mark.parametrize(
    ("kind", "arch"), [("ptx", "sm_90a"), ("cubin", "sm_80"), ("cubin", "sm_90a"), ("cubin", "sm_100f")]
)
def test_a_cuda_file_tells_its_own_arch(tmp_path, kind, arch):
    build = {
        "format": f"cuda_{kind}",
        "payload": nvcc(tmp_path, "__global__ void k(int* y) {}", f"-{kind}", f"-arch={arch}"),
    }
    assert built(tmp_path, build).artifacts("k")[0].arch == arch
    with refused("invalid_artifact", f"built for {arch}, but arch says sm_75"):
        built(tmp_path, {**build, "arch": "sm_75"})


@needs_nvcc
def test_what_else_a_cubin_can_get_wrong(tmp_path):
    def cubin(text, *options, name="k.cu"):
        return {"format": "cuda_cubin", "payload": nvcc(tmp_path, text, "-cubin", "-arch=sm_90", *options, name=name)}

    fixed = cubin(ptx(directives=".reqntid 128").decode(), name="k.ptx")
    assert built(tmp_path, fixed, block=[128]).artifacts("k")[0].arch == "sm_90"
    (tmp_path / "f.ptx").write_bytes(ptx(".param .f64 y"))
    (tmp_path / "s.cu").write_text("__global__ void k(int* y) { extern __shared__ int s[]; *y = s[1]; }")
    for build, phrase in [
        (fixed, "needs the block [128, 1, 1]"),
        ({**fixed, "payload": fixed["payload"][:-700]}, "not a whole ELF file"),
        ({**fixed, "payload": ptx()}, "not a 64-bit, little-endian ELF file"),
        ({**fixed, "payload": nvcc(tmp_path, "", "-fatbin")}, "fat binary"),
        (cubin("__device__ int f(); __global__ void k(int* y) { *y = f(); }", "-rdc=true"), "uses f()"),
        (cubin('struct S { char c[5000]; }; extern "C" __global__ void k(S s) {}'), "8 bytes in place of 5000"),
        ({"format": "cuda_cubin", "arch": "sm_80", "source": tmp_path / "f.ptx"}, "parameter 1 is .f64 y"),
        ({"format": "cuda_cubin", "arch": "sm_80", "source": tmp_path / "s.cu"}, "dynamic shared memory"),
    ]:
        with refused("invalid_artifact", phrase):
            built(tmp_path, build)


def library(folder, text, *options):
    (folder / "k.c").write_text(text)
    subprocess.run(["cc", "-fPIC", "k.c", *options, "-o", "k.bin"], cwd=folder, check=True)
    return {"format": "cpu_object", "arch": HOST_FAMILY, "payload": (folder / "k.bin").read_bytes()}


def test_a_library_that_would_not_load_fails_the_build(tmp_path):
    whole = library(tmp_path, "void k(int* y) {}", "-shared")
    other = "aarch64" if HOST_FAMILY == "x86-64" else "x86-64"
    for build, phrase in [
        (
            library(tmp_path, "int gone(void); extern int n; void k(int* y) { *y = gone() + n; }", "-shared"),
            "uses gone, n",
        ),
        (library(tmp_path, "void k(int* y) {} int main() {}", "-pie", "-rdynamic"), "it is a program"),
        (library(tmp_path, "int k[1]; void f(void) {}", "-shared"), "no such entry; it has: f"),
        ({**whole, "arch": other}, f"built for {HOST_FAMILY}, but arch says {other}"),
        ({**whole, "payload": whole["payload"][:-100]}, "not a whole ELF file"),
    ]:
        with refused("invalid_artifact", phrase):
            built(tmp_path, build)


def test_what_the_loader_will_find_is_not_missing(tmp_path):
    text = "float expf(float); __attribute__((weak)) int f(void); void k(int* y) { *y = expf(*y) + (f ? f() : 0); }"
    assert built(tmp_path, library(tmp_path, text, "-shared")).kernel("k", backend="cpu")()[0] == 1


@pytest.mark.parametrize(
    ("format", "name", "start"),
    [("vulkan_spirv", "SPIR-V", b"\x03\x02\x23\x07"), ("webassembly_module", "WebAssembly", b"\0asm")],
)
def test_stored_formats_must_start_with_their_magic(tmp_path, format, name, start):
    assert built(tmp_path, {"format": format, "payload": start + bytes(16)}).find("k", 1, format).size == 20
    for payload in (b"(module)", start[:3], b""):
        with refused("invalid_artifact", f"not binary {name}"):
            built(tmp_path, {"format": format, "payload": payload})
