"""A contract is held against the C, C++ or CUDA prototype, as the compiler understood it."""

import subprocess
from itertools import product

import numpy as np
import pytest
from support import built, cli, floats, needs_clang, needs_nvcc, refused, write_manifest

import kerndex
from kerndex.registry.toolchain import HOST_FAMILY

HEAD = """
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define K extern "C" __global__
#elif defined __cplusplus
#define K extern "C"
#else
#define K
#endif
typedef double real;
typedef struct { float a, b; } Pair;
typedef struct { uint8_t tag; Pair pair[1]; const float* data; } Nested;
typedef struct Node { struct Node* next; float value; } Node;
typedef union { float f; int i; } Either;
enum Mode { OFF, ON };
struct Unknown;
K void use(Node* node) { node->value = 1; }
"""
SAXPY = ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"]
NESTED = {"args": SAXPY[:1] + SAXPY[3:]}

# Each is a parameter list, the kernel's fields, and what the refusal says; or None if they agree.
CASES = [
    ("const float* x, float* y, uint32_t n, float a", {}, None),
    ("float x[], float* __restrict__ y, const unsigned n, volatile float a", {}, None),
    ("const void* x, char* y, uint32_t n, float a", {}, None),
    ("const Pair* x, Node* y, enum Mode n, float a", {}, None),
    ("const float (*x)[4], float* const y, uint32_t count, float alpha", {}, None),
    ("const float* x, float* y, uint32_t n, double a", {}, "parameter 4 is double a, but the contract passes a: f32"),
    ("const float* x, float* y, uint32_t n, real a", {}, "parameter 4 is real a"),
    ("const float* x, float* y, uint32_t n, double a", {"params": ["x", "y", "n", "f64: a"]}, None),
    ("const float* x, float* y, uint32_t n, int a", {}, "parameter 4 is int a"),
    ("const float* x, float* y, float n, float a", {}, "parameter 3 is float n"),
    (
        "const float* x, float* y, size_t n, float a",
        {},
        "size_t n, but the contract passes n: u32: 4 bytes in place of 8",
    ),
    ("const double* x, float* y, uint32_t n, float a", {}, "const double* x, but the contract passes x: in f32[n]"),
    ("const int32_t* x, float* y, uint32_t n, float a", {}, 'pass it as "ptr: x"'),
    ("const uint8_t* x, float* y, uint32_t n, float a", {}, "parameter 1"),
    ("const int32_t* x, float* y, uint32_t n, float a", {"params": ["ptr: x", "y", "n", "a"]}, None),
    ("float** x, float* y, uint32_t n, float a", {}, "parameter 1"),
    ("uint64_t x, float* y, uint32_t n, float a", {}, "parameter 1 is uint64_t x"),
    ("const float* x, const float* y, uint32_t n, float a", {}, "an output cannot be const"),
    ("const float* x, float* y, uint32_t n", {}, "it takes 3 parameters"),
    ("void", {}, "it takes 0 parameters (), but the contract passes 4"),
    ("float* y, float* x, uint32_t n, float a", {}, "parameter 1 is called y, but would get x"),
    ("float* y, float* x, uint32_t n, float a", {"params": ["x", "y", "n", "a"]}, None),
    ("uint32_t m, uint32_t n, uint32_t k", {"args": ["m: u32", "k: u32", "n: u32"]}, "called n, but would get k"),
    ("uint16_t* h, uint8_t* q, bool* b", {"args": ["h: out bf16[1]", "q: out f8e5m2[1]", "b: out bool[1]"]}, None),
    ("uint32_t M, uint32_t N", {"args": ["n: u32", "m: u32"]}, "called M, but would get n"),
    ("uint32_t N, uint32_t n", {"args": ["N: u32", "n: u32"]}, None),
    ("struct Unknown* x", {"args": ["x: in u8[1]"]}, None),
    ("struct Unknown* x", {"args": ["x: in f32[1]"]}, "lists no members"),
    ("const Either* x", {"args": ["x: in f32[1]"]}, None),
    ("int8_t* x", {"args": ["x: in u8[1]"]}, "parameter 1"),
    ("int* x", {"args": ["x: in u32[1]"]}, "parameter 1"),
    ("bool on", {"args": ["on: u8"]}, "parameter 1 is"),
    ("int on", {"args": ["on: bool"], "params": ["i32: on"]}, None),
    ("float* p", {"args": ["p: u64"]}, "parameter 1"),
    ("float* p", {"args": [], "params": ["u64: 0"]}, None),
    ("int n", {"args": [], "static": ["n: u32 = 4000000000"]}, "4000000000 does not fit"),
    ("const uint32_t* n", {"args": ["n: u32"], "params": ["&n"]}, None),
    ("const size_t* n", {"args": ["n: u32"], "params": ["&n"]}, "&n (a u32*)"),
    ("Nested s", {**NESTED, "params": [["u8: 1", ["a", "a"], "x"]]}, None),
    ("Nested s", {**NESTED, "params": [["u8: 1", "a", "i32: 1", "x"]]}, "at byte 8 it has float"),
    ("Nested s", {**NESTED, "params": [["u8: 1", "a", "x"]]}, "16 bytes in place of 24"),
    ("Pair p", {"args": ["a: f64"]}, "at byte 0"),
    ("double d", {"args": ["a: f32"], "params": [["a", "a"]]}, "parameter 1 is double d"),
]
CUDA_CASES = [
    (
        "const __half* x, __nv_bfloat16* y, float4* z",
        {"args": ["x: in f16[1]", "y: out bf16[1]", "z: out f32[4]"]},
        None,
    ),
    ("const __half2* x, __half a", {"args": ["x: in f16[2]", "a: u16"]}, None),
    ("const __nv_fp8x4_e4m3* x, Either a", {"args": ["x: in f8e4m3[4]", "a: f32"]}, None),
    ("const __half* x", {"args": ["x: in bf16[1]"]}, "parameter 1 is const __half* x"),
    ("const __half* x", {"args": ["x: in f32[1]"]}, "parameter 1"),
    ("const float4* x", {"args": ["x: in f64[4]"]}, "parameter 1"),
]


def source(folder, text, name="k.c", **build):
    (folder / name).write_text(text)
    return {"format": "cpu_object", "source": folder / name, **build}


@pytest.mark.parametrize(
    ("name", "compiler", "kind"),
    [
        ("k.c", "cc", {}),
        ("k.cpp", "c++", {}),
        pytest.param("k.c", "clang", {}, marks=needs_clang),
        pytest.param("k.cpp", "clang++", {}, marks=needs_clang),
        pytest.param("k.cu", "cc", {"format": "cuda_ptx"}, marks=needs_nvcc),
        pytest.param("k.cu", "cc", {"format": "cuda_cubin", "arch": "sm_80"}, marks=needs_nvcc),
    ],
)
def test_a_prototype_agrees_or_both_sides_are_named(tmp_path, monkeypatch, name, compiler, kind):
    monkeypatch.setenv("CXX" if name == "k.cpp" else "CC", compiler)
    cases = CASES + (CUDA_CASES if kind else [])
    text = HEAD + "".join(f"K void k{number}({case[0]}) {{}}\n" for number, case in enumerate(cases))
    build = source(tmp_path, text, name, **kind)
    for number, (_, fields, phrase) in enumerate(cases):
        given = ({**build, "entry": f"k{number}"},)
        if phrase is None:
            assert built(tmp_path, *given, **{"args": SAXPY} | fields).artifacts("k")[0].entry == f"k{number}"
        else:
            with refused("invalid_artifact", f"entry k{number}: ", phrase):
                built(tmp_path, *given, **{"args": SAXPY} | fields)


@pytest.mark.parametrize(
    ("text", "build", "phrase"),
    [
        ("int k(int* y) { return 0; }", {}, "it returns int"),
        ("void k(int* y, ...) {}", {}, "variable number"),
        ("static void k(int* y) {}", {}, "static function is not exported"),
        ("void k(int* y) {}", {"abi": "grid"}, "passes a const kdx_grid* last"),
        ("#include <kerndex.h>\nvoid k(int* y, const kdx_grid* g) {}", {}, 'needs abi = "grid"'),
        ("#include <kerndex.h>\nvoid k(long* y, const kdx_grid* g) {}", {"abi": "grid"}, "parameter 1"),
        ("void k(void** p, long n) {}", {"abi": "params", "count": 1}, "passes (void* const*, int32_t)"),
        ("void k(T* y) {}", {"flags": ["-DT=float"]}, "float* y"),
        ("void k(float* y) {}", {"flags": ["-s", "-g0", "-flto", "-Wl,--strip-all"]}, "float* y"),
        ("void k(float* y) { *y = 1; } void twin(float* y) { k(y); }", {}, "float* y"),
        ("void k(y) float* y; {}", {}, "float* y"),
        ("void k(y, a) int* y; float a; {}", {"static": ["a: f32 = 1"]}, "double a"),
        ('void other(float* y) {} void k(float* y) __attribute__((alias("other")));', {}, "float* y"),
    ],
)
def test_what_else_a_c_entry_can_get_wrong(tmp_path, text, build, phrase):
    with refused("invalid_artifact", phrase):
        built(tmp_path, source(tmp_path, text, **build))


@pytest.mark.parametrize("compiler", ["c++", pytest.param("clang++", marks=needs_clang)])
def test_a_type_that_a_cpu_passes_in_a_way_of_its_own_is_refused(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    pair = ["a", "a"]
    kinds = [
        ("struct T { float a, b; ~T() {} }", pair, "own destructor"),
        ("struct T { float a, b; T(const T& t) : a(t.a), b(t.b) {} }", pair, "own destructor"),
        ("struct U { float a; U(U&&); }; struct T { U u[2]; }", pair, "own destructor"),
        ("struct alignas(16) T { float a, b, c, d; }", pair * 2, "aligned to more than 8"),
        ("typedef float T __attribute__((vector_size(16)))", pair * 2, "a vector type"),
        ("union T { float a; int b; }", ["a"], "a union or a bit field"),
        ("struct T { int a : 16, b : 16; }", ["a"], "a union or a bit field"),
        ("struct T { float a, b; T() : a(0), b(0) {} T(const T&) = default; ~T() = default; }", pair, None),
        ("struct T { float a, b, c, d; union { float e; int f; }; }", [*pair, *pair, "a"], None),
    ]
    text = "".join(
        f"namespace n{i} {{ {kind[0]}; void k(int* y, T t) {{ *y = *(float*)&t; }} }}\n" for i, kind in enumerate(kinds)
    )
    build = source(tmp_path, text, "k.cpp")
    for number, (_, members, phrase) in enumerate(kinds):
        fields = {"args": ["y: out i32[1]", "a: f32"], "params": ["y", members]}
        if phrase:
            with refused("invalid_artifact", phrase, "cannot be passed by value"):
                built(tmp_path, {**build, "entry": f"n{number}::k"}, **fields)
        else:
            assert (
                built(tmp_path, {**build, "entry": f"n{number}::k"}, **fields).kernel("k", backend="cpu")(a=7)[0] == 7
            )


@pytest.mark.parametrize("compiler", ["c++", pytest.param("clang++", marks=needs_clang)])
def test_a_class_that_is_only_pointed_at_is_known_or_else_refused(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    text = "struct V { float x; V() : x(0) {} }; void k(V* y) { y->x = 1; }"
    build = source(tmp_path, text + "template <class T> struct P { T a[4]; }; void p(P<float>* y) {}", "k.cpp")
    assert built(tmp_path, build, args=["y: out f32[1]"]).kernel("k", backend="cpu")()[0] == 1
    for entry in ("k", "p"):
        with refused("invalid_artifact", "parameter 1"):
            built(tmp_path, {**build, "entry": entry}, args=["y: out f64[4]"])


def test_small_structs_arrive_whichever_registers_are_left(tmp_path):
    shapes = [
        ["i64", "f64"],
        ["f64", "i64"],
        ["i32", "f32", "f32"],
        ["i8", "f64"],
        ["i64", "i64"],
        ["f32", "f32", "f64"],
    ]
    names = {"i8": "signed char", "i32": "int", "i64": "long", "f32": "float", "f64": "double"}
    text, kernels = "", []
    for number, (shape, integers, reals) in enumerate(product(shapes, range(7), (0, 1, 7, 8))):
        before = ["i64"] * integers + ["f64"] * reals
        reads = [*(f"p{i}" for i in range(len(before))), *(f"s.m{i}" for i in range(len(shape))), "after"]
        text += (
            f"typedef struct {{ {''.join(f'{names[kind]} m{i};' for i, kind in enumerate(shape))} }} S{number};"
            f"void k{number}(double* y, {''.join(f'{names[kind]} p{i},' for i, kind in enumerate(before))}"
            f" S{number} s, double after) {{ {''.join(f'*y++ = {read};' for read in reads)} }}\n"
        )
        values = [f"{kind}: {value}" for value, kind in enumerate([*before, *shape, "f64"], 1)]
        params = ["y", *values[: len(before)], values[len(before) : -1], values[-1]]
        fields = {"target": f"k{number}", "version": 1, "args": [f"y: out f64[{len(values)}]"], "params": params}
        kernels.append({**fields, "build": [source(tmp_path, "", entry=f"k{number}")]})
    source(tmp_path, text)
    kerndex.build(kernels, tmp_path / "k.kdx")
    here = kerndex.open(tmp_path / "k.kdx").on("cpu")
    for each in kernels:
        kernel = here.kernel(each["target"])
        for y in (kernel(), kernel.bind()()):
            assert y.tolist() == list(range(1, len(y) + 1)), each["params"]


def test_a_c_source_may_bring_cxx_helpers(tmp_path):
    (tmp_path / "b.cpp").write_text('extern "C" int* fresh() { return new int(5); }')
    build = source(tmp_path, "int* fresh(void); void k(int* y) { *y = *fresh(); }", flags=[tmp_path / "b.cpp"])
    assert built(tmp_path, build).kernel("k", backend="cpu")()[0] == 5


@pytest.mark.skipif(HOST_FAMILY != "x86-64", reason="the vectors are Intel's")
def test_an_integer_vector_holds_integers_of_any_width(tmp_path):
    build = source(tmp_path, "#include <emmintrin.h>\nvoid k(__m128i* y) {}")
    assert built(tmp_path, build).find("k").record["checked"] == "types"
    with refused("invalid_artifact", "__m128i* y"):
        built(tmp_path, build, args=["y: out f32[4]"])


@pytest.mark.skipif(HOST_FAMILY != "x86-64", reason="the clones are for x86-64")
def test_an_entry_with_clones_is_checked(tmp_path):
    text = '__attribute__((target_clones("avx2", "default"))) void k(%s* y) { *y = 1; }'
    assert built(tmp_path, source(tmp_path, text % "int")).kernel("k", backend="cpu")()[0] == 1
    with refused("invalid_artifact", "float* y"):
        built(tmp_path, source(tmp_path, text % "float"))


def test_an_integer_of_the_other_sign_gets_only_values_that_fit_both(tmp_path):
    build = source(tmp_path, "void k(long* y, int n, unsigned m) { *y = n + (long)m; }")
    kernel = built(tmp_path, build, args=["y: out i64[1]", "n: u32", "m: i32"]).kernel("k", backend="cpu")
    assert kernel(n=2**31 - 1, m=1)[0] == 2**31
    with refused("argument_mismatch", "n = 2147483648 does not fit i32"):
        kernel(n=2**31, m=1)
    with refused("argument_mismatch", "m = -1 does not fit u32"):
        kernel(n=1, m=-1)


def test_a_bool_may_be_passed_as_an_integer(tmp_path):
    build = source(
        tmp_path, "void k(int* y, int a, unsigned long b) { *y = a + 2 * b; }", params=["y", "i32: on", "u64: on"]
    )
    kernel = built(tmp_path, build, args=["y: out i32[1]", "on: bool"]).kernel("k", backend="cpu")
    assert [kernel(on=on)[0] for on in (True, False)] == [3, 0]


def test_the_payload_itself_has_no_debug_information(tmp_path):
    payload = bytes(built(tmp_path, source(tmp_path, "void k(int* y) {}")).find("k").payload)
    assert b".debug_info" not in payload


CXX = """
namespace ops { void only(int* y) { *y = 1; } }
void twice(int* y) { *y = 2; }
void twice(float* y) { *y = 3; }
template <typename T, unsigned N> void fill(T* y) { *y = N; }
template void fill<int, 4>(int*);
template void fill<float, 5>(float*);
namespace a { void same(int* y) { *y = 6; } }
void same(int* y) { *y = 7; }
void by_reference(int& y) { y = 8; }
struct Ops { static void member(int* y); };
void Ops::member(int* y) { *y = 9; }
"""


@pytest.fixture(params=["source", "library", "library with debug information", "object"])
def cxx(request, tmp_path):
    build = source(tmp_path, CXX, "k.cpp")
    if request.param == "source":
        return build
    options = {"library": ["-shared", "-g1"], "object": ["-c"]}.get(request.param, ["-shared", "-g", "-O2"])
    subprocess.run(["c++", "-fPIC", *options, "k.cpp", "-o", "k.bin"], cwd=tmp_path, check=True)
    return {"format": "cpu_object", "file": tmp_path / "k.bin", "arch": HOST_FAMILY}


def test_a_cxx_name_is_resolved_or_the_real_symbols_are_listed(tmp_path, cxx):
    for entry, value in [
        ("only", 1),
        ("ops::only", 1),
        ("_Z5twicePi", 2),
        ("twice(int *)", 2),
        ("fill<int, 4>", 4),
        ("a::same", 6),
        ("same", 7),
        ("by_reference", 8),
        ("member", 9),
    ]:
        assert built(tmp_path, {**cxx, "entry": entry}).kernel("k", backend="cpu")()[0] == value
    assert built(tmp_path, {**cxx, "entry": "only"}).find("k").entry == "_ZN3ops4onlyEPi"
    for entry, *phrases in [
        ("twice", "any of 2", "twice(int*), as _Z5twicePi", "twice(float*), as _Z5twicePf"),
        ("fill", "any of 2", "fill<float, 5u>"),
        ("twise", "no such entry", "did you mean 'twice'?", "_ZN3ops4onlyEPi"),
        ("twice(float*)", "parameter 1 is float*"),
    ]:
        with refused("invalid_artifact", f"entry {entry}: ", *phrases):
            built(tmp_path, {**cxx, "entry": entry})


@pytest.mark.parametrize("option", ["-shared", "-c"])
def test_a_prebuilt_file_is_checked_if_it_has_debug_information(tmp_path, option):
    (tmp_path / "k.c").write_text("void k(float* y, double a) { *y = a; }")
    build = {"format": "cpu_object", "file": tmp_path / "k.bin", "arch": HOST_FAMILY}
    subprocess.run(["cc", "-fPIC", option, "-g", "k.c", "-o", "k.bin"], cwd=tmp_path, check=True)
    with refused("invalid_artifact", "double a"):
        built(tmp_path, build, args=["y: out f32[1]", "a: f32"])
    # Line tables list the function without its parameters, which is not a function without parameters.
    subprocess.run(["cc", "-fPIC", option, "-g1", "k.c", "-o", "k.bin"], cwd=tmp_path, check=True)
    kernel = built(tmp_path, build, args=["y: out f32[1]", "a: f64"]).kernel("k", backend="cpu")
    np.testing.assert_array_equal(kernel(a=2), floats(2))
    assert kernel.variant.checked == "nothing"
    fields = {"target": "k", "version": 1, "args": [], "build": [{**build, "entry": "k", "file": "k.bin"}]}
    assert "k.v1 cpu_object" in cli("build", write_manifest(tmp_path / "k.toml", [fields]), cwd=tmp_path).stderr
