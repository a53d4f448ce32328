"""The protocol of a backend from another package, and what makes one look like kerndex's own to the binder."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from kerndex.formats.architectures import check_arch
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.devices import Device
from kerndex.formats.errors import Error, KernelCrashed, Unavailable
from kerndex.formats.geometry import Geometry
from kerndex.formats.keys import parse_format
from kerndex.formats.params import Leaf, Param
from kerndex.formats.variant import Variant
from kerndex.launch import arrays, backend, plugins
from kerndex.launch.arrays import HostArray
from kerndex.launch.backend import Frozen, Stream
from kerndex.launch.call import Call
from kerndex.launch.cpu_entry import CpuEntry
from kerndex.launch.host import Host
from kerndex.launch.runtime import Runtime, runtime

T = TypeVar("T")


class Launch:
    """A call that has passed its contract. Its arrays are valid only until the backend returns."""

    def __init__(self, entry: "_Entry", geometry: Geometry, params: list[Any], outputs: list[HostArray]) -> None:
        self._home, self._digest = entry.home, entry.module.digest
        self.entry = entry.variant.entry
        self.geometry = geometry
        self.params = params
        """In the order of `params`: numpy arrays and scalars, None for an omitted buffer, a tuple for a struct."""
        self.outputs = outputs
        """Those of the arrays that the kernel writes, in the order of `args`."""

    def cached(self, key: Hashable, make: Callable[[], T], size: int = 0) -> T:
        """State for this payload, kept in the module cache, where it counts as one module of `size` bytes."""
        return self._home.modules.keep((self._digest, key), make, size)

    def scratch(self, size: int) -> HostArray:
        """Bytes from the buffer pool, which has them back once the array is dropped. They may hold anything."""
        pool, size = self._home.pool, operator.index(size)
        array = arrays.view_memory((block := pool.take(size)).address, np.dtype(np.uint8), (size,), block)
        if pool.is_shared:
            array.fill(0)
        return array


class Backend(Protocol):
    """An entry point in the group `kerndex.backends` names what makes one from a device's number."""

    @property
    def device(self) -> Device:
        """It tells which formats and architectures it launches."""

    def load(self, payload: memoryview, format: str, /) -> Any:
        """Whatever `launch` needs of a payload. It is kept in the module cache."""

    def launch(self, module: Any, call: Launch, /) -> Sequence[HostArray]:
        """Returns an array for each of `call.outputs`: that very one, written in place, or another like it."""


def outside_devices() -> tuple[dict[str, Device], dict[str, str]]:
    """The first device of each backend that opens, and the reason against each of the others."""
    found, problems = {}, {}
    for name in plugins.outside_names():
        try:
            found[name] = runtime(name).backend.device
        except Error as error:
            problems[name] = str(error)
    return found, problems


class Adapter(Host):
    """Buffers stay in host memory, so the pool, copies and pipelines are the CPU's."""

    takes_strides = False

    def __init__(self, kind: str, factory: plugins.Factory, index: int) -> None:
        self.kind, self.name = kind, f"{kind}:{index}"
        with _or_unavailable(
            f"the {kind} backend{''.join(f' of {each}' for each in plugins.packages(kind)[:1])} does not open",
        ):
            if index >= (count := getattr(factory, "devices", index + 1)):
                raise Unavailable(f"it has {count} devices")
            self.inner = factory(index)
            if lacking := [name for name in ("load", "launch") if not callable(getattr(self.inner, name, None))]:
                raise TypeError(f"it has no method {lacking[0]}")
            if not isinstance(device := self.inner.device, Device) or isinstance(device.formats, str):
                raise TypeError("its device must be a kerndex.Device, with a tuple of formats")
            formats = (*map(parse_format, device.formats),)
            for format in formats:
                check_arch(format, device.arch)
        super().__init__(device._replace(formats=formats))

    def load(self, artifact: KernelCallArtifact) -> backend.Module:
        payload = artifact.payload
        with _or_unavailable("does not load"):
            return _Module(self, artifact.sha256, self.inner.load(payload, artifact.format))


class _Module:
    def __init__(self, adapter: Adapter, digest: str, state: object) -> None:
        self.adapter, self.digest, self.state = adapter, digest, state

    def entry(self, variant: Variant) -> backend.Entry:
        return _Entry(self, variant, runtime(self.adapter.name))


class _Entry:
    limits = CpuEntry.limits

    def __init__(self, module: _Module, variant: Variant, home: Runtime) -> None:
        self.module, self.variant, self.home = module, variant, home

    def launcher(self, geometry: Geometry, stream: Stream, call: Call) -> backend.Launcher:
        return _Launcher(self, geometry, call)


class _Launcher:
    def __init__(self, entry: _Entry, geometry: Geometry, call: Call) -> None:
        self._entry, self._geometry, self._slots = entry, geometry, {slot.arg.name: slot for slot in call.slots}
        self._written = [name for name, slot in self._slots.items() if slot.arg.is_written]

    def launch(self, *operands: Any) -> None:
        module, rest, views = self._entry.module, iter(operands), dict[str, HostArray]()

        def gather(param: Param) -> Any:
            return (*map(gather, param),) if isinstance(param, list) else self._value(param, next(rest), views)

        params, outputs = [*map(gather, self._entry.variant.params)], {name: views[name] for name in self._written}
        try:
            reply = module.adapter.inner.launch(
                module.state, Launch(self._entry, self._geometry, params, [*outputs.values()])
            )
        except Error:
            raise
        except (Exception, SystemExit) as error:
            raise KernelCrashed(f"the {module.adapter.kind} backend failed: {error!r:.1000}") from error
        if cause := _fault(reply, outputs):
            raise KernelCrashed(f"the {module.adapter.kind} backend returned {cause}")
        others = [(ours, theirs) for ours, theirs in zip(outputs.values(), reply, strict=True) if ours is not theirs]
        # What it returns for one output may be another's own array.
        for ours, theirs in [(ours, theirs.copy()) for ours, theirs in others] if len(others) > 1 else others:
            np.copyto(ours, theirs)

    def freeze(self, operands: Sequence[Any]) -> Frozen:
        return Frozen(self.launch, (*operands,))

    def _value(self, leaf: Leaf, operand: Any, views: dict[str, HostArray]) -> Any:
        if leaf.kind == "reference":
            return arrays.view_memory(operand, arrays.numpy_dtype(self._entry.variant.declared[leaf.name].dtype), (1,))
        if leaf.kind != "pointer":
            return arrays.numpy_dtype(leaf.dtype).type(operand)
        if (slot := self._slots.get(leaf.name)) and leaf.name not in views:
            dtype, shape = arrays.numpy_dtype(slot.arg.dtype), slot.layout.shape
            views[leaf.name] = arrays.view_memory(operand, dtype, shape) if slot.size else np.empty(shape, dtype)
            views[leaf.name].flags.writeable = slot.arg.is_written
        return views.get(leaf.name)


def _fault(reply: object, outputs: dict[str, HostArray]) -> str | None:
    if not isinstance(reply, list | tuple):
        return f"a {type(reply).__name__}, in place of a list with an array for each output"
    if len(reply) != len(outputs):
        return f"{len(reply)} outputs, but the kernel has {len(outputs)}{': ' * bool(outputs)}{', '.join(outputs)}"
    for (name, ours), theirs in zip(outputs.items(), reply, strict=True):
        if not isinstance(theirs, np.ndarray):
            return f"a {type(theirs).__name__} for {name}, in place of a numpy array"
        if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
            return f"{theirs.dtype}{list(theirs.shape)} for {name}, which is {ours.dtype}{list(ours.shape)}"
    return None


@contextmanager
def _or_unavailable(subject: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise Unavailable(f"{subject}: {error if isinstance(error, Error) else repr(error)!s:.1000}") from error
