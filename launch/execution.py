"""Carries out checked calls on a backend: works out the operands, and copies what is not in place."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from kerndex.formats.dtypes import DType
from kerndex.formats.geometry import Geometry
from kerndex.formats.params import Leaf
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.backend import Clear, Entry, Frozen, Launch, Launcher, Stream, Work
from kerndex.launch.buffer import Buffer
from kerndex.launch.call import Call, Slot
from kerndex.launch.plan import Operand, Plan
from kerndex.launch.pool import Block
from kerndex.launch.runtime import Runtime


class LocalExecutor(ABC):
    def __init__(self, runtime: Runtime, variant: Variant) -> None:
        self.runtime, self.variant = runtime, variant
        self.place: Hashable = runtime.backend.place
        self.units = runtime.backend.device.units
        self.positions = {arg.name: position for position, arg in enumerate(variant.contract.args)}
        self.leaves = variant.operands
        self.constants: list[Leaf] = []
        """The leaves whose values a plan settles."""
        operands = []
        for leaf in self.leaves:
            if leaf.kind == "pointer":
                operands.append(Operand("address", self.positions[leaf.name]))
            elif leaf.kind == "scalar" and leaf.name in self.positions and leaf.name not in variant.names:
                operands.append(Operand("value", self.positions[leaf.name]))
            else:
                operands.append(Operand("constant", len(self.constants)))
                self.constants.append(leaf)
        self.operands: Sequence[Operand] = operands
        self.references = [(index, leaf.name) for index, leaf in enumerate(self.leaves) if leaf.kind == "reference"]

    def prepare(self, call: Call) -> Plan:
        if not self.runtime.backend.takes_strides:
            call = call._replace(slots=[slot._replace(in_place=slot.in_place and slot.is_dense) for slot in call.slots])
        return _Nothing(call) if call.is_empty else LocalPlan(self, call)

    @abstractmethod
    def launcher(self, call: Call, stream: Stream) -> tuple[Geometry, Launcher]: ...


class KernelExecutor(LocalExecutor):
    def __init__(self, runtime: Runtime, variant: Variant, entry: Entry) -> None:
        super().__init__(runtime, variant)
        self._entry = entry

    def launcher(self, call: Call, stream: Stream) -> tuple[Geometry, Launcher]:
        self._entry.limits.check(geometry := self.variant.rule.derive(call.integers))
        return geometry, self._entry.launcher(geometry, stream, call)


class _Nothing(Plan):
    def run(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        pass


class LocalPlan(Plan):
    def __init__(self, executor: LocalExecutor, call: Call, stream: Stream | None = None) -> None:
        """A pipeline's stage is given its `stream`. Any other call goes by its arrays."""
        super().__init__(call)
        self._executor, self._backend = executor, executor.runtime.backend
        libraries = {slot.layout.library for slot in call.slots if slot.layout.place == executor.place}
        self._stream = stream or self._backend.stream({each.name: each.stream for each in libraries - {Buffer.library}})
        self.geometry, self._launcher = executor.launcher(call, self._stream)
        self.can_record = not executor.references and all(slot.in_place for slot in call.slots)
        self.constants = self._constants([slot for slot in call.slots if slot.in_place])
        self._zeroed = [slot for slot in call.slots if slot.arg.access == "zeroed"]
        if not self._zeroed and not executor.references:
            self.launch = self._launcher.launch

    def run(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        backend, pool, stream = self._backend, self._executor.runtime.pool, self._stream()
        copied, constants, addresses = self._to_copy(addresses), self.constants, list(addresses)
        if copied and self._executor.variant.strides:
            constants = self._constants([slot for slot in self.call.slots if slot not in copied])

        blocks: list[Block] = []
        for slot in copied:
            blocks.append(block := pool.take(slot.size))
            addresses[slot.position] = block.address
            if slot.arg.is_read and slot.size:
                backend.upload(block.address, arrays.as_host(values[slot.position]), stream)
            elif slot.arg.access == "out":
                # An element that the kernel fails to write must not show what the block held before.
                backend.clear(block.address, slot.size, stream)
        for slot in self._zeroed:
            backend.clear(addresses[slot.position], slot.size, stream)
        operands = self._operands(values, addresses, constants)
        for index, name in self._executor.references:
            dtype, value = self._scalar(name, values)
            blocks.append(block := pool.take(dtype.size))
            backend.upload(block.address, np.array(value, arrays.numpy_dtype(dtype)), stream)
            operands[index] = block.address

        self._launcher.launch(*operands)
        if not blocks:
            return
        # Wait first: if the kernel fails, the caller's arrays stay as they were.
        backend.synchronize(stream)
        for slot in copied:
            if slot.arg.is_written and slot.size:
                backend.download(arrays.as_host(values[slot.position]), addresses[slot.position], stream)
        for block in blocks:
            block.release(queue=None)

    def freeze(self, values: Sequence[Any], addresses: Sequence[int]) -> Frozen:
        if self._zeroed or self._executor.references or self._to_copy(addresses):
            return super().freeze(values, addresses)
        return self._launcher.freeze(self._operands(values, addresses, self.constants))

    def work(self, values: Sequence[Any], addresses: Sequence[int]) -> list[Work]:
        """What `run` would do, if it `can_record` and the addresses are aligned."""
        clears = [Clear(addresses[slot.position], slot.size) for slot in self._zeroed]
        return [*clears, Launch(self._launcher, self._operands(values, addresses, self.constants))]

    def _to_copy(self, addresses: Sequence[int]) -> list[Slot]:
        return [
            slot
            for slot in self.call.slots
            if not slot.in_place or (addresses[slot.position] % slot.alignment and slot.high)
        ]

    def _operands(self, values: Sequence[Any], addresses: Sequence[int], constants: Sequence[Any]) -> list[Any]:
        sources = {"address": addresses, "value": values, "constant": constants}
        return [sources[source][position] for source, position in self._executor.operands]

    def _constants(self, in_place: list[Slot]) -> list[Any]:
        variant, integers = self._executor.variant, self.call.integers
        if variant.strides:
            strides = {
                slot.arg.name: arrays.dense_strides(slot.arg.dtype, slot.layout.shape) for slot in self.call.slots
            }
            strides |= {slot.arg.name: slot.layout.strides for slot in in_place}
            integers = integers | {
                name: strides[buffer][axis] // variant.contract.buffers[buffer].dtype.size if buffer in strides else 0
                for name, (buffer, axis) in variant.strides.items()
            }
        constants = []
        for leaf in self._executor.constants:
            if leaf.expression:
                constants.append(leaf.dtype.convert(str(leaf.expression), leaf.expression.evaluate(integers)))
            else:
                constants.append(0 if leaf.kind == "reference" else self._scalar(leaf.name, ())[1])
        return constants

    def _scalar(self, name: str, values: Sequence[Any]) -> tuple[DType, Any]:
        variant = self._executor.variant
        if name in variant.static:
            return variant.static[name].dtype, variant.static[name].value
        value = self.call.integers[name] if name in variant.names else values[self._executor.positions[name]]
        return variant.contract.scalars[name].dtype, value
