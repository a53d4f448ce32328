"""Takes each of `map`'s calls as it is at that moment, so that it can run later, beside others, on another worker."""

import weakref
from collections import deque
from collections.abc import Hashable
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kerndex.formats.errors import ArgumentMismatch, Error
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer
from kerndex.launch.session import Arguments, split_arguments

if TYPE_CHECKING:
    from kerndex.service.client.remote import Remote


class Contents:
    """Those of one of the session's buffers. Each worker is sent them once."""

    def __init__(self, array: HostArray) -> None:
        self.array = array


class Taken(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]
    size: int
    """Bytes that were copied."""


class _Output(NamedTuple):
    index: int  # type: ignore[assignment]
    array: HostArray
    low: int
    high: int


class Intake:
    def __init__(self, remote: "Remote", kernel: Kernel, window: int) -> None:
        """Up to `window` calls in a row may run at once."""
        self._remote, self._title, self._window = remote, kernel.name, window
        self._names, self._buffers = [arg.name for arg in kernel.contract.args], kernel.contract.buffers
        self._outputs: deque[_Output] = deque()
        self._contents: weakref.WeakValueDictionary[Hashable, Contents] = weakref.WeakValueDictionary()
        self._latest: list[Any] = []
        """So that contents which every call has are not read again for each."""

    def take(self, index: int, call: Arguments) -> Taken:
        args, kwargs = split_arguments(call)
        named = [*zip_longest(self._names[: len(args)], args, fillvalue=""), *kwargs.items()]
        while self._outputs and self._outputs[0].index <= index - self._window:
            self._outputs.popleft()
        hosted = [(name, _on_host(value) if name in self._buffers else None) for name, value in named]
        given = [(name, array) for name, array in hosted if array is not None and array.size]
        for name, array in given if self._outputs else ():
            self._check_apart(name, array)
        written = [array for name, array in given if self._buffers[name].is_written]
        self._outputs += (_Output(index, array, *byte_bounds(array)) for array in written)
        values, size = [], 0
        for (name, value), (_, host) in zip(named, hosted, strict=True):
            # An input that shares memory with the call's own output is left for the binder to judge.
            if host is not None and not any(np.may_share_memory(host, each) for each in written):
                values.append(value if self._buffers[name].is_written else _copy(value))
                size += host.nbytes
            else:
                values.append(self._resident(name, value) if isinstance(value, Buffer) else _scalar(value))
        self._latest = [each for each in values if isinstance(each, Contents)]
        return Taken(values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True)), size)

    def _check_apart(self, name: str, array: HostArray) -> None:
        low, high = byte_bounds(array)
        for other in self._outputs:
            if other.low < high and low < other.high and arrays.may_share(array, other.array):
                raise ArgumentMismatch(
                    f"{self._title}: {name} overlaps an output of call {other.index}, and the two may run at once"
                )

    def _resident(self, name: str, buffer: Buffer) -> Buffer | Contents:
        if buffer.memory.place != self._remote.place or name not in self._buffers:
            return buffer
        if self._buffers[name].is_written:
            raise ArgumentMismatch(f"{self._title}: map runs on other workers, so {name} must be a host array")
        key = buffer.library.read(buffer), self._remote.link.changes
        return self._contents.get(key) or self._contents.setdefault(key, Contents(buffer.numpy()))


def _on_host(value: Any) -> HostArray | None:
    try:
        return None if value is None or isinstance(value, Buffer) else arrays.as_host(value)
    except Error:
        return None  # The binder will say what is wrong with it.


def _copy(value: Any) -> Any:
    """Of the same library, which allocated outputs take after."""
    return value.copy() if isinstance(value, np.ndarray) else value.detach().clone()


def _scalar(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.ndim and type(value) is np.ndarray else value
