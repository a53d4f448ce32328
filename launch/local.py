"""A session in this process."""

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.choice import rank
from kerndex.formats.contract import Shape
from kerndex.formats.devices import Device
from kerndex.formats.dtypes import DType
from kerndex.formats.errors import Unavailable, about
from kerndex.formats.keys import Name, Version
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.binder import Kernel, make_kernel
from kerndex.launch.buffer import Buffer, Memory
from kerndex.launch.execution import KernelExecutor, LocalExecutor
from kerndex.launch.modules import ModuleCache
from kerndex.launch.pool import BufferPool
from kerndex.launch.runtime import Runtime, runtime
from kerndex.launch.session import Session
from kerndex.registry.source import Source


class LocalSession(Session):
    """Sessions on one device share its `pool` and `modules`."""

    def __init__(self, source: Source, backend: str) -> None:
        super().__init__()
        self._source = source
        self.runtime = runtime(backend)
        self.device: Device = self.runtime.backend.device
        self.pool: BufferPool = self.runtime.pool
        self.modules: ModuleCache = self.runtime.modules

    def synchronize(self) -> None:
        self.runtime.backend.synchronize()

    def close(self) -> None:
        self.synchronize()

    def load(self, artifact: KernelCallArtifact) -> Kernel:
        """This very variant, whether or not it is the best."""
        return make_kernel(self._load([artifact]), self._batches)

    def _executor(self, target: str, version: Version) -> LocalExecutor:
        return self._load(self._source.artifacts(target, version))

    def _composed(self, variant: Variant) -> LocalExecutor:
        with about(variant.key.name):
            return self._pipeline(variant, {}, (), probe=True)

    def _load(
        self,
        artifacts: list[KernelCallArtifact],
        loaded: dict[Name, LocalExecutor] | None = None,
        within: tuple[Name, ...] = (),
    ) -> LocalExecutor:
        fitting, rejected = rank(artifacts, self.device)
        with about(artifacts[0].key.name):
            for artifact in fitting:
                if artifact.variant.stages:
                    artifact.keep()
                    return self._pipeline(
                        artifact.variant, {} if loaded is None else loaded, (*within, artifact.key[:2]), probe=False
                    )
                try:
                    entry = self.modules.get(artifact).entry(artifact.variant)
                except Unavailable as error:
                    rejected[artifact] = str(error)
                else:
                    artifact.keep()
                    return KernelExecutor(self.runtime, artifact.variant, entry)
        raise self._source.none_fits(artifacts, self.device, rejected)

    def _pipeline(
        self, variant: Variant, loaded: dict[Name, LocalExecutor], within: tuple[Name, ...], probe: bool
    ) -> LocalExecutor:
        from kerndex.formats.linking import check_nesting
        from kerndex.launch.pipeline import PipelineExecutor

        for name in variant.needs:
            if name not in loaded:
                check_nesting(name, within)
                loaded[name] = self._load(self._source.artifacts(*name), loaded, within)
        return PipelineExecutor(self.runtime, variant, loaded, probe)

    def _create(self, dtype: DType, shape: Shape, contents: HostArray | None) -> Buffer:
        return _PooledMemory.create(self.runtime, dtype, shape, contents)


class _PooledMemory(Memory):
    def __init__(self, runtime: Runtime, size: int) -> None:
        self._runtime, self._block = runtime, runtime.pool.take(size)
        self.place, self.address = runtime.backend.place, self._block.address

    @classmethod
    def create(cls, runtime: Runtime, dtype: DType, shape: Shape, contents: HostArray | None) -> Buffer:
        size, backend = arrays.size_of(dtype, shape), runtime.backend
        memory = cls(runtime, size)
        if contents is None:
            backend.clear(memory.address, size, 0)
        else:
            backend.upload(memory.address, contents, 0)
        backend.synchronize(0)
        return Buffer(memory, dtype, shape)

    # A buffer may have been used on any stream, so these wait for the whole device.

    def read(self, buffer: Buffer, into: HostArray) -> None:
        self._runtime.backend.synchronize()
        self._runtime.backend.download(into, self.address + buffer.offset, 0)

    def write(self, buffer: Buffer, array: HostArray) -> None:
        self._runtime.backend.synchronize()
        self._runtime.backend.upload(self.address + buffer.offset, array, 0)
        self._runtime.backend.synchronize(0)

    def sibling(self, dtype: DType, shape: Shape) -> Buffer:
        return self.create(self._runtime, dtype, shape, None)

    def release(self) -> None:
        self._block.release()
