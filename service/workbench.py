"""What a worker does for any client: load kernels, hold arrays, and launch under a deadline."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from kerndex.formats.contract import Shape
from kerndex.formats.dtypes import DType
from kerndex.formats.errors import Error
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.local import LocalSession
from kerndex.service.status import EXPIRES
from kerndex.service.wire import DEFAULT_DEADLINE, LOAD_DEADLINE

_POOLED_FROM = 1 << 16


class Workbench:
    def __init__(self, session: LocalSession, status: "memoryview[float]") -> None:
        self.session, self.status = session, status
        self.deadline = DEFAULT_DEADLINE
        self.kernels: dict[str, Kernel] = {}
        self._synchronize = session.runtime.backend.synchronize

    def kernel(self, target: str, version: int | None = None) -> Kernel:
        if kernel := self.kernels.get(target if version is None else f"{target}.v{version}"):
            return kernel
        self.status[EXPIRES] = monotonic() + max(self.deadline, LOAD_DEADLINE)
        try:
            kernel = self.session.kernel(target, version)
        finally:
            self.status[EXPIRES] = 0
        if len(self.kernels) >= self.session.modules.max_modules:
            del self.kernels[next(iter(self.kernels))]
        self.kernels[kernel.name] = kernel
        return kernel

    def launch(self, name: str, call: Callable[..., object], values: Any = ()) -> None:
        """Wait for each launch, so that a fault or an overrun is always that of the call being made."""
        status = self.status
        status[EXPIRES] = monotonic() + self.deadline
        try:
            call(*values)
            self._synchronize(0)
        except Error as error:
            error.within(name)
            raise
        finally:
            status[EXPIRES] = 0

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
