"""One launch with every buffer between guards, and its outputs poisoned."""

import math
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kerndex.formats.arguments import BufferArg
from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer
from kerndex.launch.conformance.cases import Case
from kerndex.launch.conformance.judging import as_words, element
from kerndex.launch.session import Session

GUARD = 1 << 16
_PATTERN = np.random.default_rng(0).integers(2, 255, 3 * GUARD, np.uint8)
"""Without 0, 1 and 255, which are what a stray write most often leaves."""
_POISONS = (0xFF, 0x5B)
"""The first is NaN in every float type, so it also shows an output that is read."""


class Fault(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        self.kind, self.detail = kind, detail


class _Guarded(NamedTuple):
    whole: Buffer
    """Of bytes."""
    view: Buffer
    before: HostArray
    after: HostArray


def _arithmetic(one: float = 1.0) -> bytes:
    """Python computes in whatever mode a kernel has left. A third rounds down, and a tenth up."""
    return struct.pack("3d", 5e-324 * one, one / 3, one / 10)


_USUAL = _arithmetic()


def run_guarded(session: Session, kernel: Kernel, case: Case, given: Mapping[str, Any]) -> dict[str, HostArray]:
    """The outputs. Raises `Fault` if the kernel breaks a rule of memory."""
    outputs = _launch(session, kernel, case, given, _POISONS[0])
    poisoned = (name for name in outputs if kernel.contract.buffers[name].access == "out" and name not in case.in_place)
    suspect = {name: mask for name in poisoned if (mask := _holds(outputs[name], _POISONS[0])).any()}
    # The poison may be the right value. Then another poison is overwritten with it.
    again = _launch(session, kernel, case, given, _POISONS[1]) if suspect else {}
    for name, mask in suspect.items():
        if len(unwritten := np.flatnonzero(mask & _holds(again[name], _POISONS[1]))):
            others = f", nor {len(unwritten) - 1:,} more" * (len(unwritten) > 1)
            raise Fault("unwritten", f"it never wrote {element(name, outputs[name], int(unwritten[0]))}{others}")
    return outputs


def _launch(
    session: Session, kernel: Kernel, case: Case, given: Mapping[str, Any], poison: int
) -> dict[str, HostArray]:
    buffers = {name: arg for name, arg in kernel.contract.buffers.items() if name in given}
    source, shared = case.in_place or (None, None)
    guarded = {}
    for number, (name, arg) in enumerate(buffers.items()):
        if name != shared:
            alignment = max(kernel.variant.alignment(each) for each in (case.in_place if name == source else [name]))
            guarded[name] = _guard(session, arg, given[name], GUARD + alignment * case.is_loose, poison, number)
    guarded |= {shared: guarded[source]} if shared and source else {}
    kernel(**{**given, **{name: each.view for name, each in guarded.items()}})
    if _arithmetic() != _USUAL:
        raise Fault("float_mode", "it left the processor flushing subnormals to zero, or rounding in another way")
    outputs = {}
    for name in (name for name in buffers if name != source):
        whole, view = guarded[name].whole.numpy(), guarded[name].view
        start, end = view.offset, view.offset + view.nbytes
        for side, stray in (
            ("before the start", np.flatnonzero((whole[:start] != guarded[name].before)[::-1])),
            ("past the end", np.flatnonzero(whole[end:] != guarded[name].after)),
        ):
            if len(stray):
                raise Fault("out_of_bounds", f"it wrote from {stray[0] + 1} to {stray[-1] + 1} bytes {side} of {name}")
        after = whole[start:end].view(view.dtype).reshape(view.shape)
        if buffers[name].is_written:
            outputs[name] = after
        elif not np.array_equal(as_words(after), as_words(given[name])):
            flat = int(np.argmax(as_words(after) != as_words(given[name])))
            raise Fault("input_changed", f"it changed the input {element(name, after, flat)}")
    return outputs


def _guard(session: Session, arg: BufferArg, value: Any, start: int, poison: int, number: int) -> _Guarded:
    shape = value.shape if arg.is_read else value
    whole = np.empty(start + (size := arg.dtype.size * math.prod(shape)) + GUARD, np.uint8)
    # Each buffer has guards of its own, or a copy that overruns two of them would change nothing.
    before, after = _PATTERN[251 * number :][:start], _PATTERN[GUARD + 251 * number :][:GUARD]
    whole[:start], whole[start + size :] = before, after
    whole[start : start + size] = np.frombuffer(arrays.as_bytes(value), np.uint8) if arg.is_read and size else poison
    placed = session.put(whole)
    return _Guarded(placed, Buffer(placed.memory, arg.dtype, shape, start), before, after)


def _holds(array: HostArray, poison: int) -> HostArray:
    mask: HostArray = as_words(array) == int.from_bytes(bytes([poison]) * array.itemsize)
    return mask
