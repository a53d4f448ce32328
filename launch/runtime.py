"""One backend with its pools and module cache. A process has one of these for each device that it uses."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, cast

from kerndex.formats.errors import Error
from kerndex.formats.keys import split_backend
from kerndex.launch import plugins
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
_lock = threading.RLock()


@cache
def opener(kind: str) -> Callable[[int], Backend]:
    """Imports all that a backend needs, and touches no device."""
    if kind in plugins.BUILT_IN:
        return cast("Callable[[int], Backend]", import_backend(kind).open_backend)
    from kerndex.launch.outside import Adapter

    return partial(Adapter, kind, plugins.load_factory(kind))


def count_devices(kind: str) -> int:
    """At least one, which will say so if it is not there."""
    if kind in plugins.BUILT_IN:
        count = 1
        with suppress(Error):
            count = import_backend(kind, "_driver").count_gpus() if kind == "cuda" else 1
    else:
        count = getattr(plugins.load_factory(kind), "devices", 1)
    return min(max(count, 1), 100) if type(count) is int else 1


def runtime(name: str) -> Runtime:
    """The runtime for a name such as "cpu" or "cuda:1". This is the first point at which a device is touched."""
    key = kind, index = split_backend(name)
    with _lock:
        if key not in _runtimes:
            backend = opener(kind)(index)
            pool = BufferPool(backend.memory, backend.synchronize)
            same = backend.host_memory is backend.memory
            host_pool = pool if same else BufferPool(backend.host_memory, backend.synchronize)
            _runtimes[key] = Runtime(backend, pool, host_pool, ModuleCache(backend.load))
            if kind not in plugins.BUILT_IN:
                atexit.register(_let_go, key)
        return _runtimes[key]


def _let_go(key: tuple[str, int]) -> None:
    """While an outside backend's modules are still whole, since its state may have finalisers that need them."""
    _runtimes.pop(key).modules.clear()
