"""What a record says about testing its kernel: which one judges it, how closely, and on what inputs."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from kerndex.formats.contract import Contract
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.expressions import Expression, parse_expression
from kerndex.formats.fields import expect, field
from kerndex.formats.keys import parse_versioned


class Reference(NamedTuple):
    kernel: tuple[str, int] | None = None
    """None stands for the kernel's own most portable CPU build."""
    ulp: int = 0
    atol: float = 0.0

    def to_data(self) -> dict[str, Any]:
        named = {"kernel": "{}.v{}".format(*self.kernel)} if self.kernel else {}
        return {**named, "ulp": self.ulp, "atol": self.atol}


class Range(NamedTuple):
    """Of a dimension, a scalar or a buffer's elements."""

    min: Expression | float | None = None
    max: Expression | float | None = None
    shape: tuple[Expression, ...] | None = None
    """For a buffer that is declared [*]."""

    def ends(self, values: Mapping[str, int]) -> tuple[Any, Any]:
        low, high = (end.evaluate(values) if isinstance(end, Expression) else end for end in self[:2])
        return low, high

    def to_data(self) -> dict[str, Any]:
        ends = {
            name: end.to_data() if isinstance(end, Expression) else end
            for name, end in zip(self._fields[:2], self, strict=False)
        }
        shape = None if self.shape is None else [axis.to_data() for axis in self.shape]
        return {name: value for name, value in {**ends, "shape": shape}.items() if value is not None}


def parse_reference(data: Mapping[str, Any]) -> Reference | None:
    if "reference" not in data:
        return None
    given = field(data, "reference", dict)
    with about("reference"):
        ulp, atol = field(given, "ulp", int, 0), given.get("atol", 0.0)
        if not 0 <= ulp < 2**63 or type(atol) not in (int, float) or not 0 <= atol < 1e300:
            raise InvalidArtifact("ulp is a whole number and atol a finite one, and neither is negative")
        return Reference(parse_versioned(field(given, "kernel", str)) if "kernel" in given else None, ulp, float(atol))


def parse_inputs(data: Mapping[str, Any], contract: Contract) -> dict[str, Range]:
    ranges = {}
    for name, given in field(data, "inputs", dict, {}).items():
        with about(f"inputs.{name!s:.80}"):
            ranges[name] = _parse_range(name, expect(given, dict), contract)
    return ranges


def _parse_range(name: str, given: Mapping[str, Any], contract: Contract) -> Range:
    arg = contract.buffers.get(name) or contract.scalars.get(name)
    if not arg and name not in contract.dimensions:
        known = sorted({*contract.buffers, *contract.scalars, *contract.dimensions})
        raise InvalidArtifact(f"there is no such argument or dimension; {suggest(name, known)}")

    def expression(source: object) -> Expression:
        contract.check_names((parsed := parse_expression(source)).names)
        return parsed

    def end(source: object) -> Expression | float | None:
        if isinstance(source, float) and not (math.isfinite(source) and arg and not arg.dtype.is_integer):
            raise InvalidArtifact(f"{source} is not {'finite' if arg and not arg.dtype.is_integer else 'an integer'}")
        return source if source is None or isinstance(source, float) else expression(source)

    shape = tuple(map(expression, field(given, "shape", list))) if "shape" in given else None
    if shape is not None and (name not in contract.buffers or not contract.buffers[name].is_open):
        raise InvalidArtifact("shape is for a buffer that is declared [*]")
    parsed = Range(end(given.get("min")), end(given.get("max")), shape)
    if not any(isinstance(each, Expression) and each.names for each in parsed[:2]):
        low, high = parsed.ends({})
        if None not in (low, high) and low > high:
            raise InvalidArtifact(f"min, {low}, is above max, {high}")
    return parsed
