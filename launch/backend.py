"""The few verbs that a backend offers. Nothing above them asks which backend it has.

They are kerndex's own. Other packages write to the smaller protocol of `outside.py`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.devices import Device
from kerndex.formats.geometry import Geometry, Limits
from kerndex.formats.variant import Variant
from kerndex.launch.arrays import HostArray
from kerndex.launch.call import Call

Stream = Callable[[], int]
"""Asked at every launch for the stream that the caller is on."""


class Frozen(NamedTuple):
    """A launch of fixed operands, in pieces that a bound call strings together with no Python between them.

    The launch is `start(*arguments)`. Where there is a stream, `arguments` is a dict by stream, to which `prepare`
    adds the current one; and `start` returns a status, for `recover` to deal with unless it is 0.
    """

    start: Callable[..., Any]
    arguments: Any = ()
    stream: Stream | None = None
    prepare: Callable[[], Sequence[Any]] | None = None
    recover: Callable[[Any], None] | None = None


class Launcher(Protocol):
    """An entry with its geometry settled. It takes the variant's operands, from any thread."""

    @property
    def launch(self) -> Callable[..., object]: ...

    def freeze(self, operands: Sequence[Any]) -> Frozen: ...


class Clear(NamedTuple):
    address: int
    size: int


class Launch(NamedTuple):
    launcher: Launcher
    operands: Sequence[Any]


Work = Clear | Launch
Replay = Callable[[int], None]
"""Does some recorded work again, in order, on a stream."""


class Entry(Protocol):
    """A function in a loaded module, which it keeps loaded."""

    limits: Limits

    def launcher(self, geometry: Geometry, stream: Stream, call: Call) -> Launcher: ...


class Module(Protocol):
    """A loaded payload. It unloads itself when nothing holds it."""

    def entry(self, variant: Variant) -> Entry: ...


class Allocator(Protocol):
    def allocate(self, size: int) -> int:
        """The address of `size` bytes, aligned for any contract. Raises `limit_exceeded` when full."""

    def release(self, address: int, size: int) -> None: ...


class Backend(Protocol):
    device: Device
    place: str
    """Arrays that are here are launched on without a copy: "cpu", "cuda:0"."""
    memory: Allocator
    host_memory: Allocator
    """Host memory that is quick to copy to and from the device."""
    takes_strides: bool
    """If not, every array is dense by the time that it is launched on."""

    def load(self, artifact: KernelCallArtifact) -> Module:
        """Raises `unavailable` if another variant should be tried."""

    def stream(self, owners: Mapping[str, Callable[[int], Stream]]) -> Stream:
        """How to find the stream for a call whose device arrays belong to these libraries."""

    def upload(self, address: int, array: HostArray, stream: int) -> None:
        """Copy in logical order. The array must stay unchanged until the stream is synchronised."""

    def download(self, array: HostArray, address: int, stream: int) -> None:
        """Copy in logical order, after the stream's earlier work, and wait."""

    def clear(self, address: int, size: int, stream: int) -> None: ...

    def record(self, work: Sequence[Work]) -> Replay: ...

    def queue(self, stream: int) -> Hashable:
        """Equal only where work is done in order. None while the caller is recording the stream for later."""

    def synchronize(self, stream: int | None = None) -> None:
        """Wait for one stream, or for the whole device."""

    def current(self) -> AbstractContextManager[object]:
        """Inside, the device is this thread's own, which makes launches a little cheaper."""
