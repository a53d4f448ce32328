"""A variant's params as ctypes takes them, structs included."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from typing import Any

from kerndex.formats.params import Param, lay_out, placed

_C_TYPES: dict[str, Any] = {
    "?": ctypes.c_bool,
    "b": ctypes.c_int8,
    "h": ctypes.c_int16,
    "i": ctypes.c_int32,
    "q": ctypes.c_int64,
    "B": ctypes.c_uint8,
    "H": ctypes.c_uint16,
    "I": ctypes.c_uint32,
    "Q": ctypes.c_void_p,  # The same register as a u64, and quicker to convert.
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
_INTEGER_REGISTERS, _FLOAT_REGISTERS = 6, 8


class Prototype:
    def __init__(self, params: Sequence[Param]) -> None:
        self._params, self._kinds = params, [_c_type(param) for param in params]
        self._split = _mishandled(params) if platform.machine() == "x86_64" else None
        self.has_structs = any(isinstance(param, list) for param in params)
        self.types = list(self._kinds)
        if self._split is not None:
            self.types[self._split : self._split + 1] = [ctypes.c_uint64, ctypes.c_double]

    def gather(self, operands: Sequence[Any]) -> list[Any]:
        """One value for each of `types`, from one for each leaf."""
        rest = iter(operands)
        values = [
            kind(*_nested(param, rest)) if isinstance(param, list) else next(rest)
            for kind, param in zip(self._kinds, self._params, strict=True)
        ]
        if self._split is not None:
            data = bytes(values[self._split]).ljust(16, b"\0")
            halves = [ctypes.c_uint64.from_buffer_copy(data), ctypes.c_double.from_buffer_copy(data, 8)]
            values[self._split : self._split + 1] = halves
        return values


def _mishandled(params: Sequence[Param]) -> int | None:
    """The struct, if any, that must go as two scalars, which the x86-64 ABI puts in the very same registers.

    Given one whose first half takes the last integer register and whose second half is floating point, libffi
    overwrites the first floating-point argument. That was mended in 2024, after the 3.4.4 of Debian 12.
    """
    integers = floats = 0
    for index, param in enumerate(params):
        if (size := lay_out([param]).size) > 16:
            continue
        whole = {offset // 8 for offset, leaf in placed(param) if leaf.dtype.name[0] != "f"}
        halves = -(-size // 8)
        if integers + len(whole) > _INTEGER_REGISTERS or floats + halves - len(whole) > _FLOAT_REGISTERS:
            continue  # All of it goes on the stack.
        integers, floats = integers + len(whole), floats + halves - len(whole)
        if halves == 2 and whole == {0} and integers == _INTEGER_REGISTERS:
            return index
    return None


def _c_type(param: Param) -> Any:
    if not isinstance(param, list):
        return _C_TYPES[param.dtype.code]
    fields = [(f"field{index}", _c_type(member)) for index, member in enumerate(param)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


def _nested(param: Param, operands: Iterator[Any]) -> Any:
    return tuple([_nested(member, operands) for member in param]) if isinstance(param, list) else next(operands)
