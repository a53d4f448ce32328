"""What a worker is given, and what it gives up before it loads a kernel. docs/security.md states the result."""

import ctypes
import glob
import importlib.util
import os
import struct
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kerndex.formats.errors import Overloaded, Unavailable
from kerndex.launch import plugins
from kerndex.service.worker import landlock, seccomp

_VARIABLES = """
    HOME TZ LANG LC_ALL LC_CTYPE LD_LIBRARY_PATH
    PYTHONHOME PYTHONPATH PYTHONUSERBASE PYTHONNOUSERSITE PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_MODULE_LOADING OMP_NUM_THREADS OMP_PROC_BIND OMP_PLACES OMP_STACKSIZE
"""
_SYSTEM = """
    /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /etc/ld.so.cache /dev/zero /dev/urandom /dev/random
    /proc/self /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu /sys/devices/system/node
"""
_FOR_CUDA = "/sys /proc/driver/nvidia /proc/devices /proc/modules /proc/sys/vm /proc/sys/kernel/osrelease"
_ONE_THREAD = "OPENBLAS_NUM_THREADS"
"""numpy starts threads as it is imported, unless this is 1, and Landlock would not bind those."""
_AFTERWARDS = f"{_ONE_THREAD}_AFTERWARDS"

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITIES_V3, _CAP_DAC_READ_SEARCH = 0x20080522, 1 << 2


def environment(passed: Iterable[str]) -> dict[str, str]:
    """A worker's. Anything else in the server's may be a secret."""
    chosen = {name: os.environ[name] for name in (*_VARIABLES.split(), *passed) if name in os.environ}
    # One worker could plant code for another in the driver's cache of compiled PTX.
    return {"CUDA_CACHE_DISABLE": "1", **chosen, _ONE_THREAD: "1", _AFTERWARDS: chosen.get(_ONE_THREAD, "")}


def settle_environment() -> None:
    """In a worker, once numpy is imported: a kernel's own OpenBLAS may have threads."""
    del os.environ[_ONE_THREAD]
    if wanted := os.environ.pop(_AFTERWARDS):
        os.environ[_ONE_THREAD] = wanted


@contextmanager
def confining(kind: str, readable: Iterable[str]) -> Iterator[None]:
    """Import the backend before, since nothing can be found on sys.path afterwards; and open it inside.

    Files are given up first, since Landlock binds only threads that start later; system calls last, since the CUDA
    driver needs more of them to start than to run.
    """
    python = _python_folders(kind)
    allowed = dict.fromkeys([*_SYSTEM.split(), *python, *_library_path(), *readable], landlock.READ)
    _find_now_and_load_later("ml_dtypes")
    allowed["/dev/null"] = landlock.WRITE
    if kind == "cuda":
        allowed |= dict.fromkeys([*_FOR_CUDA.split(), *_driver_folders()], landlock.READ)
        # The driver names its threads, and fails if it cannot.
        allowed |= dict.fromkeys([*glob.glob("/dev/nvidia*"), "/dev/dxg", "/proc/self/task"], landlock.WRITE)
    with _or_refuse():
        if len(os.listdir("/proc/self/task")) > 1:
            raise Unavailable("something that Python imported has started a thread")
        _drop_privileges([folder for folder in python if os.path.exists(folder)])
        landlock.restrict(allowed)
    yield
    with _or_refuse():
        seccomp.restrict(with_devices=kind == "cuda")


@contextmanager
def _or_refuse() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        # Not `unavailable`, which would say that the machine lacks this backend, and leave the server ready.
        raise Overloaded(f"it cannot be confined: {error}. `kerndex serve --unconfined` does without") from None


def _drop_privileges(needed: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    header, held = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_V3, 0)), (ctypes.c_uint32 * 6)()
    libc.capget(header, held)

    def keep(effective: int, permitted: int) -> None:
        if libc.capset(header, struct.pack("=6I", effective, permitted, 0, 0, 0, 0)):
            raise Unavailable(f"capabilities cannot be dropped: {os.strerror(ctypes.get_errno())}")

    # root keeps one only if its Python lies in another user's private folder. Landlock binds that too.
    keep(0, reading := held[0] & _CAP_DAC_READ_SEARCH)
    kept = 0 if all(_can_list(folder) for folder in needed) else reading
    keep(kept, kept)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _can_list(folder: str) -> bool:
    """access() would answer by the permitted capabilities."""
    with suppress(OSError), os.scandir(folder):
        return True
    return False


def _find_now_and_load_later(name: str) -> None:
    """Loading ml_dtypes takes twice as long as all the rest of a worker's start, and few need it."""
    spec = importlib.util.find_spec(name)
    if spec and spec.loader and name not in sys.modules:
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _python_folders(kind: str) -> list[str]:
    """Those whose modules are imported when first used; and the libraries of a Python that brings its own."""
    own = [sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, "lib")]
    specs = filter(None, map(importlib.util.find_spec, ("numpy", "ml_dtypes", "cuda", *plugins.packages(kind))))
    return [*own, *(folder for spec in specs for folder in spec.submodule_search_locations or ())]


def _library_path() -> list[str]:
    return [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if os.path.isabs(folder)]


def _driver_folders() -> set[str]:
    """The driver loads its PTX compiler later, from beside itself."""
    with suppress(RuntimeError):
        sys.modules["cuda.bindings.driver"].cuDriverGetVersion()
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {os.path.dirname(path) for path in mapped if os.path.basename(path).startswith("libcuda.so")}
