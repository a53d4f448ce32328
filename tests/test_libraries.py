"""Each library's arrays, in each dtype, are used where they lie."""

import numpy as np
import pytest
from support import needs_gpu, refused

import kerndex
from kerndex.formats.dtypes import DTYPES
from kerndex.launch.arrays import address_of, numpy_dtype

BYTES = np.arange(48, dtype=np.uint8).reshape(2, 24)


class Numpy:
    backend = "cpu"

    def make(self, data, dtype):
        return data.copy().view(numpy_dtype(dtype))

    def read(self, array):
        return array.view(np.uint8)


class Torch:
    def __init__(self, backend):
        self.backend, self.torch = backend, pytest.importorskip("torch")

    def make(self, data, dtype):
        return self.torch.tensor(data, device=self.backend).view(getattr(self.torch, dtype.long_name))

    def read(self, array):
        return array.view(self.torch.uint8).cpu().numpy()


class Cupy:
    backend = "cuda"

    def __init__(self):
        self.cupy = pytest.importorskip("cupy")

    def make(self, data, dtype):
        return self.cupy.asarray(data).view(numpy_dtype(dtype))

    def read(self, array):
        return array.view(np.uint8).get()


@pytest.fixture(
    params=[
        pytest.param(Numpy, id="numpy"),
        pytest.param(lambda: Torch("cpu"), id="torch-cpu"),
        pytest.param(lambda: Torch("cuda"), id="torch-cuda", marks=needs_gpu),
        pytest.param(Cupy, id="cupy", marks=needs_gpu),
    ]
)
def library(request):
    return request.param()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_every_dtype_passes_without_a_copy_and_no_other_does(registry, library, dtype):
    here, data = registry.on(library.backend), BYTES % 2 if dtype.name == "bool" else BYTES
    copy, x, y = here.kernel(f"test.copy_{dtype}"), library.make(data, dtype), library.make(0 * data, dtype)
    before = here.pool.stats()
    assert copy(x, y) is y
    made = copy(x)
    assert (type(made), made.dtype) == (type(x), x.dtype)
    assert library.read(y).tolist() == library.read(made).tolist() == data.tolist()
    assert here.pool.stats()[:2] == before[:2]
    for other in DTYPES.values():
        if other != dtype and other.size == dtype.size:
            with refused("argument_mismatch", f"x holds {other.long_name}, but is declared {dtype}"):
                copy(library.make(data, other), y)


def test_the_kernel_gets_the_arrays_own_address(registry, library):
    x = library.make(BYTES, DTYPES["u8"])[1, 3:]
    seen = library.read(registry.kernel("test.where", backend=library.backend)(x)).view(np.uint64)[0]
    interface = getattr(x, "__array_interface__", None) or getattr(x, "__cuda_array_interface__", None)
    assert seen == address_of(x) == (interface["data"][0] if interface else x.data_ptr())


def test_an_output_that_overlaps_or_lies_elsewhere_is_refused(registry, server, library):
    scale, x = registry.kernel("test.scale", backend=library.backend), library.make(BYTES, DTYPES["f32"]).reshape(-1)
    with refused("argument_mismatch", "x and y overlap"):
        scale(x[:6], x[5:11], a=1)
    scale(x[:6], x[6:], a=1)
    assert library.read(x[6:]).tolist() == BYTES[0].tolist()
    if library.backend == "cuda":
        with refused("argument_mismatch", "x is on cuda:0, but the kernel runs on cpu"):
            registry.kernel("test.scale", backend="cpu")(x, a=1)
        with kerndex.connect(server.url, backend="cuda") as remote, refused("argument_mismatch", "x is on cuda:0"):
            remote.kernel("test.scale")(x, a=1)


def test_an_empty_optional_array_is_not_taken_for_an_omitted_one(registry, library):
    is_given = registry.kernel("test.is_given", backend=library.backend)
    empty = library.make(BYTES, DTYPES["f32"]).reshape(-1)[:0] * 1
    assert (is_given(empty)[0].item() != 0, is_given()[0]) == (True, 0)
