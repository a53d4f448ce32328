"""Typed access to decoded data that nobody has checked yet."""

from collections.abc import Mapping
from typing import Any, TypeVar

from kerndex.formats.errors import InvalidArtifact

T = TypeVar("T")

_NAMES = {str: "a string", int: "an integer", list: "a list", dict: "a table"}


def expect(value: object, kind: type[T]) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InvalidArtifact(f"expected {_NAMES[kind]}, got {value!r:.60}")
    return value


def field(data: Mapping[str, Any], name: str, kind: type[T], default: T | None = None) -> T:
    """One field of a record. Without a default, it is required."""
    value = data.get(name, default)
    if type(value) is kind:
        return value
    if value is None:
        raise InvalidArtifact(f"{name} is missing")
    try:
        return expect(value, kind)
    except InvalidArtifact as error:
        error.within(name)
        raise


def strings(data: Mapping[str, Any], name: str) -> list[str]:
    values = field(data, name, list, [])
    if values and not all(isinstance(value, str) for value in values):
        raise InvalidArtifact(f"{name}: expected a list of strings, got {values!r:.60}")
    return values
