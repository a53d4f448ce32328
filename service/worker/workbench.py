"""What a worker does for any client: load kernels, hold arrays, launch under a deadline, and keep count."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from kerndex.formats.contract import Shape
from kerndex.formats.deadlines import DEFAULT_DEADLINE
from kerndex.formats.dtypes import DType
from kerndex.formats.errors import Conflict, Error, Unavailable
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.local import LocalSession
from kerndex.service import status, wire
from kerndex.service.status import BOUNDS, BUCKETS, EXPIRES, KERNEL_SECONDS
from kerndex.service.wire import LOAD_DEADLINE, MAX_KERNELS

_POOLED_FROM = 1 << 16
_SHOW_EVERY = 1.0


class Workbench:
    def __init__(self, session: LocalSession, page: status.Page, limits: Mapping[str, Any], is_confined: bool) -> None:
        self.session, self.slots, self.limits = session, page.slots, limits
        self.deadline = DEFAULT_DEADLINE
        self._show_at = 0.0
        self.kernels: dict[str, Kernel] = {}
        self._page, self._named, self._is_confined, self._generation = page, "", is_confined, 0
        # Freed memory that is kept for reuse counts towards the worker's size.
        pool = session.runtime.host_pool
        pool.max_idle_bytes = min(pool.max_idle_bytes, limits["memory"] // 16)
        self._synchronize = session.runtime.backend.synchronize

    def follow(self, generation: int) -> None:
        """Once the server's registry has changed, a name may mean another build."""
        if generation != self._generation:
            self._generation = generation
            self.kernels.clear()

    def kernel(self, name: str) -> Kernel:
        """One that is loaded already stays as it is. See `wire.stamped` for a name that has a stamp."""
        if kernel := self.kernels.get(name):
            return kernel
        plain, _, stamp = str(name).partition("@")
        kernel = self.load(plain, None)
        if stamp and name != wire.stamped(kernel.variant):
            raise Conflict(f"{plain} has another contract on the server now; ask the session for the kernel again")
        return self.keep(name, kernel)

    def keep(self, name: str, kernel: Kernel) -> Kernel:
        if len(self.kernels) >= MAX_KERNELS:
            del self.kernels[next(iter(self.kernels))]
        self.kernels[name] = kernel
        return kernel

    def load(self, target: str, version: int | None) -> Kernel:
        return self._loading(target, partial(self.session.kernel, target, version))

    def compose(self, variant: Variant) -> Kernel:
        return self._loading(variant.key.name, partial(self.session.compose, variant))

    def _loading(self, name: str, load: Callable[[], Kernel]) -> Kernel:
        self._page.kernel = self._named = str(name)
        self.slots[EXPIRES] = monotonic() + max(self.deadline, LOAD_DEADLINE)
        try:
            return load()
        except Unavailable as error:
            if self._is_confined and "cannot open shared object" in str(error):
                raise Unavailable(f"{error}. Workers are confined: the server may need --allow-read") from None
            raise
        finally:
            self.slots[EXPIRES] = 0

    def launch(self, name: str, call: Callable[..., object], values: Any = ()) -> None:
        """Wait for each launch, so that a fault or an overrun is always that of the call being made."""
        slots = self.slots
        if name != self._named:
            self._page.kernel = self._named = name
        slots[EXPIRES] = (started := monotonic()) + self.deadline
        try:
            call(*values)
            self._synchronize(0)
        except Error as error:
            error.within(name)
            raise
        finally:
            slots[EXPIRES] = 0
        slots[KERNEL_SECONDS] += (taken := monotonic() - started)
        slots[BUCKETS + bisect_left(BOUNDS, taken)] += 1

    def host_array(self, dtype: DType, shape: Shape, *, zeroed: bool) -> HostArray:
        """A large one comes from the pool: its pages are mapped already, and pinned if a GPU will read them."""
        size = arrays.size_of(dtype, shape)
        if size < _POOLED_FROM:
            return arrays.host_zeros(dtype, shape)
        block = self.session.runtime.host_pool.take(size)
        array = arrays.view_memory(block.address, arrays.numpy_dtype(dtype), shape, block)
        if zeroed:
            array.view(np.uint8).fill(0)
        return array

    def show_caches_at_times(self) -> None:
        """After a request. It is too slow for each."""
        if (now := self.slots[status.RESTING]) > self._show_at:
            self._show_at = now + _SHOW_EVERY
            self.show_caches()

    def show_caches(self) -> None:
        slots, runtime = self.slots, self.session.runtime
        modules, pools = runtime.modules.stats(), [pool.stats() for pool in {runtime.pool, runtime.host_pool}]
        slots[status.MODULE_HITS], slots[status.MODULE_MISSES] = modules.hits, modules.misses
        slots[status.MODULE_EVICTIONS], slots[status.MODULE_BYTES] = modules.evictions, modules.payload_bytes
        slots[status.POOL_HITS], slots[status.POOL_MISSES], _, slots[status.POOL_BYTES] = map(
            sum, zip(*pools, strict=True)
        )
