"""Buffers that stay on a backend's device between launches, in this process or on a worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from kerndex.formats.contract import Shape
from kerndex.formats.dtypes import DType, Scalar
from kerndex.formats.errors import ArgumentMismatch, BufferLost, about
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray, Layout, Library


class Memory(ABC):
    """One allocation, shared by a buffer and its slices. It is released with the last of them, if not before."""

    place: Hashable
    address: int
    freed = False

    @abstractmethod
    def read(self, buffer: "Buffer", into: HostArray) -> None: ...

    @abstractmethod
    def write(self, buffer: "Buffer", array: HostArray) -> None: ...

    @abstractmethod
    def sibling(self, dtype: DType, shape: Shape) -> "Buffer":
        """A new buffer of zeros in the same place."""

    @abstractmethod
    def release(self) -> None: ...


class _Resident(Library):
    name = "kerndex"

    @staticmethod
    def read(value: Any) -> tuple[int, Hashable]:
        if value.memory.freed:
            raise BufferLost(f"{value!r} was freed")
        facts: tuple[int, Hashable] = value.facts
        return facts

    def layout(self, value: Any) -> Layout:
        strides = arrays.dense_strides(value.element, value.shape)
        return Layout(self, value.memory.place, value.element, value.shape, strides)

    def zeros(self, like: Any, dtype: DType, shape: Shape) -> Any:
        return like.memory.sibling(dtype, shape)

    def fill(self, value: Any, element: Scalar) -> None:
        value.write(np.full(value.shape, element, value.dtype))

    def watch(self, value: Any) -> Callable[[], int] | None:
        return lambda: self.read(value)[0]


class Buffer:
    """A dense array on the device, made by a session's `put` or `zeros`. Pass it wherever an array goes."""

    library: ClassVar[Library] = _Resident()

    def __init__(self, memory: Memory, element: DType, shape: Shape, offset: int = 0) -> None:
        self.memory, self.element, self.shape, self.offset = memory, element, shape, offset
        self.facts = memory.address + offset, (Buffer, memory.place, element.name, shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return arrays.numpy_dtype(self.element)

    @property
    def nbytes(self) -> int:
        return arrays.size_of(self.element, self.shape)

    def numpy(self) -> HostArray:
        """A copy of the contents, after all earlier launches."""
        self.library.read(self)
        array = arrays.host_zeros(self.element, self.shape)
        self.memory.read(self, array)
        return array

    def write(self, array: Any) -> None:
        """Replace the contents with a host array of the same dtype and shape."""
        self.library.read(self)
        with about("the array to write"):
            host = arrays.as_host(array)
            if host.dtype != self.dtype or host.shape != self.shape:
                raise ArgumentMismatch(
                    f"it is {host.dtype}{list(host.shape)}, but the buffer is {self.dtype}{list(self.shape)}"
                )
        self.memory.write(self, host)

    def free(self) -> None:
        """Release the memory now: that of the whole buffer, and of every slice of it."""
        if not self.memory.freed:
            self.memory.freed = True
            self.memory.release()

    def __getitem__(self, rows: slice) -> Self:
        """A range of the first axis, sharing this buffer's memory."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.shape:
            raise ArgumentMismatch("a Buffer is sliced as buffer[a:b], along its first axis; for more, use .numpy()")
        chosen = range(self.shape[0])[rows]
        skipped = chosen.start * arrays.size_of(self.element, self.shape[1:])
        return type(self)(self.memory, self.element, (len(chosen), *self.shape[1:]), self.offset + skipped)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Buffer without axes has no length")
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a Buffer becomes an array only by a copy")
        return self.numpy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be copied or pickled; use .numpy()")

    def __repr__(self) -> str:
        return f"<Buffer {self.element}{list(self.shape)} on {self.memory.place}>"
