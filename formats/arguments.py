"""The declarations that a contract is made of, each read from and written as one line of text."""

import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from kerndex.formats.dtypes import DType, Scalar, parse_dtype, parse_scalar_dtype
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about
from kerndex.formats.expressions import NAME, Expression, parse_expression, split_list
from kerndex.formats.fields import field

ACCESSES = ("in", "inout", "out", "zeroed")
MAX_RANK = 32

# These match text whose runs of white space are already single spaces.
_BUFFER = re.compile(rf"({NAME}) ?: ?(\w+) (\w+) ?\[(.*)\] ?(\??)(?: ?= ?(\S+))?")
_OPEN = re.compile(rf" ?\* ?({NAME})? ?")
_SCALAR = re.compile(rf"({NAME}) ?: ?(\w+)")
_STATIC = re.compile(rf"({NAME}) ?: ?(\w+) ?= ?(\S+)")
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


class BufferArg(NamedTuple):
    name: str
    access: str
    dtype: DType
    shape: tuple[Expression, ...] | None
    """None takes any shape."""
    optional: bool
    like: str | None = None
    """The buffer whose shape it must have, if it has none of its own."""
    fill: Scalar | None = None
    """What every element of a buffer that is read is, when the caller leaves it out."""

    @property
    def fixed_length(self) -> int | None:
        """Of a buffer with one axis, which is a number."""
        length = self.shape[0].to_data() if self.shape and len(self.shape) == 1 else None
        return length if isinstance(length, int) else None

    @property
    def is_open(self) -> bool:
        """Whether only the caller can say what shape it has."""
        return self.shape is None and not self.like

    @property
    def is_required(self) -> bool:
        return not self.optional and self.fill is None and (self.is_read or self.is_open)

    @property
    def is_read(self) -> bool:
        """Whether the kernel sees what the caller had put there."""
        return self.access in ("in", "inout")

    @property
    def is_written(self) -> bool:
        return self.access != "in"

    @property
    def shape_text(self) -> str:
        return f"[*{self.like or ''}]" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"

    def __str__(self) -> str:
        omitted = "?" * self.optional if self.fill is None else f" = {str(self.fill).lower().removesuffix('.0')}"
        return f"{self.name}: {self.access} {self.dtype}{self.shape_text}{omitted}"


class ScalarArg(NamedTuple):
    name: str
    dtype: DType

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}"


class StaticArg(NamedTuple):
    name: str
    dtype: DType
    value: Scalar

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} = {str(self.value).lower()}"


class Bounds(NamedTuple):
    min: int | None = None
    opt: int | None = None
    max: int | None = None
    multiple_of: int | None = None

    def to_data(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def check(self, name: str, value: int) -> None:
        if self.min is not None and value < self.min:
            raise ArgumentMismatch(f"{name} = {value} is below its minimum, {self.min}")
        if self.max is not None and value > self.max:
            raise ArgumentMismatch(f"{name} = {value} is above its maximum, {self.max}")
        if self.multiple_of is not None and value % self.multiple_of:
            raise ArgumentMismatch(f"{name} = {value} is not a multiple of {self.multiple_of}")


class Condition(NamedTuple):
    left: Expression
    comparison: str
    right: Expression

    @property
    def names(self) -> frozenset[str]:
        return self.left.names | self.right.names

    def __str__(self) -> str:
        return f"{self.left} {self.comparison} {self.right}"

    def holds(self, values: Mapping[str, int]) -> bool:
        return _COMPARISONS[self.comparison](self.left.evaluate(values), self.right.evaluate(values))

    def check(self, values: Mapping[str, int]) -> None:
        if not self.holds(values):
            inputs = ", ".join(f"{name} = {values[name]}" for name in sorted(self.names))
            raise ArgumentMismatch(f"{self} does not hold for {inputs}")


@lru_cache(maxsize=4096)
def parse_argument(text: str) -> BufferArg | ScalarArg:
    text = " ".join(text.split())
    with about(repr(text[:80])):
        if match := _SCALAR.fullmatch(text):
            return ScalarArg(match[1], parse_scalar_dtype(match[2]))
        if not (match := _BUFFER.fullmatch(text)):
            raise InvalidArtifact("expected a buffer such as 'x: in f32[n]', or a scalar such as 'n: u32'")
        name, access, dtype, axes, optional, fill = match.groups()
        if access not in ACCESSES:
            raise InvalidArtifact(f"unknown access {access!r}; expected one of: {', '.join(ACCESSES)}")
        shape = None if (starred := _OPEN.fullmatch(axes)) else tuple(map(parse_expression, split_list(axes)))
        if shape and len(shape) > MAX_RANK:
            raise InvalidArtifact(f"a buffer has at most {MAX_RANK} axes")
        if any(not axis.names and axis.evaluate({}) < 0 for axis in shape or ()):
            raise InvalidArtifact("an extent cannot be negative")
        arg = BufferArg(name, access, parse_dtype(dtype), shape, bool(optional), starred[1] if starred else None)
        return arg._replace(fill=_parse_fill(arg, fill)) if fill else arg


def _parse_fill(arg: BufferArg, text: str) -> Scalar:
    if not arg.is_read or arg.optional or arg.is_open:
        raise InvalidArtifact("a default is for an 'in' or 'inout' buffer that has a shape, and no '?'")
    value = parse_literal(text)
    if value != value or (not arg.dtype.code and value != 0):
        raise InvalidArtifact(
            f"the default cannot be {text:.40}{'' if arg.dtype.code else f': for {arg.dtype} it is 0'}"
        )
    if not arg.dtype.code:
        return 0
    return _fixed(arg.name, arg.dtype, bool(value) if arg.dtype.name == "bool" and value in (0, 1) else value)


def _fixed(name: str, dtype: DType, value: Scalar | str) -> Scalar:
    try:
        return dtype.convert(name, value)
    except ArgumentMismatch as error:
        raise InvalidArtifact(str(error)) from None


def parse_static(text: str) -> StaticArg:
    with about(repr(text[:80])):
        if not (match := _STATIC.fullmatch(" ".join(text.split()))):
            raise InvalidArtifact("expected a fixed scalar such as 'eps: f32 = 1e-5'")
        name, dtype = match[1], parse_scalar_dtype(match[2])
        return StaticArg(name, dtype, _fixed(name, dtype, parse_literal(match[3])))


def parse_literal(text: str) -> Scalar | str:
    """A scalar as people type it. Text that is none stays text, for `DType.convert` to refuse by name."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        if re.fullmatch(r"[+-]?(0x[0-9a-f]+|[0-9]+)", text, re.IGNORECASE):
            return int(text, 16 if "x" in text.lower() else 10)
        value = float(text)
    except ValueError:
        return text
    # float() turns 1e999 into infinity without a word.
    return text if abs(value) == float("inf") and "inf" not in text.lower() else value


def parse_bounds(data: Mapping[str, Any]) -> Bounds:
    bounds = Bounds(**{name: field(data, name, int) for name in Bounds._fields if name in data})
    given = bounds.to_data()
    if not given:
        raise InvalidArtifact("it is empty; give min, opt, max or multiple_of")
    if not all(-(2**63) <= value < 2**64 for value in given.values()):
        raise InvalidArtifact("a bound must fit 64 bits")
    ordered = [value for value in bounds[:3] if value is not None]
    if ordered != sorted(ordered):
        raise InvalidArtifact(f"it needs min <= opt <= max, but has {given}")
    if bounds.multiple_of is not None and bounds.multiple_of < 1:
        raise InvalidArtifact(f"multiple_of is {bounds.multiple_of}, but must be at least 1")
    return bounds


def parse_condition(text: str) -> Condition:
    parts = re.split(f"({'|'.join(_COMPARISONS)})", text)
    if len(parts) != 3:
        raise InvalidArtifact(f"{text!r:.80} must hold exactly one of {' '.join(_COMPARISONS)}")
    return Condition(parse_expression(parts[0]), parts[1], parse_expression(parts[2]))
