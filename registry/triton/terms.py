"""Triton's types, and what the user says that each of its parameters gets."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from kerndex.formats.dtypes import DTYPES, DType, parse_scalar_dtype
from kerndex.formats.errors import InvalidArtifact, suggest
from kerndex.formats.params import TYPED

TYPE_NAMES = {name: name for name in DTYPES} | {
    "bool": "i1",
    "f8e4m3": "fp8e4nv",
    "f8e5m2": "fp8e5",
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
}
"""Triton's, for each dtype."""
BY_TYPE_NAME = {theirs: DTYPES[ours] for ours, theirs in TYPE_NAMES.items()} | {"u1": DTYPES["bool"]}
DIVISIBLE, DIVISOR = "tt.divisibility", 16


class Source(NamedTuple):
    """What one parameter gets."""

    text: str
    """An argument's name, an expression or a number."""
    dtype: DType | None = None
    value: Any = None
    """The number, if it is one."""


def parse_source(given: Any) -> Source:
    given = plain(given)
    if isinstance(given, int | float):
        return Source(str(given).lower(), None, given)
    text = str(given).strip()
    match = TYPED.fullmatch(text)
    return Source(match[2].strip(), parse_scalar_dtype(match[1])) if match else Source(text)


def plain(value: Any) -> Any:
    """A constexpr's or a numpy scalar's value as Python's own."""
    value = value.value if type(value).__name__ == "constexpr" else value
    return value.item() if getattr(value, "ndim", None) == 0 else value


def check_known(field: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArtifact(f"{field}: Triton has no {name!r} here; {suggest(name, known)}")
