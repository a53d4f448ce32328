"""The CUDA backend, on cuda-python's driver bindings."""

import re
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

from cuda.bindings import driver

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, Unavailable
from kerndex.formats.geometry import Limits
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.backend import Allocator, Backend, Entry, Module, Replay, Stream, Work
from kerndex.launch.cuda_copies import Copier, PinnedMemory
from kerndex.launch.cuda_driver import Context, check, describe, failure
from kerndex.launch.cuda_entry import CudaEntry
from kerndex.launch.cuda_graph import Graph

_PORTABLE_CLUSTER = 8
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def open_backend(index: int) -> Backend:
    return _Cuda(index)


class _DeviceMemory:
    def __init__(self, context: Context) -> None:
        self._context = context

    def allocate(self, size: int) -> int:
        with self._context:
            # Else the driver refuses while the caller is capturing a graph, as when a pipeline needs scratch for it.
            mode = check(driver.cuThreadExchangeStreamCaptureMode(_RELAXED))
            try:
                return int(check(driver.cuMemAlloc(size)))
            finally:
                driver.cuThreadExchangeStreamCaptureMode(mode)

    def release(self, address: int, size: int) -> None:
        self._context.dispose(driver.cuMemFree, address)


class _Cuda:
    takes_strides = True

    def __init__(self, index: int) -> None:
        context = self._context = Context(index)
        self._index, self.place = index, f"cuda:{index}"
        self.device = describe(index)
        grid, block = ([context.attribute(f"MAX_{part}_DIM_{axis}") for axis in "XYZ"] for part in ("GRID", "BLOCK"))
        self._limits = Limits(
            grid=(grid[0], grid[1], grid[2]),
            block=(block[0], block[1], block[2]),
            threads=context.attribute("MAX_THREADS_PER_BLOCK"),
            shared=context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            cluster=_PORTABLE_CLUSTER if "clusters" in self.device.features else 1,
        )
        pinned = PinnedMemory(context)
        self.memory: Allocator = _DeviceMemory(context)
        self.host_memory: Allocator = pinned
        self._copier = Copier(context, pinned)

    def load(self, artifact: KernelCallArtifact) -> Module:
        return _Module(self._context, artifact.payload, self._limits)

    def stream(self, owners: Mapping[str, Callable[[int], Stream]]) -> Stream:
        streams = [stream(self._index) for stream in owners.values()]
        if len(streams) == 1:
            return streams[0]

        def ambient() -> int:
            library = arrays.ambient_library()
            return library.stream(self._index)() if library else 0

        def agreed() -> int:
            if len(current := {stream() for stream in streams}) > 1:
                raise ArgumentMismatch(
                    f"the arrays belong to {' and '.join(sorted(owners))}, which are on different streams"
                )
            return current.pop()

        return agreed if streams else ambient

    def upload(self, address: int, array: HostArray, stream: int) -> None:
        self._copier.upload(address, array, stream)

    def download(self, array: HostArray, address: int, stream: int) -> None:
        self._copier.download(array, address, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        if size:
            with self._context:
                check(driver.cuMemsetD8Async(address, 0, size, stream))

    def record(self, work: Sequence[Work]) -> Replay:
        return Graph(self._context, work)

    def queue(self, stream: int) -> Hashable:
        # A handle would not do: a new stream may get an old one's, and each thread's default stream has the same.
        with self._context:
            return None if check(driver.cuStreamIsCapturing(stream)) else int(check(driver.cuStreamGetId(stream)))

    def synchronize(self, stream: int | None = None) -> None:
        with self._context:
            check(driver.cuCtxSynchronize() if stream is None else driver.cuStreamSynchronize(stream))

    def current(self) -> Context:
        return self._context


class _Module:
    def __init__(self, context: Context, payload: memoryview, limits: Limits) -> None:
        self._context, self._limits = context, limits
        image = b"".join([payload, b"\0"])  # PTX is read up to a NUL, which the payload need not have.
        log = bytearray(4096)
        options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        with context:
            status, self._handle = driver.cuModuleLoadDataEx(image, len(options), options, [log, len(log)])
        if status:
            error = failure(int(status))
            if not isinstance(error, Unavailable):
                raise error
            said = re.sub(r"\s+", " ", log.partition(b"\0")[0].decode(errors="replace")).strip()
            raise Unavailable(f"does not load: {error}{f': {said}' if said else ''}")
        weakref.finalize(self, context.dispose, driver.cuModuleUnload, self._handle).atexit = False

    def entry(self, variant: Variant) -> Entry:
        with self._context:
            status, function = driver.cuModuleGetFunction(self._handle, variant.entry.encode())
            if status == driver.CUresult.CUDA_ERROR_NOT_FOUND:
                raise InvalidArtifact(f"the payload has no entry {variant.entry}")
            return CudaEntry(self, self._context, check((status, function)), variant, self._limits)
