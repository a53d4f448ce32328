"""The CPU backend: shared libraries, loaded from memory and called through ctypes."""

import contextlib
import ctypes
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from kerndex.formats.errors import InvalidArtifact, LimitExceeded, Unavailable
from kerndex.formats.payloads.symbols import without_unique_symbols
from kerndex.formats.variant import MAX_ALIGNMENT, Variant
from kerndex.launch import arrays, machine
from kerndex.launch.arrays import HostArray
from kerndex.launch.backend import Allocator, Backend, Clear, Entry, Module, Replay, Stream, Work
from kerndex.launch.cpu_entry import CpuEntry

_OPENMP = (b"libgomp.so.1", b"libomp.so", b"libomp.so.5")
_HUGE_PAGE = 1 << 21

_libc, _libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
_libc.aligned_alloc.restype = ctypes.c_void_p
_loads = itertools.count(1)


def open_backend(index: int) -> Backend:
    return _Cpu()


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


class _Cpu:
    place = arrays.HOST

    def __init__(self) -> None:
        self.device = machine.cpu()
        self.memory: Allocator = _Heap()
        self.host_memory: Allocator = self.memory

    def load(self, payload: memoryview) -> Module:
        return _Library(payload, self.device.units)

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


class _Library:
    def __init__(self, payload: memoryview, units: int) -> None:
        self._units = units
        with open(os.memfd_create("kerndex"), "wb") as file:
            file.write(without_unique_symbols(payload))
            file.flush()
            # The loader knows libraries by path, and would answer a reused descriptor number with the
            # earlier library. So each load spells the folder in a way of its own: its number in "./" and "/".
            detour = f"{next(_loads):b}".replace("1", "./").replace("0", "/")
            path = f"/proc/self/fd/{detour}{file.fileno()}"
            # A library linked with -ffast-math turns on flush-to-zero as it loads, for all code on this thread.
            environment = ctypes.create_string_buffer(64)
            _libm.fegetenv(environment)
            try:
                self._library = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
            except OSError as error:
                raise Unavailable(f"does not load: {str(error).replace(path, 'the payload')}") from None
            finally:
                _libm.fesetenv(environment)
        # OpenMP's threads outlive a launch, so its runtime must not be unloaded with the last kernel.
        for name in _OPENMP:
            _libc.dlopen(name, os.RTLD_NOW | os.RTLD_NOLOAD | os.RTLD_NODELETE)
        weakref.finalize(self, _libc.dlclose, ctypes.c_void_p(self._library._handle)).atexit = False

    def entry(self, variant: Variant) -> Entry:
        try:
            address = ctypes.cast(self._library[variant.entry], ctypes.c_void_p).value
        except AttributeError:
            raise InvalidArtifact(f"the payload exports no {variant.entry}") from None
        return CpuEntry(self, address or 0, variant, self._units)
