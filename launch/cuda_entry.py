"""Launches one CUDA function."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.geometry import ONE, Geometry, Limits
from kerndex.formats.variant import Variant
from kerndex.launch.backend import Frozen, Launcher, Stream
from kerndex.launch.call import Call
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
        self.handle, self.function = function, as_pointer(int(function))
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

    def launcher(self, geometry: Geometry, stream: Stream, call: Call) -> Launcher:
        return CudaLauncher(self, geometry, stream)


class _Frame:
    """A launch's configuration and parameters. The driver has copied both by the time that it returns."""

    def __init__(self, entry: CudaEntry, geometry: Geometry) -> None:
        self._context = entry.context
        self.fill, self.parameters = make_frame(entry.block)
        config = self._config = driver.CUlaunchConfig()
        _shape(config, geometry)
        if geometry.cluster != ONE:
            config.attrs, config.numAttrs = [_cluster(geometry)], 1
        self.stream = 0
        self.arguments = (as_pointer(config.getPtr()), entry.function, as_pointer(self.parameters), None)

    def move_to(self, stream: int) -> None:
        self._config.hStream = self.stream = stream

    def recover(self, status: int) -> None:
        if status in _OTHER_CONTEXT:
            with self._context:
                status = _launch_function()(*self.arguments)
        if status:
            raise failure(status)


class CudaLauncher:
    def __init__(self, entry: CudaEntry, geometry: Geometry, current_stream: Stream) -> None:
        self._entry, self._geometry = entry, geometry
        self._new_frame, self._stream = partial(_Frame, entry, geometry), current_stream
        new_frame, idle, start = self._new_frame, list[_Frame](), _launch_function()

        def launch(*operands: Any) -> None:
            # A frame is off the list while it is in use, so no two threads ever share one.
            try:
                frame = idle.pop()
            except IndexError:
                frame = new_frame()
            frame.fill(*operands)
            if current_stream() != frame.stream:
                frame.move_to(current_stream())
            if status := start(*frame.arguments):
                frame.recover(status)
            idle.append(frame)

        self.launch = launch

    def freeze(self, operands: Sequence[Any]) -> Frozen:
        # A frame for each stream that the call is made on. None ever changes, so threads may share them.
        frames: dict[int, _Frame] = {}
        arguments: dict[int, Sequence[Any]] = {}

        def prepare() -> Sequence[Any]:
            frame, stream = self._new_frame(), self._stream()
            frame.fill(*operands)
            frame.move_to(stream)
            return arguments.setdefault(stream, frames.setdefault(stream, frame).arguments)

        def recover(status: int) -> None:
            frames[self._stream()].recover(status)

        return Frozen(_launch_function(), arguments, self._stream, prepare, recover)

    def add_to(self, graph: Any, before: list[Any], operands: Sequence[Any]) -> Any:
        """Returns the node. The driver copies the parameters into it."""
        node, (fill, parameters) = driver.CUDA_KERNEL_NODE_PARAMS(), make_frame(self._entry.block)
        fill(*operands)
        _shape(node, self._geometry)
        node.func, node.kernelParams = self._entry.handle, parameters
        added = check(driver.cuGraphAddKernelNode(graph, before, len(before), node))
        if self._geometry.cluster != ONE:
            cluster, value = _cluster(self._geometry), driver.CUkernelNodeAttrValue()
            value.clusterDim = cluster.value.clusterDim
            check(driver.cuGraphKernelNodeSetAttribute(added, cluster.id, value))
        return added


def _shape(config: Any, geometry: Geometry) -> None:
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared


def _cluster(geometry: Geometry) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = geometry.cluster
    return cluster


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
