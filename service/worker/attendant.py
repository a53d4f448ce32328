"""The worker's side of a connection: carries out a client's operations, one frame at a time."""

import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from kerndex.formats.arguments import BufferArg
from kerndex.formats.contract import Shape, check_shape
from kerndex.formats.dtypes import DTYPES, DType
from kerndex.formats.errors import (
    ArgumentMismatch,
    BufferLost,
    Error,
    KernelCrashed,
    LimitExceeded,
    Overloaded,
    Unreachable,
)
from kerndex.formats.keys import PIPELINE
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HOST, HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer
from kerndex.service import area, status, wire
from kerndex.service.channel import BadFrame, Channel
from kerndex.service.status import DRAINING, LAUNCHED, REPLYING, RESTING, TRANSFER_SECONDS
from kerndex.service.worker.workbench import Workbench

_ONE_WRITE = 4096
"""A reply this short leaves whole or not at all."""
_LEAST_BUFFER = 1024
"""What even an empty buffer costs to keep."""


class Attendant:
    def __init__(self, bench: Workbench, channel: Channel) -> None:
        self._bench, self._channel, self._slots = bench, channel, bench.slots
        self._buffers: dict[int, Buffer] = {}
        self._composed: dict[str, Kernel] = {}
        self._remembered: dict[str, Any] = {}
        """Pipelines to compose at their first launch, so that one which no longer can be fails no other call."""
        self._dropped: list[str] = []
        self._outputs: list[memoryview] = []
        self._launched = self._allocated = 0
        self._area: area.Area | None = None
        self._area_descriptor: int | None = None
        self._shared: area.Area | None = None
        """The area, while a request's arrays are in it."""
        self._resident_limit = "resident" if bench.session.runtime.backend.place == HOST else "gpu_resident"
        self._verbs: dict[str, Callable[..., Any]] = {
            "launch": self._launch,
            "kernel": self._kernel,
            "pipeline": self._pipeline,
            "remember": self._remembered.__setitem__,
            "put": self._put,
            "zeros": self._zeros,
            "read": self._read,
            "write": self._write,
            "share": self._share,
        }
        channel.patience = self._patience

    def serve(self) -> Error:
        """Until the connection must end. Returns why, for the supervisor to tell the client."""
        try:
            return self._serve()
        except BadFrame as bad:
            return ArgumentMismatch(str(bad))
        except TimeoutError:
            return self._past("slow", "the client stalled in a frame")
        except OSError:
            return Unreachable("the client hung up")

    def _serve(self) -> Error:
        channel, slots, verbs = self._channel, self._slots, self._verbs
        failed = False
        while True:
            request = channel.receive()
            slots[RESTING] = 0
            chained = verb = error = result = None
            try:
                chained, operations, freed, *is_shared = request
                self._shared = self._rewound() if any(is_shared) else None
                if slots[DRAINING] and not chained:
                    return Overloaded(wire.STOPPING)
                for handle in freed:
                    self._free(handle)
                for verb, *operands in () if chained and failed else operations:
                    result = verbs[verb](*operands)
            except Error as raised:
                error = raised
            except (TypeError, ValueError, LookupError, OverflowError) as raised:
                error = ArgumentMismatch(f"the request does not follow the protocol: {raised!r:.200}")
            failed = bool(error or (chained and failed))
            if error and verb == "launch":
                slots[status.FAILURES[error.code]] += 1
            if isinstance(error, KernelCrashed):
                return error  # The device's context is ruined.
            launched, self._launched, slots[LAUNCHED] = self._launched, 0, 0
            if error is None and self._outputs:
                self._send_arrays((None, launched, result))
            else:
                slots[REPLYING] = result is not None
                channel.send((error.to_problem(), launched, None) if error else (None, launched, result))
            self._outputs.clear()
            self._allocated = slots[REPLYING] = 0
            slots[RESTING] = monotonic()
            self._bench.show_caches_at_times()

    def _send_arrays(self, header: Any) -> None:
        slots, size, started = self._slots, sum(map(len, self._outputs)), monotonic()
        slots[REPLYING] = size > _ONE_WRITE and not self._shared
        self._channel.send(header, () if self._shared else self._outputs)
        slots[status.BYTES_OUT] += size
        slots[TRANSFER_SECONDS] += monotonic() - started

    def _patience(self) -> float | None:
        """The supervisor sees to a client that is idle."""
        if not self._channel.is_between_frames:
            return float(self._bench.limits["slow"])
        self._bench.show_caches()
        return None

    def _launch(self, name: str, values: list[Any]) -> None:
        bench = self._bench
        kernel = bench.kernels.get(name) or self._composed.get(name) or self._first_use(name)
        for position, arg in kernel.contract.buffer_positions:
            value = values[position]
            if type(value) is int and value in self._buffers:
                values[position] = self._buffers[value]
            elif type(value) is dict:
                values[position] = self._travelling(arg, value["shape"])
            elif value is None:
                if not arg.optional:
                    raise ArgumentMismatch(f"{kernel.name}: {arg.name} is missing")
            else:
                values[position] = self._resident(value)
        bench.launch(kernel.name, kernel, values)
        self._launched = self._slots[LAUNCHED] = self._launched + 1

    def _first_use(self, name: str) -> Kernel:
        if name not in self._remembered:
            return self._bench.kernel(name)
        self._pipeline(name, self._remembered[name])
        return self._composed[name]

    def _kernel(self, target: str, version: int | None) -> Any:
        kernel = self._bench.load(target, version)
        self._bench.keep(wire.stamped(kernel.variant), kernel)
        return kernel.variant.to_data(), self._bench.session.device.units

    def _pipeline(self, name: str, record: Any) -> int:
        # Launches of those that the client has let go of may have been queued until now.
        while self._dropped:
            self._composed.pop(dropped := self._dropped.pop(), None)
            self._remembered.pop(dropped, None)
        self._composed[name] = self._bench.compose(Variant({**record, "format": PIPELINE}))
        return self._bench.session.device.units

    def _put(self, handle: int, dtype: str, shape: Any) -> None:
        element, extents = DTYPES[dtype], check_shape(shape)
        self._keep(handle, element, extents, lambda: self._bench.session.put(self._incoming(element, extents)))

    def _zeros(self, handle: int, dtype: str, shape: Any) -> None:
        extents = check_shape(shape)
        self._keep(handle, DTYPES[dtype], extents, lambda: self._bench.session.zeros(extents, dtype))

    def _keep(self, handle: int, dtype: DType, shape: Shape, make: Callable[[], Buffer]) -> None:
        self._free(handle)
        size, held = max(arrays.size_of(dtype, shape), _LEAST_BUFFER), int(self._slots[status.RESIDENT_BYTES])
        if held + size > self._bench.limits[self._resident_limit]:
            raise self._past(self._resident_limit, f"the connection's buffers take {held} bytes, and this one {size}")
        self._buffers[handle] = make()
        self._slots[status.RESIDENT_BYTES] += size

    def _free(self, handle: int | str) -> None:
        if isinstance(handle, str):
            self._dropped += [handle] * (handle in self._composed or handle in self._remembered)
        elif (buffer := self._buffers.pop(handle, None)) is not None:
            self._slots[status.RESIDENT_BYTES] -= max(buffer.nbytes, _LEAST_BUFFER)

    def _read(self, reference: Any) -> None:
        buffer = self._resident(reference)
        array = self._host_array(buffer.element, buffer.shape, zeroed=False)
        buffer.memory.read(buffer, array)
        self._outputs.append(arrays.as_bytes(array))

    def _write(self, reference: Any) -> None:
        buffer = self._resident(reference)
        buffer.write(self._incoming(buffer.element, buffer.shape))

    def _resident(self, reference: Any) -> Buffer:
        handle, *rows = reference if type(reference) is list else [reference]
        if handle not in self._buffers:
            raise BufferLost("the buffer is gone: a fault, a restart or idleness ended its worker, or its batch failed")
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
        array = self._incoming(arg.dtype, shape) if arg.is_read else self._host_array(arg.dtype, shape, zeroed=True)
        if arg.is_written:
            self._outputs.append(arrays.as_bytes(array))
        return array

    def _incoming(self, dtype: DType, shape: Shape) -> HostArray:
        size = arrays.size_of(dtype, shape)
        if self._shared:
            array = self._host_array(dtype, shape, zeroed=False)
            self._slots[status.BYTES_IN] += size
            return array
        if size > self._channel.unread:
            raise ArgumentMismatch(f"the request lacks the bytes of {dtype}{list(shape)}")
        array, started = self._host_array(dtype, shape, zeroed=False), monotonic()
        self._channel.read_into(arrays.as_bytes(array))
        self._slots[status.BYTES_IN] += size
        self._slots[TRANSFER_SECONDS] += monotonic() - started
        return array

    def _host_array(self, dtype: DType, shape: Shape, *, zeroed: bool) -> HostArray:
        self._allocated += (size := arrays.size_of(dtype, shape))
        if self._allocated > self._bench.limits["allocation"]:
            raise self._past("allocation", f"the call's arrays take {self._allocated} bytes")
        if not self._shared:
            return self._bench.host_array(dtype, shape, zeroed=zeroed)
        array = self._shared.take(arrays.numpy_dtype(dtype), shape, size)
        if zeroed:
            array.reshape(-1).view("u1").fill(0)
        return array

    def _share(self, secret: str, size: int) -> tuple[int, int] | None:
        """In place of the area that it had. It stays between calls, so it is bounded as idle pooled memory is."""
        if size > self._bench.session.runtime.host_pool.max_idle_bytes:
            return None
        try:
            descriptor = area.create(secret, size)
        except OSError:
            return None
        if self._area_descriptor is not None:
            os.close(self._area_descriptor)
        self._area, self._area_descriptor, self._area_size = None, descriptor, size
        return os.getpid(), self._area_descriptor

    def _rewound(self) -> area.Area:
        """It takes memory only once the client has found that it can use it."""
        if self._area_descriptor is None:
            raise ArgumentMismatch("the request's arrays are in shared memory, but there is none")
        self._area = self._area or area.Area(self._area_descriptor, self._area_size)
        self._area.rewind()
        return self._area

    def _past(self, limit: str, cause: str) -> LimitExceeded:
        self._slots[status.REFUSALS[limit]] += 1
        return LimitExceeded(f"{cause}; {wire.limit(limit, self._bench.limits[limit])}")
