"""The one binder: it turns a call into a launch, here, over a connection or on a worker."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol, cast, runtime_checkable

from kerndex.formats.arguments import ScalarArg
from kerndex.formats.contract import Contract
from kerndex.formats.dtypes import Scalar
from kerndex.formats.errors import ArgumentMismatch, Error, suggest
from kerndex.formats.geometry import Geometry
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.batches import Batches
from kerndex.launch.call import Call, check_call, check_overlap, may_coincide
from kerndex.launch.dispatch import Dispatch, bound_call
from kerndex.launch.plan import Operand, Plan

MAX_PLANS = 1024


class BoundCall(Protocol):
    """A call that was checked once. It holds its arrays, and each call of it launches on them again."""

    geometry: Geometry | None
    """None if there is nothing to launch, or if a worker derives it."""

    outputs: Any
    """What each call returns."""

    def __call__(self) -> Any: ...


@runtime_checkable
class Kernel(Protocol):
    """Call it with the contract's arguments, by name or by position. It returns the buffers that it writes."""

    name: str
    variant: Variant
    contract: Contract

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def bind(self, /, *args: Any, **kwargs: Any) -> BoundCall: ...


class Executor(Protocol):
    """Where one kernel's checked calls go."""

    variant: Variant
    place: Hashable
    units: int
    operands: Sequence[Operand]

    def prepare(self, call: Call) -> Plan: ...


def make_kernel(executor: Executor, batches: Batches) -> Kernel:
    variant = executor.variant
    scope = Binder(executor, batches).scope
    dispatch = Dispatch(variant, executor.operands)
    bind = cache(lambda: dispatch.binder(scope))
    # A plain function, because calling an object with keywords costs a fifth of a launch more.
    kernel = dispatch.launcher(scope)
    kernel.__name__ = kernel.__qualname__ = variant.key.name
    kernel.__doc__ = "\n".join([variant.doc, "", *map(str, variant.contract.args)]).strip()
    vars(kernel).update(
        name=variant.key.name,
        variant=variant,
        contract=variant.contract,
        bind=lambda *args, **kwargs: bind()(*args, **kwargs),
    )
    return cast(Kernel, kernel)


def miscalled(names: Sequence[str], by_position: int, left_over: Sequence[str]) -> ArgumentMismatch:
    """For a call with too many arguments, or with keywords that are `left_over`."""
    if not left_over:
        return ArgumentMismatch(f"it takes {len(names)} arguments ({', '.join(names)}), but got {by_position}")
    if (name := left_over[0]) in names:
        return ArgumentMismatch(f"{name} is given both by position and by name")
    return ArgumentMismatch(f"there is no argument {name!r:.80}; {suggest(name, names)}")


class Binder:
    """All that a kernel's unrolled function leaves to ordinary code."""

    def __init__(self, executor: Executor, batches: Batches) -> None:
        self.recent: Plan | SimpleNamespace = SimpleNamespace(key=None, matches=None)
        self._executor, self._batches = executor, batches
        self._contract = executor.variant.contract
        self._plans: dict[Hashable, Plan] = {}
        self._outputs = [position for position, arg in self._contract.buffer_positions if arg.is_written]

    @property
    def scope(self) -> dict[str, Any]:
        """The globals of the unrolled functions."""
        return {
            "binder": self,
            "readers": arrays.READERS,
            "read": arrays.read,
            "batches": self._batches.open,
            "count": self._batches.count,
            "Error": Error,
        }

    def plan(self, key: tuple[Hashable, ...], values: Sequence[Any]) -> Plan:
        """`key` has the form of each buffer, then the integers that checks depend on."""
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(key, values)
        self.recent = plan
        return plan

    def run(self, plan: Plan, values: list[Any], addresses: list[int]) -> Any:
        result = self._complete(plan.call, values, addresses)
        plan.run(values, addresses)
        return result

    def freeze(self, plan: Plan, values: list[Any], addresses: list[int]) -> BoundCall:
        result = self._complete(plan.call, values, addresses)
        watches = [
            (watch, addresses[slot.position], slot.position)
            for slot in plan.call.slots
            if (watch := slot.layout.library.watch(values[slot.position]))
        ]
        again = bound_call(self.scope, plan.freeze(values, addresses), watches, result)
        vars(again).update(geometry=plan.geometry, outputs=result, holds=(plan, values))
        return cast(BoundCall, again)

    def convert(self, position: int, value: object) -> Scalar:
        arg = cast(ScalarArg, self._contract.args[position])
        return arg.dtype.convert(arg.name, value)

    def refuse(self, surplus: Sequence[Any], unknown: Mapping[str, Any]) -> NoReturn:
        names = [arg.name for arg in self._contract.args]
        if not surplus and (name := next(iter(unknown))) in self._contract.dimensions:
            raise ArgumentMismatch(f"{name} is not an argument: it is read from the arrays' shapes")
        raise miscalled(names, len(names) + len(surplus), [] if surplus else [*unknown])

    def refuse_twice(self, position: int) -> NoReturn:
        raise miscalled(names := [self._contract.args[position].name], 1, names)

    def refuse_moved(self, position: int) -> NoReturn:
        raise ArgumentMismatch(f"{self._contract.args[position].name} has moved since bind(); bind it again")

    def blame(self, error: Error) -> None:
        """Name the kernel and the call. A worker's error has both already, and may be an earlier call's."""
        if not error.is_remote:
            error.within(self._executor.variant.key.name)
            error.index = self._batches.position()

    def _new_plan(self, key: tuple[Hashable, ...], values: Sequence[Any]) -> Plan:
        executor, contract = self._executor, self._contract
        call = check_call(executor.variant, values, executor.place, executor.units)
        plan = executor.prepare(call)
        spans = {slot.arg.name: slot.high for slot in call.slots}
        plan.key, plan.matches = key, None
        plan.spans = tuple([spans.get(name, 0) for name in contract.buffers])
        plan.may_coincide = bool(contract.in_place) and all(
            may_coincide(contract, first, second)
            for first, second in combinations(call.slots, 2)
            if {first.arg.name, second.arg.name} in contract.in_place
        )
        if not all(slot.given and slot.in_place for slot in plan.call.slots):
            plan.launch = None
        libraries = {slot.layout.library for slot in call.slots}
        given = [values[slot.position] for slot in call.slots if slot.given]
        if len(libraries) == 1 and len(given) == len(contract.buffers) and (known := libraries.pop().recogniser(given)):
            plan.matches, plan.address = known
        return plan

    def _complete(self, call: Call, values: list[Any], addresses: list[int]) -> Any:
        """Allocate the omitted buffers and check the addresses. Returns what the call returns."""
        for slot in call.slots:
            if not slot.given:
                like = None if call.template is None else values[call.template]
                value = values[slot.position] = slot.layout.library.zeros(like, slot.arg.dtype, slot.layout.shape)
                addresses[slot.position] = arrays.address_of(value)
                if slot.arg.fill:
                    slot.layout.library.fill(value, slot.arg.fill)
            elif addresses[slot.position] % slot.alignment and slot.size and not slot.layout.is_host_array:
                raise ArgumentMismatch(f"{slot.arg.name} must be aligned to {slot.alignment} bytes, and is not")
        check_overlap(self._contract, call, values, addresses)
        outputs = tuple([values[position] for position in self._outputs])
        return outputs[0] if len(outputs) == 1 else outputs or None
