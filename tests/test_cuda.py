"""What only a GPU has: its limits, its variants, its streams and its contexts."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import built, floats, needs_gpu, ptx_writing, refused, write

import kerndex

pytestmark = [needs_gpu, pytest.mark.parametrize("backend", ["cuda"], indirect=True)]


@pytest.fixture
def here(registry, backend):
    return registry.on(backend)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_dynamic_shared_memory_goes_up_to_the_devices_limit(session):
    kernel = session.kernel("test.shared_bytes")
    for size in (49_152, 100_000, 4):
        assert kernel(size=size)[0] == size + 16
    with refused("limit_exceeded", "1000000 bytes of dynamic shared memory"):
        kernel(size=1_000_000)


def test_a_grid_or_block_past_the_limit_is_refused(session):
    blocks = session.kernel("test.blocks")
    with refused("limit_exceeded", "grid z is 65536", "65535"):
        blocks(x=1, y=1, z=65_536, threads=1)
    with refused("limit_exceeded", "block x is 1025", "1024"):
        blocks(x=1, y=1, z=1, threads=1025)


def test_clusters(session, here):
    if "clusters" not in here.device.features:
        pytest.skip("this GPU has no clusters")
    assert session.kernel("test.cluster_size")(n=4)[0] == 2
    with refused("argument_mismatch", "not a multiple of the cluster"):
        session.kernel("test.cluster_size")(n=3)


def test_parameters_of_another_width_are_refused_at_load_too(registry, here, tmp_path):
    known = registry.find("test.crash", 1, "cuda_ptx")
    forged = write(tmp_path / "k.kdx", (known.payload, {**known.record, "args": ["y: inout i32[1]", "where: u32"]}))
    with refused("invalid_artifact", "[8, 8]", "[8, 4]"):
        forged.kernel("test.crash", backend="cuda")


def test_a_fitting_cubin_comes_before_ptx(session, here):
    has_cubin = here.device.arch[:-1] in ("sm_8", "sm_9")
    assert session.kernel("demo.saxpy").variant.key.format == ("cuda_cubin" if has_cubin else "cuda_ptx")


def test_ptx_newer_than_the_driver_gives_way_or_is_named_with_both_versions(here, tmp_path):
    newest = here.device.newest_ptx
    too_new = f"{newest.major}.{newest.minor + 1}"
    newer, plain = (
        {"payload": ptx_writing(n, **kind)}
        for n, kind in ((1, {"version": too_new, "arch": here.device.arch}), (2, {}))
    )
    with refused("unavailable", f"is PTX {too_new}, but the driver reads up to {newest}"):
        built(tmp_path, newer).kernel("k", backend="cuda")
    assert built(tmp_path, newer, plain).kernel("k", backend="cuda")()[0] == 2
    assert built(tmp_path, {"payload": ptx_writing(3, version=str(newest))}).kernel("k", backend="cuda")()[0] == 3
    # The driver itself agrees on where the limit lies.
    with refused("unavailable", "does not load", "UNSUPPORTED_PTX_VERSION"):
        write(tmp_path / "raw.kdx", (newer["payload"], {"args": ["y: out i32[1]"]})).kernel("k", backend="cuda")


def test_ptx_loads_however_it_ends_and_whatever_follows_it(here, tmp_path):
    # Padded to the file's alignment, so that the next payload starts right after its last byte.
    unended = ptx_writing(1).rstrip().rjust(4096)
    forms = [
        unended,
        ptx_writing(2) + b"\0",
        ptx_writing(3).replace(b"\n", b"\r\n"),
        "\ufeff// é\n".encode() + ptx_writing(4),
    ]
    builds = [{"format": "cuda_ptx", "entry": "k", "payload": form} for form in forms]
    builds.insert(1, {**builds[0], "arch": "sm_80", "payload": ptx_writing(9, arch="sm_80")})
    kernels = [{"target": f"k{i}", "version": 1, "args": ["y: out i32[1]"], "build": [b]} for i, b in enumerate(builds)]
    kerndex.build(kernels, tmp_path / "k.kdx")
    assert [kerndex.open(tmp_path / "k.kdx").kernel(f"k{i}", backend="cuda")()[0] for i in range(5)] == [1, 9, 2, 3, 4]


@pytest.mark.parametrize("format", ["cuda_ptx", "cuda_cubin"])
def test_cxx_kernels_and_their_own_clusters_launch(here, tmp_path, format):
    if "clusters" not in here.device.features:
        pytest.skip("this GPU has no clusters")
    (tmp_path / "k.cu").write_text(
        "namespace a { template <int N> __global__ void __cluster_dims__(2, 1, 1) k(int* y, int n) {"
        " *y = N * n * __clusterSizeInBlocks(); }\ntemplate __global__ void k<5>(int*, int); }"
    )
    build = {"format": format, "source": tmp_path / "k.cu", "arch": here.device.arch, "entry": "k<5>"}
    kernel = built(tmp_path, build, args=["y: out i32[1]", "n: u32"], grid=["n"]).kernel("k", backend="cuda")
    assert kernel(n=4)[0] == 40
    with refused("argument_mismatch", "not a multiple of the cluster"):
        kernel(n=3)


def test_ptx_that_the_driver_refuses_gives_way_to_the_next(registry, here, tmp_path):
    known = registry.find("test.write", 1, "cuda_ptx")
    ptx = bytes(known.payload)
    newer = (ptx.replace(b"ret;", b"nonsense;"), {**known.record, "arch": here.device.arch})
    with refused("unavailable", "does not load", "nonsense"):
        write(tmp_path / "new.kdx", newer).kernel("test.write", backend="cuda")
    assert write(tmp_path / "both.kdx", newer, (ptx, known.record)).kernel("test.write", backend="cuda")()[0] == 1


def test_torch_tensors_pass_without_a_copy(here, torch):
    x, y = torch.arange(1000.0, device="cuda"), torch.ones(1000, device="cuda")
    before = here.pool.stats()
    assert here.kernel("demo.saxpy")(x=x, y=y, a=2.0) is y
    assert torch.equal(y, 1 + 2 * x)
    halves = x.reshape(10, 100).to(torch.bfloat16)
    assert torch.equal(here.kernel("test.copy_bf16")(halves), halves)
    assert here.kernel("test.row_sums")(x.reshape(10, 100)[:, :3])[1].item() == 100
    assert here.pool.stats()[:2] == before[:2]


def test_device_arrays_that_cannot_be_used_in_place_are_refused(registry, here, torch):
    scale, x = here.kernel("test.scale"), torch.ones(8, device="cuda")
    with refused("argument_mismatch", "x is not contiguous"):
        scale(x[::2], a=1)
    with refused("argument_mismatch", "y is not contiguous"):
        scale(x[:4], torch.ones(8, device="cuda")[::2], a=1)
    square, other = torch.ones(3, 3, device="cuda"), torch.ones(3, 3, device="cuda")
    for name, pair in (("x", (square.T, other)), ("y", (square, other.T))):
        with refused("argument_mismatch", f"{name} is not contiguous"):
            here.kernel("test.copy_f32")(*pair)
    with refused("argument_mismatch", "x and y overlap"):
        scale(x[:4], x[2:6], a=1)
    with refused("argument_mismatch", "x is on cuda:0, but the kernel runs on cpu"):
        registry.kernel("test.scale", backend="cpu")(x, a=1)
    again = scale.bind(x, a=1)
    x.resize_(1 << 20)
    with refused("argument_mismatch", "x has moved"):
        again()


def test_launches_follow_torchs_current_stream(here, torch):
    scale, x, y = here.kernel("test.scale"), torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda")
    first, second = here.zeros(8, "f32"), here.zeros(8, "f32")
    again = scale.bind(x, y, a=5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        again()
        scale(y, first, a=2)
        scale(first, second, a=3)
        assert_array_equal(scale(x, floats(*[0] * 8), a=7), [7] * 8)
    assert_array_equal(second, [30] * 8)


def test_calls_can_be_captured_in_a_graph(here, torch):
    saxpy, total = here.kernel("demo.saxpy"), here.kernel("demo.sum")
    x, y = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    again = saxpy.bind(x, y, a=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        saxpy(x, y, a=2)
        again()
        result = total(y)
    assert not y.any()
    for expected in (3000, 9000):
        graph.replay()
        assert result.item() == expected
        x += 1


def test_launches_follow_cupys_current_stream(here, cupy, torch):
    slow, x = here.kernel("test.spin"), cupy.zeros(1, np.int32)
    with cupy.cuda.Stream(non_blocking=True):
        slow(x, 200_000)
        assert x.get()[0] == 200_000
        assert isinstance(here.kernel("test.scale")(cupy.ones(2, np.float32), a=1), cupy.ndarray)
        with refused("argument_mismatch", "different streams"):
            here.kernel("test.scale")(cupy.ones(2, np.float32), torch.ones(2, device="cuda"), a=1)


def test_the_callers_context_is_left_as_it_was(here):
    from cuda.bindings import driver

    scale, x = here.kernel("test.scale"), here.put(floats(1, 2))

    def launch_under(own_context):
        context = driver.cuCtxCreate(None, 0, 0)[1] if own_context else None
        result = scale(x, here.zeros(2, "f32"), a=2).numpy().tolist()
        unchanged = int(driver.cuCtxGetCurrent()[1]) == int(context or 0)
        if own_context:
            driver.cuCtxDestroy(context)
        return result, unchanged

    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(launch_under, [False, True])) == [([2, 4], True)] * 2


def test_looking_up_leaves_cuda_alone_so_a_forked_child_can_use_it(registry_path, server, backend):
    script = """if True:
        import os, sys, kerndex
        registry = kerndex.open(sys.argv[1])
        assert list(registry.keys()) and registry.find("demo.saxpy", 1, "cuda").payload
        assert registry.choose("demo.saxpy", device="sm_90") and "libcuda" not in open("/proc/self/maps").read()
        if not os.fork():
            os._exit(int(registry.kernel("test.write", backend="cuda")()[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]), registry.kernel("test.write", backend="cuda")()[0])
        # With CUDA in use here, a worker is still a fresh process.
        print(kerndex.connect(sys.argv[2], backend="cuda").kernel("test.write")()[0])
    """
    assert subprocess.check_output([sys.executable, "-c", script, registry_path, server.url]) == b"2 2\n2\n"
