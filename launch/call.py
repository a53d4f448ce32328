"""Holds a call against its contract, as far as that can be done without addresses or a device."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from kerndex.formats.arguments import BufferArg
from kerndex.formats.contract import Contract, Shape
from kerndex.formats.errors import ArgumentMismatch, LimitExceeded, about
from kerndex.formats.expressions import UNITS
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HOST, NUMPY, Layout
from kerndex.launch.buffer import Buffer

_MOST_BYTES = 1 << 48


class Slot(NamedTuple):
    """A buffer that the kernel will get."""

    position: int
    arg: BufferArg
    layout: Layout
    given: bool
    """If not, it is to be allocated."""
    alignment: int
    in_place: bool
    """Whether it can be used where it lies, if its address is aligned. If not, it is copied."""
    low: int
    high: int
    """Its bytes lie between these offsets from its address."""

    @property
    def size(self) -> int:
        return arrays.size_of(self.arg.dtype, self.layout.shape)

    @property
    def is_dense(self) -> bool:
        return self.layout.strides == arrays.dense_strides(self.arg.dtype, self.layout.shape)


class Call(NamedTuple):
    """What follows from a call's layouts and integers. It holds for every call that has the same."""

    slots: list[Slot]
    integers: dict[str, int]
    template: int | None
    """The position of the array that allocated outputs take after."""

    @property
    def is_empty(self) -> bool:
        """Whether there are outputs, and all are empty: then there is nothing to launch."""
        sizes = [slot.size for slot in self.slots if slot.arg.is_written]
        return bool(sizes) and not any(sizes)


def check_call(variant: Variant, values: Sequence[Any], place: Hashable, units: int) -> Call:
    contract = variant.contract
    integers, layouts = {UNITS: units, **variant.constants}, {}
    template, template_layout = None, None
    for position, (arg, value) in enumerate(zip(contract.args, values, strict=True)):
        if value is None:
            continue
        if isinstance(arg, BufferArg):
            layout = layouts[arg.name] = _checked_layout(arg, value, place)
            if template_layout is None or _rank(layout) > _rank(template_layout):
                template, template_layout = position, layout
        elif arg.name in variant.names:
            integers[arg.name] = int(arg.dtype.convert(arg.name, value))

    shapes = contract.resolve({name: layout.shape for name, layout in layouts.items()}, integers)
    for name, scalar in contract.scalars.items():
        if name in variant.names:
            scalar.dtype.convert(name, integers.get(name))  # One that was inferred may be too big, or missing.

    slots = []
    for position, arg in contract.buffer_positions:
        if arg.name in shapes:
            layout = layouts.get(arg.name) or _allocated_layout(arg, shapes[arg.name], template_layout)
            slots.append(_slot(variant, position, arg, layout, arg.name in layouts, place))
    return Call(slots, integers, template)


def check_overlap(contract: Contract, call: Call, values: Sequence[Any], addresses: Sequence[int]) -> None:
    """Refuse an output that shares memory with another argument. `addresses` goes by position too."""
    for index, first in enumerate(call.slots):
        for second in call.slots[:index]:
            gap = addresses[first.position] - addresses[second.position]
            if (
                second.low - first.high < gap < second.high - first.low
                and (first.arg.is_written or second.arg.is_written)
                and first.layout.place == second.layout.place
                and first.size
                and second.size
                and not (gap == 0 and may_coincide(contract, first, second))
                and (
                    not (first.layout.is_host_array and second.layout.is_host_array)
                    or arrays.may_share(*(arrays.as_host(values[each.position]) for each in (first, second)))
                )
            ):
                raise ArgumentMismatch(f"{second.arg.name} and {first.arg.name} overlap, and the kernel writes to one")


def may_coincide(contract: Contract, first: Slot, second: Slot) -> bool:
    """Whether two buffers that start at the same address are one array, and are allowed to be."""
    one, other = ((slot.arg.dtype, slot.layout.shape, slot.layout.strides) for slot in (first, second))
    return {first.arg.name, second.arg.name} in contract.in_place and one == other


def _checked_layout(arg: BufferArg, value: Any, place: Hashable) -> Layout:
    with about(arg.name):
        layout = arrays.layout_of(value)
    if layout.dtype != arg.dtype:
        held = getattr(layout.dtype, "long_name", layout.dtype)
        raise ArgumentMismatch(f"{arg.name} holds {held}, but is declared {arg.dtype} ({arg.dtype.long_name})")
    if layout.place != place and not layout.is_host_array:
        raise ArgumentMismatch(f"{arg.name} is on {layout.place}, but the kernel runs on {place}")
    if arg.is_written and not layout.writable:
        raise ArgumentMismatch(f"{arg.name} is read-only, but the kernel writes to it")
    return layout


def _rank(layout: Layout) -> tuple[bool, bool]:
    return layout.place != HOST, layout.library is Buffer.library


def _allocated_layout(arg: BufferArg, shape: Shape, like: Layout | None) -> Layout:
    if (size := arrays.size_of(arg.dtype, shape)) > _MOST_BYTES:
        raise LimitExceeded(f"there is no memory for {arg.name}, {arg.dtype}{list(shape)}, {size} bytes")
    library, place = (like.library, like.place) if like else (NUMPY, HOST)
    return Layout(library, place, arg.dtype, shape, arrays.dense_strides(arg.dtype, shape))


def _slot(variant: Variant, position: int, arg: BufferArg, layout: Layout, given: bool, place: Hashable) -> Slot:
    alignment = variant.alignment(arg.name)
    dense = arrays.dense_strides(arg.dtype, layout.shape)
    if layout.strides != dense:
        # A stride that is never taken may be anything; tell the kernel the usual one.
        empty = 0 in layout.shape
        axes = zip(layout.shape, layout.strides, dense, strict=True)
        layout = layout._replace(strides=tuple(usual if empty or n == 1 else own for n, own, usual in axes))
    if layout.strides == dense:
        size = arrays.size_of(arg.dtype, layout.shape)
        # An empty array's address may be null, which would tell the kernel that it was left out.
        in_place = layout.place == place and not (arg.optional and not size)
        return Slot(position, arg, layout, given, alignment, in_place, 0, size)

    if arg.is_written and _may_repeat(layout, arg.dtype.size):
        raise ArgumentMismatch(f"{arg.name} has elements that share memory, but the kernel writes to it")
    reaches = [(extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    in_place = layout.place == place and _is_told(variant, arg, layout, dense, alignment)
    if not in_place and layout.place != HOST:
        raise ArgumentMismatch(f"{arg.name} is not contiguous (strides {layout.strides} bytes), and is on a device")
    return Slot(position, arg, layout, given, alignment, in_place, low, high + arg.dtype.size)


def _is_told(variant: Variant, arg: BufferArg, layout: Layout, dense: Shape, alignment: int) -> bool:
    """Whether the entry receives the stride of every axis from the first to the last that is not dense."""
    last = max(axis for axis, stride in enumerate(layout.strides) if stride != dense[axis])
    return arg.access != "zeroed" and all(
        layout.shape[axis] == 1
        or ((arg.name, axis) in variant.strides.values() and stride >= 0 and stride % alignment == 0)
        for axis, stride in enumerate(layout.strides[: last + 1])
    )


def _may_repeat(layout: Layout, itemsize: int) -> bool:
    """Whether two indices may reach the same bytes, as in a broadcast or a sliding window."""
    reach = itemsize
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False
