"""What kerndex needs to know of numpy, torch and CuPy arrays, none of which but numpy it imports."""

import ctypes
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kerndex.formats.contract import Shape
from kerndex.formats.dtypes import BY_LONG_NAME, DType, Scalar
from kerndex.formats.errors import ArgumentMismatch, LimitExceeded

HostArray: TypeAlias = NDArray[Any]
HOST = "cpu"


class Layout(NamedTuple):
    """All there is to know of an array but its address."""

    library: "Library"
    place: Hashable
    dtype: DType | str
    """Text if kerndex has no such type."""
    shape: Shape
    strides: Shape
    """In bytes."""
    writable: bool = True

    @property
    def is_host_array(self) -> bool:
        """Whether it may be copied to a device. A Buffer never is, even on the CPU."""
        return self.place == HOST and self.library in (NUMPY, TORCH)


class Recogniser(NamedTuple):
    """A library's own, quicker way to tell that a call's arrays are laid out as some earlier ones were."""

    matches: Callable[..., bool]
    """Takes all the arrays, which may be anything."""
    address: Callable[[Any], int]


class Library:
    """One kind of array. The base class stands for whatever is not an array."""

    name = ""

    @staticmethod
    def read(value: Any) -> tuple[int, Hashable]:
        """The address, and a form that is equal only for arrays of equal layout. It runs at every launch.

        A form starts with the array's place, in a type of the library's own, so that two libraries' forms
        differ before their dtypes are compared.
        """
        return 0, value is None

    def layout(self, value: Any) -> Layout:
        raise ArgumentMismatch(f"it is a {type(value).__name__}, not a numpy, torch or CuPy array or a Buffer")

    def zeros(self, like: Any, dtype: DType, shape: Shape) -> Any:
        """A new array in the same place as `like`."""
        raise NotImplementedError

    def fill(self, value: Any, element: Scalar) -> None:
        value[...] = element

    def stream(self, device: int) -> Callable[[], int]:
        raise NotImplementedError

    def watch(self, value: Any) -> Callable[[], int] | None:
        """A function that gives the address anew, if holding the array does not keep that fixed."""
        return None

    def recogniser(self, values: Sequence[Any]) -> Recogniser | None:
        return None


# `array.ctypes.data` takes longer than all the checks of a launch together. numpy's C ABI, which every
# extension has compiled in, puts the data pointer right after the object's header: read it from there.
_WORDS = memoryview((ctypes.c_uint64 * (1 << 56)).from_address(object.__basicsize__)).cast("B").cast("Q").toreadonly()


class _Numpy(Library):
    name = "numpy"

    @staticmethod
    def read(value: Any) -> tuple[int, Hashable]:
        return _WORDS[id(value) >> 3], (HOST, value.dtype, value.shape, value.strides, value.flags.writeable)

    def layout(self, value: Any) -> Layout:
        return Layout(self, HOST, _from_numpy(value.dtype), value.shape, value.strides, value.flags.writeable)

    def zeros(self, like: Any, dtype: DType, shape: Shape) -> Any:
        return host_zeros(dtype, shape)


class _Torch(Library):
    name = "torch"

    @staticmethod
    def read(value: Any) -> tuple[int, Hashable]:
        try:
            address, strides = value.data_ptr(), value.is_contiguous() or value.stride()
            return address, (value.device, value.dtype, value.shape, strides, value.is_neg(), not address)
        except RuntimeError:
            return 0, False

    def layout(self, value: Any) -> Layout:
        address, form = self.read(value)
        if not form or value.is_neg() or (not address and value.numel() and not value.is_meta):
            raise ArgumentMismatch("it is a sparse, nested, wrapped or lazily negated tensor, not plain memory")
        name = str(value.dtype).removeprefix("torch.")
        strides = tuple(stride * value.element_size() for stride in value.stride())
        place = HOST if value.device.type == HOST else str(value.device)
        return Layout(self, place, BY_LONG_NAME.get(name, name), tuple(value.shape), strides)

    def zeros(self, like: Any, dtype: DType, shape: Shape) -> Any:
        torch = sys.modules["torch"]
        return torch.zeros(shape, dtype=getattr(torch, dtype.long_name), device=like.device)

    def stream(self, device: int) -> Callable[[], int]:
        # What Triton and Inductor call: `torch.cuda.current_stream()` costs as much as a launch.
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device)

    def watch(self, value: Any) -> Callable[[], int] | None:
        address: Callable[[], int] = value.data_ptr
        return address

    def recogniser(self, values: Sequence[Any]) -> Recogniser | None:
        # The guard that torch.compile puts before compiled code. One call compares type, device, dtype, sizes,
        # strides and dispatch keys, in half the time that `read` takes. It is private, so it may be absent.
        torch = sys.modules["torch"]
        try:
            guards = torch._C._dynamo.guards.TensorGuards(*values, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except (AttributeError, TypeError):
            return None
        return Recogniser(guards.check, torch.Tensor.data_ptr)


class _Cupy(Library):
    name = "CuPy"

    @staticmethod
    def read(value: Any) -> tuple[int, Hashable]:
        data = value.data
        return data.ptr, (data.device_id, value.dtype, value.shape, value.strides)

    def layout(self, value: Any) -> Layout:
        return Layout(self, f"cuda:{value.device.id}", _from_numpy(value.dtype), value.shape, value.strides)

    def zeros(self, like: Any, dtype: DType, shape: Shape) -> Any:
        with like.device:  # CuPy makes no f8 arrays, but does view bytes as one.
            return sys.modules["cupy"].zeros(shape, f"u{dtype.size}").view(numpy_dtype(dtype))

    def stream(self, device: int) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: int(current(device).ptr)


NUMPY, TORCH, CUPY = _Numpy(), _Torch(), _Cupy()


def _recognise(kind: type) -> Library:
    if isinstance(own := getattr(kind, "library", None), Library):
        return own
    # A masked array's memory holds values that are not part of it.
    for module, name, library in (
        ("numpy.ma", "MaskedArray", Library()),
        ("numpy", "ndarray", NUMPY),
        ("torch", "Tensor", TORCH),
        ("cupy", "ndarray", CUPY),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return library
    return Library()


_LIBRARIES: dict[type, Library] = {}
READERS: dict[type, Callable[[Any], tuple[int, Hashable]]] = {}
"""`Library.read` for each type met so far."""


def _library_of(value: Any) -> Library:
    if (kind := type(value)) not in _LIBRARIES:
        _LIBRARIES[kind] = _recognise(kind)
        READERS[kind] = _LIBRARIES[kind].read
    return _LIBRARIES[kind]


def read(value: Any) -> tuple[int, Hashable]:
    return _library_of(value).read(value)


def layout_of(value: Any) -> Layout:
    return _library_of(value).layout(value)


def address_of(value: Any) -> int:
    return read(value)[0]


def ambient_library() -> Library | None:
    """The library whose current stream orders a call that brings no device array of its own."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return TORCH
    return CUPY if "cupy" in sys.modules else None


@lru_cache(maxsize=64)
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if hasattr(np, dtype.long_name):
        return np.dtype(dtype.long_name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, dtype.long_name)
    return np.dtype(scalar)


@lru_cache(maxsize=64)
def _from_numpy(dtype: np.dtype[Any]) -> DType | str:
    return BY_LONG_NAME.get(dtype.name, dtype.name) if dtype.isnative else f"big-endian {dtype.name}"


@lru_cache(maxsize=256)
def dense_strides(dtype: DType, shape: Shape) -> Shape:
    return tuple([dtype.size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def size_of(dtype: DType, shape: Shape) -> int:
    return dtype.size * math.prod(shape)


def host_zeros(dtype: DType, shape: Shape) -> HostArray:
    try:
        return np.zeros(shape, numpy_dtype(dtype))
    except (MemoryError, ValueError):
        raise LimitExceeded(f"there is no memory for {dtype}{list(shape)}, {size_of(dtype, shape)} bytes") from None


def view_memory(
    address: int, dtype: np.dtype[Any], shape: Shape, owner: object = None, strides: Shape | None = None
) -> HostArray:
    """An array over host memory, which keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{dtype.itemsize}",
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def as_host(value: Any) -> HostArray:
    """A numpy view of an array in host memory."""
    if type(value) is np.ndarray:
        return value
    layout = layout_of(value)
    if not layout.is_host_array:
        raise ArgumentMismatch(f"it is a {type(value).__name__.lstrip('_')} on {layout.place}, not a host array")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    dtype = known_dtype(layout)
    if 0 in layout.shape:
        return host_zeros(dtype, layout.shape)
    return view_memory(address_of(value), numpy_dtype(dtype), layout.shape, value, layout.strides)


def known_dtype(layout: Layout) -> DType:
    if not isinstance(layout.dtype, DType):
        raise ArgumentMismatch(f"it holds {layout.dtype}, which no kernel can take")
    return layout.dtype


def as_bytes(array: HostArray) -> memoryview:
    """The bytes of a C-contiguous array. bf16 and f8 arrays refuse the buffer protocol, so go through u8."""
    return array.reshape(-1).view(np.uint8).data


def may_share(first: HostArray, second: HostArray) -> bool:
    """Two whose ranges cross may still share no element, as `a[::2]` and `a[1::2]` do."""
    try:
        return np.shares_memory(first, second, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
