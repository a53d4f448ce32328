"""The CPU backend: shared libraries, loaded from memory and called through ctypes."""

import ctypes
import itertools
import os
import weakref

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import InvalidArtifact, Unavailable
from kerndex.formats.payloads.symbols import without_unique_symbols
from kerndex.formats.variant import Variant
from kerndex.launch import machine
from kerndex.launch.backend import Backend, Entry, Module
from kerndex.launch.cpu_entry import CpuEntry
from kerndex.launch.host import Host

_OPENMP = (b"libgomp.so.1", b"libomp.so", b"libomp.so.5")

_libc, _libm = ctypes.CDLL(None), ctypes.CDLL("libm.so.6")
_loads = itertools.count(1)


def open_backend(index: int) -> Backend:
    return _Cpu(machine.cpu())


class _Cpu(Host):
    takes_strides = True

    def load(self, artifact: KernelCallArtifact) -> Module:
        return _Library(artifact.payload, self.device.units)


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
