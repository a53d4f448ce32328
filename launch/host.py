"""Host memory as a backend's own."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from kerndex.formats.devices import Device
from kerndex.formats.errors import LimitExceeded
from kerndex.formats.variant import MAX_ALIGNMENT
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.backend import Allocator, Clear, Replay, Stream, Work

_HUGE_PAGE = 1 << 21

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p


class _Heap:
    def allocate(self, size: int) -> int:
        huge = size >= 2 * _HUGE_PAGE
        alignment = _HUGE_PAGE if huge else MAX_ALIGNMENT
        address: int | None = _libc.aligned_alloc(ctypes.c_size_t(alignment), ctypes.c_size_t(size))
        if not address:
            raise LimitExceeded(f"there is no memory for {size} bytes")
        if huge:
            _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        return address

    def release(self, address: int, size: int) -> None:
        _libc.free(ctypes.c_void_p(address))


class Host:
    """All of a backend whose buffers are in host memory, but for loading."""

    place = arrays.HOST

    def __init__(self, device: Device) -> None:
        self.device = device
        self.memory: Allocator = _Heap()
        self.host_memory: Allocator = self.memory

    def stream(self, owners: Mapping[str, Callable[[int], Stream]]) -> Stream:
        return int

    def upload(self, address: int, array: HostArray, stream: int) -> None:
        np.copyto(arrays.view_memory(address, array.dtype, array.shape), array)

    def download(self, array: HostArray, address: int, stream: int) -> None:
        np.copyto(array, arrays.view_memory(address, array.dtype, array.shape))

    def clear(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)

    def record(self, work: Sequence[Work]) -> Replay:
        calls = [
            (self.clear, (*each, 0)) if isinstance(each, Clear) else each.launcher.freeze(each.operands)[:2]
            for each in work
        ]

        def replay(stream: int) -> None:
            for start, arguments in calls:
                start(*arguments)

        return replay

    def queue(self, stream: int) -> Hashable:
        return 0

    def synchronize(self, stream: int | None = None) -> None:
        pass

    def current(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()
