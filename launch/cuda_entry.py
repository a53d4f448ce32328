"""Launches one CUDA function."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.geometry import ONE, Geometry, Limits
from kerndex.formats.variant import Variant
from kerndex.launch.backend import Launcher, Stream
from kerndex.launch.cuda_driver import Context, check, failure
from kerndex.launch.frames import as_pointer, make_frame

_OTHER_CONTEXT = (201, 400)
"""What a launch on the default stream returns, having done nothing, when no context or another is current."""


@cache
def _launch_function() -> Callable[..., int]:
    """cuLaunchKernelEx itself: the bindings' wrapper would convert every argument anew at each launch."""
    function = ctypes.CFUNCTYPE(ctypes.c_int)(int(check(driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0))))
    function.argtypes = None  # type: ignore[assignment]
    return function


class CudaEntry:
    """Made with its context current."""

    def __init__(self, module: object, context: Context, function: Any, variant: Variant, limits: Limits) -> None:
        self._module, self.context, self.block = module, context, variant.block
        self.function = as_pointer(int(function))
        _check_parameters(function, variant)
        names = driver.CUfunction_attribute
        threads, static = (
            check(driver.cuFuncGetAttribute(name, function))
            for name in (names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        )
        self.limits = limits._replace(threads=threads, shared=limits.shared - static)
        # Without this a kernel gets 48 KiB in all. It is only a ceiling, so it is raised once, all the way.
        ceiling = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuFuncSetAttribute(function, ceiling, self.limits.shared))

    def launcher(self, geometry: Geometry, stream: Stream) -> Launcher:
        return _CudaLauncher(self, geometry, stream)


class _Frame:
    """A launch's configuration and parameters. The driver has copied both by the time that it returns."""

    def __init__(self, entry: CudaEntry, geometry: Geometry) -> None:
        self.fill, self.parameters = make_frame(entry.block)
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
        config.sharedMemBytes = geometry.shared
        if geometry.cluster != ONE:
            cluster = driver.CUlaunchAttribute()
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = geometry.cluster
            config.attrs, config.numAttrs = [cluster], 1
        self.config, self.stream = as_pointer(config.getPtr()), 0

    def move_to(self, stream: int) -> None:
        self._config.hStream = self.stream = stream


class _CudaLauncher:
    def __init__(self, entry: CudaEntry, geometry: Geometry, stream: Stream) -> None:
        self._entry, self._geometry, self._stream = entry, geometry, stream
        self.launch = self._launching(None)

    def freeze(self, operands: Sequence[Any]) -> Callable[[], object]:
        return self._launching(operands)

    def _launching(self, fixed: Sequence[Any] | None) -> Callable[..., object]:
        entry, geometry, current_stream = self._entry, self._geometry, self._stream
        function, start = entry.function, _launch_function()
        idle: list[_Frame] = []

        def launch(*operands: Any) -> None:
            # A frame is off the list while it is in use, so no two threads ever share one.
            try:
                frame = idle.pop()
            except IndexError:
                frame = _Frame(entry, geometry)
                if fixed:
                    frame.fill(*fixed)
            if operands:
                frame.fill(*operands)
            if (stream := current_stream()) != frame.stream:
                frame.move_to(stream)
            if status := start(frame.config, function, frame.parameters, None):
                if status in _OTHER_CONTEXT:
                    with entry.context:
                        status = start(frame.config, function, frame.parameters, None)
                if status:
                    raise failure(status)
            idle.append(frame)

        return launch


def _check_parameters(function: Any, variant: Variant) -> None:
    """The driver reads as many bytes as the function declares, whatever the contract holds."""
    if check(driver.cuDriverGetVersion()) < 12040:
        return
    sizes: list[int] = []
    while not (answer := driver.cuFuncGetParamInfo(function, len(sizes)))[0]:
        sizes.append(answer[2])
    if sizes != variant.block.sizes:
        raise InvalidArtifact(
            f"{variant.entry} takes parameters of {sizes} bytes, but the contract passes {variant.block.sizes}"
        )
