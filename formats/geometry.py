"""The size of a launch: the rule that derives it, and the limits that a device sets."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from kerndex.formats.dtypes import U32_MAX
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, LimitExceeded, about
from kerndex.formats.expressions import Expression, parse_expression
from kerndex.formats.fields import field

Extents = tuple[int, int, int]
ONE = (1, 1, 1)


class Geometry(NamedTuple):
    grid: Extents
    block: Extents
    shared: int = 0
    """Bytes of dynamic shared memory."""
    cluster: Extents = ONE


class Limits(NamedTuple):
    grid: Extents
    block: Extents
    threads: int
    shared: int
    cluster: int

    def check(self, geometry: Geometry) -> None:
        for part, extents, limits in (("grid", geometry.grid, self.grid), ("block", geometry.block, self.block)):
            for axis, extent, limit in zip("xyz", extents, limits, strict=True):
                if extent > limit:
                    raise LimitExceeded(f"{part} {axis} is {extent}, but the device allows {limit}")
        for what, amount, limit in (
            ("threads in a block", math.prod(geometry.block), self.threads),
            ("bytes of dynamic shared memory", geometry.shared, self.shared),
            ("blocks in a cluster", math.prod(geometry.cluster), self.cluster),
        ):
            if amount > limit:
                raise LimitExceeded(f"it needs {amount} {what}, but the device allows this kernel {limit}")


class LaunchRule:
    def __init__(self, data: Mapping[str, Any]) -> None:
        self.parts = {part: _parse_axes(data, part) for part in ("grid", "block", "cluster")}
        with about("shared"):
            self.parts["shared"] = (parse_expression(data.get("shared", 0)),)
        try:
            self._fixed = {part: [1, 1, 1] for part in self.parts}
            self._derived = []
            for part, axes in self.parts.items():
                for axis, expression in enumerate(axes):
                    if expression.names:
                        self._derived.append((part, axis, expression))
                    else:
                        self._fixed[part][axis] = _extent(part, axis, expression, {})
            if not self._derived:
                self.derive({})
        except ArgumentMismatch as error:
            raise InvalidArtifact(str(error)) from None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(name for axes in self.parts.values() for axis in axes for name in axis.names)

    def to_data(self) -> dict[str, Any]:
        data = {part: [axis.to_data() for axis in axes] for part, axes in self.parts.items()}
        return {**data, "shared": data["shared"][0]}

    def derive(self, values: Mapping[str, int]) -> Geometry:
        extents = {part: axes.copy() for part, axes in self._fixed.items()}
        for part, axis, expression in self._derived:
            extents[part][axis] = _extent(part, axis, expression, values)
        grid, block, cluster, shared = cast("Iterator[Extents]", map(tuple, extents.values()))
        if cluster != ONE and any(blocks % group for blocks, group in zip(grid, cluster, strict=True)):
            raise ArgumentMismatch(f"the grid {grid} is not a multiple of the cluster {cluster}")
        return Geometry(grid, block, shared[0], cluster)


def _parse_axes(data: Mapping[str, Any], part: str) -> tuple[Expression, ...]:
    axes = field(data, part, list, [])
    with about(part):
        if len(axes) > 3:
            raise InvalidArtifact(f"it has {len(axes)} axes; the most is 3")
        return tuple(map(parse_expression, axes))


def _extent(part: str, axis: int, expression: Expression, values: Mapping[str, int]) -> int:
    extent = expression.evaluate(values, u32=True)
    least = 0 if part == "shared" else 1
    if not least <= extent <= U32_MAX:
        subject = part if part == "shared" else f"{part} {'xyz'[axis]}"
        cause = f" ({expression} with {expression.inputs(values)})" if expression.names else ""
        raise ArgumentMismatch(f"{subject} is {extent}{cause}, but must be between {least} and {U32_MAX}")
    return extent
