"""Keeps loaded payloads, by digest, so that a kernel is loaded once; and an outside backend's own state."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar, cast

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.launch.backend import Module

T = TypeVar("T")


class CacheStats(NamedTuple):
    hits: int
    misses: int
    evictions: int
    modules: int
    payload_bytes: int


class ModuleCache:
    """Drops the least recently asked for. A kernel that is still held keeps its own module loaded."""

    def __init__(self, load: Callable[[KernelCallArtifact], Module]) -> None:
        self.max_modules = 256
        self.max_payload_bytes = 1 << 30
        self._load = load
        self._modules: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._hits = self._misses = self._evictions = self._bytes = 0
        self._lock = threading.Lock()

    def get(self, artifact: KernelCallArtifact) -> Module:
        return self.keep(artifact.sha256, lambda: self._load(artifact), artifact.size)

    def keep(self, key: Hashable, make: Callable[[], T], size: int) -> T:
        with self._lock:
            if key in self._modules:
                self._hits += 1
                self._modules.move_to_end(key)
                return cast(T, self._modules[key][0])
        # Fetching and loading can take seconds, which other threads' kernels need not wait for.
        loaded, dropped = (make(), max(int(size), 0)), []
        with self._lock:
            self._misses += 1
            if loaded[1] > self.max_payload_bytes:
                return loaded[0]
            kept = self._modules.setdefault(key, loaded)
            self._bytes += loaded[1] if kept is loaded else 0
            while len(self._modules) > self.max_modules or self._bytes > self.max_payload_bytes:
                dropped.append(self._modules.popitem(last=False)[1])  # Their finalisers run outside the lock.
                self._bytes -= dropped[-1][1]
                self._evictions += 1
        return cast(T, kept[0])

    def stats(self) -> CacheStats:
        with self._lock:
            return CacheStats(self._hits, self._misses, self._evictions, len(self._modules), self._bytes)

    def clear(self) -> None:
        with self._lock:
            self._modules.clear()
            self._bytes = 0
