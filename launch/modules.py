"""Keeps loaded payloads, by digest, so that a kernel is loaded once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.launch.backend import Module


class CacheStats(NamedTuple):
    hits: int
    misses: int
    evictions: int
    modules: int
    payload_bytes: int


class ModuleCache:
    """Drops the least recently asked for. A kernel that is still held keeps its own module loaded."""

    def __init__(self, load: Callable[[memoryview], Module]) -> None:
        self.max_modules = 256
        self.max_payload_bytes = 1 << 30
        self._load = load
        self._modules: OrderedDict[str, tuple[Module, int]] = OrderedDict()
        self._hits = self._misses = self._evictions = self._bytes = 0
        self._lock = threading.Lock()

    def get(self, artifact: KernelCallArtifact) -> Module:
        digest = artifact.sha256
        with self._lock:
            if digest in self._modules:
                self._hits += 1
                self._modules.move_to_end(digest)
                return self._modules[digest][0]
        # Fetching and loading can take seconds, which other threads' kernels need not wait for.
        loaded = self._load(artifact.payload), artifact.size
        with self._lock:
            self._misses += 1
            kept = self._modules.setdefault(digest, loaded)
            self._bytes += artifact.size if kept is loaded else 0
            while len(self._modules) > self.max_modules or self._bytes > self.max_payload_bytes:
                self._bytes -= self._modules.popitem(last=False)[1][1]
                self._evictions += 1
        return kept[0]

    def stats(self) -> CacheStats:
        with self._lock:
            return CacheStats(self._hits, self._misses, self._evictions, len(self._modules), self._bytes)

    def clear(self) -> None:
        with self._lock:
            self._modules.clear()
            self._bytes = 0
