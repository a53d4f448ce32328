"""Element types, and the rule by which a Python value becomes a scalar of one."""

import math
import struct
from typing import Any, NamedTuple

from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, suggest

Scalar = bool | int | float

_EXACT = 1 << 24


class DType(NamedTuple):
    name: str
    long_name: str
    """What numpy, ml_dtypes and torch call it."""
    size: int
    code: str
    """Its `struct` code; empty for the types that exist only in buffers."""

    def __str__(self) -> str:
        return self.name

    @property
    def is_integer(self) -> bool:
        return self.name[0] in "iu"

    @property
    def is_float(self) -> bool:
        return not self.is_integer and self.name != "bool"

    @property
    def limits(self) -> tuple[int, int]:
        """The smallest and largest value of an integer type."""
        bits = 8 * self.size
        return (0, 2**bits - 1) if self.name[0] == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)

    def fits(self, value: int) -> bool:
        lowest, highest = self.limits
        return lowest <= value <= highest

    def convert(self, name: str, value: Any) -> Scalar:
        """`value` as a scalar of this type. The type sets the width; nothing is truncated or wrapped."""
        if type(value) is int and self.code in ("f", "d") and -_EXACT <= value <= _EXACT:
            return float(value)
        if value is None:
            raise ArgumentMismatch(f"{name} is missing")
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        if self.name == "bool":
            if isinstance(value, bool):
                return value
        elif isinstance(value, int if self.is_integer else int | float) and not isinstance(value, bool):
            return self._fit(name, value)
        shown = repr(value)[:40] if isinstance(value, Scalar | str) else f"a {type(value).__name__}"
        raise ArgumentMismatch(f"{name} is {shown}, but must be a scalar of type {self}")

    def rounded(self, value: Any) -> Any:
        """A converted scalar as a kernel gets it, so that passing it on as an f64 adds no digits."""
        return struct.unpack("f", struct.pack("f", value))[0] if self.name == "f32" else value

    def _fit(self, name: str, value: int | float) -> int | float:
        try:
            struct.pack("<" + self.code, value)
        except (struct.error, OverflowError):
            span = " ({} to {})".format(*self.limits) if self.is_integer else ""
            shown = value if abs(value) < 2**256 else f"about 2**{math.log2(abs(value)):.0f}"
            raise ArgumentMismatch(f"{name} = {shown} does not fit {self}{span}") from None
        return int(value) if self.is_integer else float(value)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", "bool", 1, "?"),
        DType("i8", "int8", 1, "b"),
        DType("i16", "int16", 2, "h"),
        DType("i32", "int32", 4, "i"),
        DType("i64", "int64", 8, "q"),
        DType("u8", "uint8", 1, "B"),
        DType("u16", "uint16", 2, "H"),
        DType("u32", "uint32", 4, "I"),
        DType("u64", "uint64", 8, "Q"),
        DType("f8e4m3", "float8_e4m3fn", 1, ""),
        DType("f8e5m2", "float8_e5m2", 1, ""),
        DType("f16", "float16", 2, ""),
        DType("bf16", "bfloat16", 2, ""),
        DType("f32", "float32", 4, "f"),
        DType("f64", "float64", 8, "d"),
    )
}
BY_LONG_NAME = {dtype.long_name: dtype for dtype in DTYPES.values()}
BY_ANY_NAME = DTYPES | BY_LONG_NAME
U32_MAX = 2**32 - 1


def parse_dtype(text: str) -> DType:
    dtype = BY_ANY_NAME.get(text)
    if dtype is None:
        raise InvalidArtifact(f"unknown type {text!r}; expected one of: {', '.join(DTYPES)}")
    return dtype


def parse_scalar_dtype(text: str) -> DType:
    dtype = parse_dtype(text)
    if not dtype.code:
        scalars = suggest("", (name for name, known in DTYPES.items() if known.code))
        raise InvalidArtifact(f"a scalar cannot be {dtype}; {scalars}")
    return dtype
