"""A pipeline's call, spelled out: every launch checked and planned, and every scratch buffer given its place."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from kerndex.formats.arguments import ScalarArg
from kerndex.formats.contract import Shape
from kerndex.formats.dtypes import DType
from kerndex.formats.errors import ArgumentMismatch, about
from kerndex.formats.expressions import Expression
from kerndex.formats.linking import scratch_shapes
from kerndex.formats.stages import Given, View
from kerndex.formats.variant import MAX_ALIGNMENT
from kerndex.launch import arrays
from kerndex.launch.backend import Clear, Stream, Work
from kerndex.launch.buffer import Buffer, Memory
from kerndex.launch.call import Call, check_call, check_overlap
from kerndex.launch.execution import LocalExecutor, LocalPlan

if TYPE_CHECKING:
    from kerndex.launch.pipeline import PipelineExecutor


class _Place(NamedTuple):
    root: int
    """The position of one of the call's buffers; or, past those, the number of a scratch buffer."""
    offset: int
    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return arrays.size_of(self.dtype, self.shape)


class _Passed(NamedTuple):
    """A scalar of the call's, whose value no check depends on."""

    position: int
    dtype: DType


class _Step(NamedTuple):
    plan: LocalPlan | None
    """None clears the one place."""
    given: list[Any]
    """By position: a `_Place`, a `_Passed`, a value, or None."""


class Schedule:
    def __init__(self, executor: "PipelineExecutor", call: Call, stream: Stream) -> None:
        self._backend, self._stream, contract = executor.runtime.backend, stream, executor.variant.contract
        self._first_scratch, self._scratch_sizes = len(contract.args), list[int]()
        self._steps: list[_Step] = []
        self._planned: dict[Hashable, tuple[Call, LocalPlan | None]] = {}
        self._unwritten = {slot.position: slot.size for slot in call.slots if slot.arg.access == "out"}
        """The sizes of the outputs and scratch that no step has met yet, by root."""
        named: dict[str, Any] = {arg.name: _Passed(position, arg.dtype) for position, arg in enumerate(contract.args)}
        named |= dict.fromkeys(contract.buffers)
        named |= {slot.arg.name: _Place(slot.position, 0, slot.arg.dtype, slot.layout.shape) for slot in call.slots}
        self._unroll(executor, named, call.integers)
        self._offsets, self.scratch_size = self._lay_out()
        self.can_record = all(step.plan.can_record for step in self._steps if step.plan)

    def run(self, operands: Sequence[Any], scratch: int, stream: int) -> None:
        for step, values in self._filled(operands, scratch):
            if step.plan:
                step.plan.run(values, values)
            else:
                self._backend.clear(values[0], step.given[0].size, stream)

    def work(self, operands: Sequence[Any], scratch: int) -> Iterator[Work]:
        for step, values in self._filled(operands, scratch):
            yield from step.plan.work(values, values) if step.plan else [Clear(values[0], step.given[0].size)]

    def _filled(self, operands: Sequence[Any], scratch: int) -> Iterator[tuple[_Step, list[Any]]]:
        """Each step with its arguments. A buffer's is its address, so the one list serves as values and addresses."""
        roots = [*operands, *(scratch + offset for offset in self._offsets)]

        def fill(given: Any) -> Any:
            if type(given) is _Place:
                return roots[given.root] + given.offset
            if type(given) is _Passed:
                return given.dtype.rounded(operands[given.position])
            return 0 if given is None else given

        return ((step, [*map(fill, step.given)]) for step in self._steps)

    def _unroll(self, pipeline: "PipelineExecutor", named: dict[str, Any], integers: Mapping[str, int]) -> None:
        for name, shape in scratch_shapes(pipeline.stages, integers).items():
            root = self._first_scratch + len(self._scratch_sizes)
            named[name] = _Place(root, 0, pipeline.stages.scratch[name].dtype, shape)
            self._scratch_sizes.append(named[name].size)
            self._unwritten[root] = named[name].size
        for stage, executor in pipeline.order:
            with about(stage):
                contract = executor.variant.contract
                given = [_resolve(stage.args.get(arg.name), named, integers) for arg in contract.args]
                call, plan = self._check(executor, given)
                given = [
                    arg.dtype.convert(arg.name, each)
                    if isinstance(arg, ScalarArg) and type(each) in (int, float)
                    else each
                    for arg, each in zip(contract.args, given, strict=True)
                ]
                if plan:
                    self._add(_Step(plan, given))
                elif not call.is_empty:
                    self._unroll_inner(executor, call, given)

    def _unroll_inner(self, pipeline: Any, call: Call, given: list[Any]) -> None:
        for slot in call.slots:
            if slot.arg.access == "zeroed":
                self._add(_Step(None, [given[slot.position]]))
        named = {
            arg.name: arg.dtype.rounded(each) if type(each) is float else each
            for arg, each in zip(pipeline.variant.contract.args, given, strict=True)
        }
        self._unroll(pipeline, named, call.integers)

    def _add(self, step: _Step) -> None:
        for place in (each for each in step.given if type(each) is _Place):
            # What no stage writes of a buffer that is written in parts must not be whatever was there before.
            if place.size < (whole := self._unwritten.pop(place.root, 0)):
                self._steps.append(_Step(None, [_Place(place.root, 0, place.dtype, (whole // place.dtype.size,))]))
        self._steps.append(step)

    def _check(self, executor: LocalExecutor, given: list[Any]) -> tuple[Call, LocalPlan | None]:
        """The binder's own checks, on stand-ins for the buffers. Stages that are alike share a plan."""
        variant, nowhere = executor.variant, _Nowhere(executor.place)
        values = [
            Buffer(nowhere, each.dtype, each.shape) if type(each) is _Place else None if type(each) is _Passed else each
            for each in given
        ]
        key = executor, *(each.shape if isinstance(each, Buffer) else each for each in values)
        if key not in self._planned:
            call = check_call(variant, values, executor.place, executor.units)
            self._planned[key] = (
                call,
                None if call.is_empty or variant.stages else LocalPlan(executor, call, self._stream),
            )
        call, plan = self._planned[key]
        # Any two roots are apart: the pipeline's own call has been checked for that.
        addresses = [(each.root + 1 << 64) + each.offset if type(each) is _Place else 0 for each in given]
        check_overlap(variant.contract, call, values, addresses)
        for slot in call.slots:
            if addresses[slot.position] % slot.alignment and slot.size:
                raise ArgumentMismatch(
                    f"{slot.arg.name} must be aligned to {slot.alignment} bytes, and that part is not"
                )
        return call, plan

    def _lay_out(self) -> tuple[list[int], int]:
        """Each scratch buffer's offset in one block, and its size. A place is free again after its last use."""
        uses = [
            {place.root - self._first_scratch for place in _scratch_of(s, self._first_scratch)} for s in self._steps
        ]
        last = {number: index for index, numbers in enumerate(uses) for number in numbers}
        offsets, living, total = [0] * len(self._scratch_sizes), dict[int, tuple[int, int]](), 0
        for index, numbers in enumerate(uses):
            for number in sorted(numbers - living.keys()):
                size, start = self._scratch_sizes[number], 0
                for begin, end in sorted(living.values()):
                    if start + size <= begin:
                        break
                    start = max(start, end + -end % MAX_ALIGNMENT)
                offsets[number], living[number], total = start, (start, start + size), max(total, start + size, 1)
            for number in numbers:
                if last[number] == index:
                    del living[number]
        return offsets, total


def _scratch_of(step: _Step, first_scratch: int) -> Iterator[_Place]:
    return (each for each in step.given if type(each) is _Place and each.root >= first_scratch)


def _resolve(given: Given | None, named: Mapping[str, Any], integers: Mapping[str, int]) -> Any:
    if isinstance(given, View):
        if (whole := named[given.buffer.name]) is None:
            return None
        first, shape = given.place(whole.shape, integers)
        return whole._replace(offset=whole.offset + first * whole.dtype.size, shape=shape)
    if isinstance(given, ScalarArg):
        return integers.get(given.name, named[given.name])
    return given.evaluate(integers) if isinstance(given, Expression) else given


class _Nowhere(Memory):
    """Of a stand-in, which has a layout and no contents."""

    address = 0

    def __init__(self, place: Hashable) -> None:
        self.place = place

    def _refuse(self, *given: object) -> NoReturn:
        raise TypeError("a stand-in has no memory")

    read = write = sibling = release = _refuse  # type: ignore[assignment]
