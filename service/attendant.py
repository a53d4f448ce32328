"""The worker's side of a connection: carries out a client's operations, one frame at a time."""

from collections.abc import Callable
from typing import Any

from kerndex.formats.arguments import BufferArg
from kerndex.formats.contract import Shape, check_shape
from kerndex.formats.dtypes import DTYPES, DType
from kerndex.formats.errors import ArgumentMismatch, BufferLost, Error, KernelCrashed
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.buffer import Buffer
from kerndex.service.channel import BadFrame, Channel
from kerndex.service.status import LAUNCHED, REPLYING
from kerndex.service.workbench import Workbench


class Attendant:
    def __init__(self, bench: Workbench, channel: Channel) -> None:
        self._bench, self._channel = bench, channel
        self._buffers: dict[int, Buffer] = {}
        self._outputs: list[memoryview] = []
        self._launched = 0
        self._verbs: dict[str, Callable[..., Any]] = {
            "launch": self._launch,
            "kernel": self._kernel,
            "put": self._put,
            "zeros": self._zeros,
            "read": self._read,
            "write": self._write,
        }

    def serve(self) -> None:
        """Until the client hangs up, or a kernel has ruined the device's context."""
        channel, status, verbs = self._channel, self._bench.status, self._verbs
        failed = False
        while True:
            try:
                request = channel.receive()
            except BadFrame as bad:
                status[REPLYING] = 1
                channel.send((ArgumentMismatch(str(bad)).to_problem(), 0, None))
                return
            chained = error = result = None
            try:
                chained, operations, freed = request
                try:
                    for verb, *operands in () if chained and failed else operations:
                        result = verbs[verb](*operands)
                finally:
                    for handle in freed:
                        self._buffers.pop(handle, None)
            except Error as raised:
                error = raised
            except (TypeError, ValueError, LookupError) as raised:
                error = ArgumentMismatch(f"the request does not follow the protocol: {raised!r:.200}")
            failed = bool(error or (chained and failed))
            status[REPLYING] = 1
            if error is None:
                channel.send((None, self._launched, result), self._outputs)
            else:
                channel.send((error.to_problem(), self._launched, None))
                if isinstance(error, KernelCrashed):
                    return
            status[REPLYING] = status[LAUNCHED] = self._launched = 0
            self._outputs.clear()

    def _launch(self, name: str, values: list[Any]) -> None:
        bench = self._bench
        kernel = bench.kernels.get(name) or bench.kernel(name)
        for position, arg in kernel.contract.buffer_positions:
            value = values[position]
            if type(value) is int and value in self._buffers:
                values[position] = self._buffers[value]
            elif type(value) is dict:
                values[position] = self._travelling(arg, value["shape"])
            elif value is None:
                if not arg.optional:
                    raise ArgumentMismatch(f"{name}: {arg.name} is missing")
            else:
                values[position] = self._resident(value)
        bench.launch(name, kernel, values)
        self._launched = bench.status[LAUNCHED] = self._launched + 1

    def _kernel(self, target: str, version: int | None) -> Any:
        return self._bench.kernel(target, version).variant.to_data(), self._bench.session.device.units

    def _put(self, handle: int, dtype: str, shape: Any) -> None:
        self._buffers[handle] = self._bench.session.put(self._incoming(DTYPES[dtype], check_shape(shape)))

    def _zeros(self, handle: int, dtype: str, shape: Any) -> None:
        self._buffers[handle] = self._bench.session.zeros(check_shape(shape), dtype)

    def _read(self, reference: Any) -> None:
        buffer = self._resident(reference)
        array = self._bench.host_array(buffer.element, buffer.shape, zeroed=False)
        buffer.memory.read(buffer, array)
        self._outputs.append(arrays.as_bytes(array))

    def _write(self, reference: Any) -> None:
        buffer = self._resident(reference)
        buffer.write(self._incoming(buffer.element, buffer.shape))

    def _resident(self, reference: Any) -> Buffer:
        handle, *rows = reference if type(reference) is list else [reference]
        if handle not in self._buffers:
            raise BufferLost("the buffer is gone: its worker was replaced, or the batch that made it failed")
        buffer = self._buffers[handle]
        if not rows:
            return buffer
        offset, count = check_shape(rows)
        part = Buffer(buffer.memory, buffer.element, (count, *buffer.shape[1:]), offset)
        if offset + part.nbytes > buffer.nbytes:
            raise ArgumentMismatch(f"{count} rows from byte {offset} do not fit {buffer!r}")
        return part

    def _travelling(self, arg: BufferArg, extents: Any) -> HostArray:
        shape = check_shape(extents)
        array = (
            self._incoming(arg.dtype, shape) if arg.is_read else self._bench.host_array(arg.dtype, shape, zeroed=True)
        )
        if arg.is_written:
            self._outputs.append(arrays.as_bytes(array))
        return array

    def _incoming(self, dtype: DType, shape: Shape) -> HostArray:
        if arrays.size_of(dtype, shape) > self._channel.unread:
            raise ArgumentMismatch(f"the request lacks the bytes of {dtype}{list(shape)}")
        array = self._bench.host_array(dtype, shape, zeroed=False)
        self._channel.read_into(arrays.as_bytes(array))
        return array
