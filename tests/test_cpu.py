import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import floats


def test_the_params_abi_gets_the_array_that_cuda_would(registry):
    packed = registry.kernel("test.packed", backend="cpu")
    again = packed.bind(floats(1, 2), a=4)
    gc.collect()
    assert_array_equal(packed(floats(1, 2, 3), floats(0, 0, 0), a=2), [2, 4, 6])
    assert_array_equal(again(), [4, 8])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is one core")
def test_a_slow_grid_is_split_over_the_cores(registry):
    threads = registry.kernel("test.threads", backend="cpu")
    for _ in range(2):
        ids = threads(n=64, microseconds=2000)
        assert ids.all()
        assert len(set(ids)) > 1


def test_a_quick_grid_stays_on_the_calling_thread(registry):
    threads = registry.kernel("test.threads", backend="cpu")
    assert any(set(threads(n=8, microseconds=0)) == {threading.get_native_id()} for _ in range(20))


def test_an_array_is_used_where_it_lies_when_its_strides_are_passed(registry):
    row_sums, wide = registry.kernel("test.row_sums", backend="cpu"), np.ones((4, 10), np.float32)
    assert [row_sums(x)[1][0] for x in (wide[:, :3], wide[::2], wide[:, ::2])] == [10, 20, 5]


def test_looking_up_loads_neither_numpy_nor_cuda(registry_path):
    script = """if True:
        import sys, kerndex
        registry = kerndex.open(sys.argv[1])
        assert registry.find("demo.saxpy").geometry(n=1000).grid == (4, 1, 1) and list(registry.keys())
        print(*sorted({"numpy", "cuda", "pydantic", "fastapi"} & sys.modules.keys()))
    """
    assert subprocess.check_output([sys.executable, "-c", script, registry_path]).strip() == b""


def test_a_forked_child_launches_on_its_own(registry_path, server):
    script = """if True:
        import os, sys, kerndex
        sessions = [kerndex.open(sys.argv[1]).on("cpu"), kerndex.connect(sys.argv[2], backend="cpu")]
        kernels = [session.kernel("test.threads") for session in sessions]
        def launch():
            return [set(kernel(n=8, microseconds=1000)) | set(kernel(n=1, microseconds=0)) for kernel in kernels]
        before = launch()
        if not os.fork():
            os._exit(0 if all(a.isdisjoint(b) for a, b in zip(before, launch())) else 1)
        print(os.wait()[1], all(a & b for a, b in zip(before, launch())))
    """
    assert subprocess.check_output([sys.executable, "-c", script, registry_path, server.url], timeout=60) == b"0 True\n"


def test_a_range_entry_gets_every_item_once(registry):
    ranged = registry.kernel("test.ranged", backend="cpu")
    for n in (1, 7, 8, 3_000_001, 3_000_001):
        assert {*ranged(n=n)} == {n}
