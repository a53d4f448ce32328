"""Real Triton kernels go into a registry with their assumptions. Compiling needs no GPU."""

import subprocess
import sys

import numpy as np
import pytest
from support import needs_gpu, refused

import kerndex

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("kernels.with_triton")

SAXPY = {
    "args": ["x: in f32[n]", "y: inout f32[n]", "n: u32", "a: f32"],
    "grid": ["ceil_div(n, BLOCK)"],
    "params": {"x_ptr": "x", "y_ptr": "y"},
}
SOFTMAX = {
    "args": ["x: in f32[m, n]", "y: out f32[m, n]", "negate: bool"],
    "grid": ["m"],
    "params": {"row_step": "i64: stride(x, 0)", "y_step": "stride(y, 0)"},
    "where": ["n <= BLOCK"],
}
SHIFT = {"args": ["x: in f32[m, n]", "y: out f32[m, n]"], "grid": ["m"], "where": ["n <= BLOCK"]}
SHIFT["params"] = {"step": "stride(x, 0)", "by": 0.5}
TOTAL = {"args": ["x: in f32[n]", "y: zeroed f32[1]"], "grid": ["ceil_div(n, BLOCK)"]}
MATMUL = {
    "args": ["a: in f16[m, k]", "b: in f16[k, n]", "c: out f32[m, n]"],
    "grid": ["ceil_div(m, TILE)", "ceil_div(n, TILE)"],
    "params": {
        "a_row": "stride(a, 0)",
        "a_column": "stride(a, 1)",
        "b_row": "stride(b, 0)",
        "b_column": "stride(b, 1)",
    },
}


@pytest.fixture(autouse=True, scope="module")
def _own_triton_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def build(tmp_path):
    def build(kernel, **fields):
        kerndex.build(kerndex.from_triton(kernel, target="k", version=1, **fields), tmp_path / "k.kdx")
        return kerndex.open(tmp_path / "k.kdx")

    return build


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def specialised(function, signature, constants, divisible=()):
    """What Triton makes for a launch whose sample arguments were such."""
    kinds = dict(zip(function.arg_names, signature.split(), strict=True))
    attrs = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in divisible}
    source = triton.compiler.ASTSource(function, kinds, constants, attrs)
    return triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 80, 32))


def test_a_function_is_compiled_for_each_architecture_with_no_assumptions(build):
    registry = build(kernels.saxpy, **SAXPY, arch=["sm_80", "sm_90"], options={"num_warps": 2})
    assert [(each.format, each.arch) for each in registry.artifacts("k")] == [
        (format, arch) for format in ("cuda_cubin", "cuda_ptx") for arch in ("sm_80", "sm_90a")
    ]
    artifact = registry.find("k", 1, "cuda_cubin")
    assert artifact.record["params"] == ["x", "y", "i32: n", "f32: a", "u64: 0", "u64: 0"]
    assert (artifact.record["align"], artifact.record["where"]) == ({}, [])
    assert artifact.geometry(n=1000)[:2] == ((4, 1, 1), (64, 1, 1))


def test_what_the_contract_demands_triton_may_assume(build):
    demands = {"align": {"x": 16, "y": 16}, "bounds": {"n": {"multiple_of": 16}}}
    loose, strict = (
        bytes(
            build(kernels.saxpy, **SAXPY, **more, arch="sm_80", constants={"BLOCK": 1024}).find("k", 1, "cuda").payload
        )
        for more in ({}, demands)
    )
    assert (b"ld.global.v4" in loose, b"ld.global.v4" in strict) == (False, True)


def test_what_triton_assumed_the_contract_demands(build):
    compiled = specialised(
        kernels.matmul,
        "*fp16 *fp16 *fp32 i32 i32 i32 i32 constexpr i32 constexpr constexpr constexpr",
        {"a_column": 1, "b_column": 1, "TILE": 64, "DEPTH": 32},
        divisible=["a", "c", "m", "a_row"],
    )
    record = build(compiled, **MATMUL).find("k", 1, "cuda").record
    assert record["align"] == {"a": 16, "c": 16}
    assert record["where"] == ["m % 16 == 0", "k % 16 == 0"]
    assert record["params"][3:8] == ["i32: m", "i32: n", "i32: k", "i32: k", "i32: n"]
    assert record["shared"] == compiled.metadata.shared > 0


def test_a_stride_is_passed_only_if_no_other_buffer_could_be_sharing_it(build):
    shared = build(kernels.shift_rows, **SHIFT, arch="sm_80").find("k", 1, "cuda").record
    assert (shared["params"][2], shared["static"]) == ("i32: n", ["by: f32 = 0.5"])
    own = build(kernels.softmax, **SOFTMAX, arch="sm_80", constants={"BLOCK": np.int64(64), "bias": None})
    assert own.find("k", 1, "cuda").record["params"][2:4] == ["i64: stride(x, 0)", "i32: stride(y, 0)"]


def test_a_matmul_can_be_told_enough_to_copy_whole_vectors(build):
    fields = {
        "params": {"a_row": "k", "a_column": 1, "b_row": "n", "b_column": 1},
        "align": {"a": 16, "b": 16},
        "where": ["n % 16 == 0", "k % 16 == 0"],
    }
    artifact = build(kernels.matmul, **MATMUL | fields, arch="sm_80", constants={"TILE": 64, "DEPTH": 32}).find(
        "k", 1, "cuda"
    )
    assert (b"cp.async" in bytes(artifact.payload), artifact.record["where"]) == (True, fields["where"])


def test_a_transposed_sample_is_refused(build):
    kinds = "*fp16 *fp16 *fp32 i32 i32 i32 i32 constexpr constexpr i32 constexpr constexpr"
    with refused("invalid_artifact", "stride(b, 0) was 1, so the sample was transposed"):
        build(specialised(kernels.matmul, kinds, {"a_column": 1, "b_row": 1, "TILE": 64, "DEPTH": 32}), **MATMUL)


def test_constexprs_may_stand_in_shapes(build):
    args = ["x: in f32[BLOCK]", "y: inout f32[ceil_div(n, BLOCK) * BLOCK]", *SAXPY["args"][2:]]
    record = build(kernels.saxpy, **SAXPY | {"args": args}, arch="sm_80").find("k", 1, "cuda").record
    assert record["args"][:2] == ["x: in f32[256]", "y: inout f32[ceil_div(n, 256) * 256]"]


def test_an_argument_that_was_one_must_stay_one(build):
    compiled = specialised(kernels.saxpy, "*fp32 *fp32 constexpr fp32 constexpr", {"n": 1, "BLOCK": 64})
    artifact = build(compiled, **SAXPY).find("k", 1, "cuda")
    assert artifact.geometry(n=1).grid == (1, 1, 1)
    with refused("argument_mismatch", "n == 1 does not hold"):
        artifact.geometry(n=2)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {"args": ["x: in f16[n]", *SAXPY["args"][1:]]},
            "parameter x_ptr: it is compiled for f32, but args has x: in f16",
        ),
        ({"args": [*SAXPY["args"][:3], "a: f64"]}, "parameter a: it is compiled as f32, but args has a: f64"),
        ({"args": [*SAXPY["args"][:3], "a: i32"]}, "it is compiled as f32"),
        ({"args": SAXPY["args"][:3]}, "parameter a: it needs an argument"),
        ({"args": ["x: in f32[n]?", *SAXPY["args"][1:]]}, "x cannot be optional"),
        ({"args": [*SAXPY["args"], "z: in f32[n]"]}, "no parameter gets z"),
        ({"params": {}}, "args has no buffer 'x_ptr'"),
        ({"params": {"x_pointer": "x"}}, "did you mean 'x_ptr'"),
        ({"block": [64]}, "block comes from Triton"),
        ({"arch": "sm_90"}, "this is compiled"),
        ({"wher": []}, "did you mean 'where'"),
        ({"align": {"x": "16"}}, "align"),
        ({"grid": ["ceil_div(n, BLOK)"]}, "BLOK"),
    ],
)
def test_a_contract_that_differs_from_the_compiled_kernel_is_refused(build, changes, phrase):
    compiled = specialised(kernels.saxpy, "*fp32 *fp32 i32 fp32 constexpr", {"BLOCK": 64}, ["x_ptr"])
    with refused("invalid_artifact", phrase):
        build(compiled, **SAXPY | changes)


@pytest.mark.parametrize(
    ("name", "fields", "phrase"),
    [
        ("saxpy", {**SAXPY, "arch": None}, "needs an arch"),
        ("saxpy", {**SAXPY, "constants": {"BLOCK": 100}}, "power of 2"),
        ("saxpy", {**SAXPY, "constants": {"BLOK": 64}}, "did you mean 'BLOCK'"),
        ("saxpy", {**SAXPY, "options": {"num_warp": 2}}, "did you mean 'num_warps'"),
        ("saxpy", {**SAXPY, "options": {"launch_cooperative_grid": True}}, "a cooperative launch"),
        ("saxpy", {**SAXPY, "params": {}}, "x_ptr"),
        ("saxpy", {**SAXPY, "constants": {"a": 2.0}}, "it is compiled in as 2.0"),
        ("softmax", SOFTMAX, "BLOCK is a constexpr, and needs a value"),
        ("saxpy", {**SAXPY, "args": ["x: in f32[n]", "y: in f32[n]", "a: f32"]}, "y: in f32[n], but the kernel writes"),
        ("total", {**TOTAL, "args": ["x: in f32[n]", "y: out f32[1]"]}, "make it zeroed or inout"),
        ("saxpy", {**SAXPY, "arch": 90}, "such as sm_80"),
        ("saxpy", {**SAXPY, "options": {"num_warps": 64}}, "64 warps"),
        ("saxpy", {**SAXPY, "params": ["x"]}, "expected a dict"),
        ("tuned_saxpy", SAXPY, "pass what a launch returned"),
        ("described", {"args": ["x: inout f32[n, 16]"], "grid": [1]}, "global scratch memory"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(build, name, fields, phrase):
    with refused("invalid_artifact", "k.v1: ", phrase):
        build(getattr(kernels, name), **{"arch": "sm_90"} | fields)


@needs_gpu
def test_a_launched_kernel_runs_on_a_side_stream_and_keeps_its_assumptions(build, torch):
    x, y = torch.arange(4096.0, device="cuda"), torch.zeros(4096, device="cuda")
    launched = kernels.tuned_saxpy[lambda meta: (triton.cdiv(4096, meta["BLOCK"]),)](x, y.clone(), 4096, 2.0)
    saxpy = build(launched, **SAXPY).kernel("k", backend="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        saxpy(x, y, a=3)
        assert torch.equal(y, 3 * x)
    with refused("argument_mismatch", "n % 16 == 0 does not hold"):
        saxpy(x[:100], y[:100], a=1)
    with refused("argument_mismatch", "x must be aligned to 16 bytes"):
        saxpy(x[1:17], y[:16], a=1)


@needs_gpu
def test_rows_may_be_strided_and_a_constexpr_bounds_them(build, torch):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    registry = build(kernels.softmax, **SOFTMAX, arch=arch, constants={"BLOCK": 1024, "bias": None})
    softmax, x = registry.kernel("k", backend="cuda"), torch.randn(7, 2000, device="cuda")
    for negate in (False, True):
        torch.testing.assert_close(softmax(x[:, 3:1000], negate=negate), (1 - 2 * negate) * x[:, 3:1000].softmax(1))
    with refused("argument_mismatch", "n <= 1024 does not hold"):
        softmax(x, negate=False)


@needs_gpu
def test_fixed_values_shared_strides_and_atomics(build, registry, torch):
    arch, x = registry.on("cuda").device.arch, torch.arange(200.0, device="cuda").reshape(5, 40)
    shift = build(kernels.shift_rows, **SHIFT, arch=arch).kernel("k", backend="cuda")
    assert torch.equal(shift(x), x + 0.5)
    with refused("argument_mismatch", "x is not contiguous"):
        shift(x[:, :3])
    total = build(kernels.total, **TOTAL, arch=arch).kernel("k", backend="cuda")
    assert total(x.reshape(-1), torch.ones(1, device="cuda")).item() == 19_900


@needs_gpu
@pytest.mark.parametrize("clusters", [1, 2])
def test_a_matmul_with_much_shared_memory_matches_triton_itself(build, torch, clusters):
    if clusters > 1 and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")
    a, b = (torch.randn(shape, device="cuda").half() for shape in ((384, 512), (512, 256)))
    expected = torch.empty(384, 256, device="cuda")
    launched = kernels.matmul[3, 2](a, b, expected, 384, 256, 512, *a.stride(), *b.stride(), 128, 64, num_ctas=clusters)
    assert launched.metadata.shared > 49_152
    matmul = build(launched, **MATMUL).kernel("k", backend="cuda")
    assert torch.equal(matmul(a, b), expected)
    assert torch.equal(matmul(a[:128], b), expected[:128])
    torch.testing.assert_close(expected, a.float() @ b.float(), atol=1e-2, rtol=1e-3)
    with refused("argument_mismatch", "b is not contiguous"):
        matmul(a, b.T.contiguous().T)


@needs_gpu
@pytest.mark.parametrize("format", ["cuda_cubin", "cuda_ptx"])
def test_it_runs_where_triton_is_not_installed(tmp_path, registry, format):
    kernel = kerndex.from_triton(kernels.saxpy, target="k", version=1, **SAXPY, arch=registry.on("cuda").device.arch)
    kerndex.build(kernel, tmp_path / "k.kdx", formats=[format])
    np.save(tmp_path / "x.npy", np.arange(1001, dtype=np.float32))
    script = "import sys; sys.modules.update(triton=None, torch=None); from kerndex.cli.main import main; main()"
    words = ["run", "k.kdx", "k", "--backend", "cuda", "x=x.npy", "y=x.npy", "a=2", "-o", "y.npy"]
    subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 3 * np.arange(1001))
