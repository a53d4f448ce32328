"""What only a GPU has: its limits, its variants, its streams and its contexts."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import floats, needs_gpu, refused, write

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
    for size in (49_152, 60_000, 4):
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


def test_parameters_of_another_width_are_refused_at_load(session):
    with refused("invalid_artifact", "[8, 8]", "[8, 4]"):
        session.kernel("test.wrong_width")


def test_a_fitting_cubin_comes_before_ptx(session, here):
    has_cubin = here.device.arch[:-1] in ("sm_8", "sm_9")
    assert session.kernel("demo.saxpy").variant.key.format == ("cuda_cubin" if has_cubin else "cuda_ptx")


def test_ptx_that_the_driver_refuses_gives_way_to_the_next(registry, here, tmp_path):
    known = registry.find("test.write", 1, "cuda_ptx")
    ptx = bytes(known.payload)
    newer = (b".version 99.0\n" + ptx[ptx.index(b".target") :], {**known.record, "arch": here.device.arch})
    with refused("unavailable", "does not load", "99.0"):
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
