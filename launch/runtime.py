"""One backend with its pools and module cache. A process has one of these for each device that it uses."""

import threading
from typing import NamedTuple

from kerndex.formats.keys import split_backend
from kerndex.launch.backend import Backend
from kerndex.launch.machine import import_backend
from kerndex.launch.modules import ModuleCache
from kerndex.launch.pool import BufferPool


class Runtime(NamedTuple):
    backend: Backend
    pool: BufferPool
    host_pool: BufferPool
    modules: ModuleCache


_runtimes: dict[tuple[str, int], Runtime] = {}
_lock = threading.Lock()


def runtime(name: str) -> Runtime:
    """The runtime for "cpu", "cuda" or "cuda:N". This is the first point at which a device is touched."""
    key = kind, index = split_backend(name)
    with _lock:
        if key not in _runtimes:
            backend: Backend = import_backend(kind).open_backend(index)
            pool = BufferPool(backend.memory, backend.synchronize)
            same = backend.host_memory is backend.memory
            host_pool = pool if same else BufferPool(backend.host_memory, backend.synchronize)
            _runtimes[key] = Runtime(backend, pool, host_pool, ModuleCache(backend.load))
        return _runtimes[key]
