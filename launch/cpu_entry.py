"""Calls a CPU entry by each of the ABIs."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kerndex.formats.dtypes import U32_MAX
from kerndex.formats.errors import LimitExceeded
from kerndex.formats.geometry import Geometry, Limits
from kerndex.formats.variant import COUNTS, Variant
from kerndex.launch.backend import Frozen, Launcher, Stream
from kerndex.launch.call import Call
from kerndex.launch.cpu_grid import GridRunner, grid_span, range_span
from kerndex.launch.cpu_prototype import Prototype
from kerndex.launch.frames import as_pointer, make_frame


class _Launcher(NamedTuple):
    launch: Callable[..., object]
    freeze: Callable[[Sequence[Any]], Frozen]


class CpuEntry:
    limits = Limits((U32_MAX,) * 3, (U32_MAX,) * 3, U32_MAX**3, U32_MAX, 1)

    def __init__(self, library: object, address: int, variant: Variant, units: int) -> None:
        self._library, self._variant, self._units = library, variant, units
        self._prototype = Prototype(variant.params)
        extra = [ctypes.c_void_p] if variant.abi == "grid" else []
        self._typed = ctypes.CFUNCTYPE(None, *self._prototype.types, *extra)(address)
        self._untyped = ctypes.CFUNCTYPE(None)(address)
        """Takes values that are converted already, at a third of the cost."""
        self._untyped.argtypes = None  # type: ignore[assignment]

    def launcher(self, geometry: Geometry, stream: Stream, call: Call) -> Launcher:
        if count := self._variant.count:
            total = int(COUNTS[self._variant.abi].convert(str(count), count.evaluate(call.integers)))
            if self._variant.abi == "params":
                return self._with_pointers(lambda values: self._untyped(*values, total))
            runner = GridRunner(geometry, range_span(geometry, total), self._units)
            return self._with_pointers(partial(runner.run, self._untyped))
        if self._variant.abi == "plain":
            return _Launcher(self._with_structs if self._prototype.has_structs else self._typed, self._freeze_plain)
        if (blocks := math.prod(geometry.grid)) >= 2**64:
            raise LimitExceeded(f"the grid has {blocks} blocks, but the CPU allows {2**64 - 1}")
        run = GridRunner(geometry, grid_span(geometry), self._units).run
        typed, untyped = self._typed, self._untyped

        def launch(*operands: Any) -> None:
            run(typed, self._prototype.gather(operands) if self._prototype.has_structs else operands)

        return _Launcher(launch, lambda operands: Frozen(run, (untyped, self._converted(operands))))

    def _with_structs(self, *operands: Any) -> None:
        self._typed(*self._prototype.gather(operands))

    def _freeze_plain(self, operands: Sequence[Any]) -> Frozen:
        return Frozen(self._untyped, (*self._converted(operands),))

    def _with_pointers(self, start: Callable[[tuple[Any]], object]) -> Launcher:
        """`start` takes the array of pointers, as the one value that comes before its counts."""
        idle: list[tuple[Callable[..., None], tuple[Any]]] = []

        def new_frame() -> tuple[Callable[..., None], tuple[Any]]:
            fill, pointer = make_frame(self._variant.block)
            return fill, (as_pointer(pointer),)

        def launch(*operands: Any) -> None:
            try:
                frame = idle.pop()
            except IndexError:
                frame = new_frame()
            frame[0](*operands)
            start(frame[1])
            idle.append(frame)

        def freeze(operands: Sequence[Any]) -> Frozen:
            fill, values = new_frame()
            fill(*operands)
            again = partial(start, values)
            vars(again)["memory"] = fill
            return Frozen(again)

        return _Launcher(launch, freeze)

    def _converted(self, operands: Sequence[Any]) -> list[Any]:
        values = zip(self._prototype.types, self._prototype.gather(operands), strict=True)
        return [kind.from_param(value) for kind, value in values]
