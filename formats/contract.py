"""A kernel's contract: what a caller gives, the same for every format and architecture."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import xxhash

from kerndex.formats.arguments import (
    MAX_RANK,
    BufferArg,
    ScalarArg,
    parse_argument,
    parse_bounds,
    parse_condition,
)
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about, suggest
from kerndex.formats.expressions import UNITS, Expression
from kerndex.formats.fields import expect, field, strings

MAX_ARGUMENTS = 128

Shape = tuple[int, ...]


class Contract:
    """Read from a record or manifest. The constructor refuses a contract that contradicts itself."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        texts = strings(data, "args")
        with about("args"):
            if len(texts) > MAX_ARGUMENTS:
                raise InvalidArtifact(f"there are {len(texts)}; the limit is {MAX_ARGUMENTS}")
            self.args = tuple(map(parse_argument, texts))
            self.buffers = {arg.name: arg for arg in self.args if isinstance(arg, BufferArg)}
            self.scalars = {arg.name: arg for arg in self.args if isinstance(arg, ScalarArg)}
            self.buffer_positions = [(i, arg) for i, arg in enumerate(self.args) if isinstance(arg, BufferArg)]
            self.outputs = [arg for arg in self.buffers.values() if arg.is_written]
            check_unique(arg.name for arg in self.args)
            self.likes = {name: arg.like for name, arg in self.buffers.items() if arg.like}
            """For each buffer that is declared [*x], that x."""
            for name, like in self.likes.items():
                if like not in self.buffers or not (self.buffers[like].is_open and self.buffers[like].is_required):
                    raise InvalidArtifact(f"{name} is [*{like}], so {like} must be a buffer that is [*], without '?'")

            axes = [axis for arg in self.buffers.values() for axis in arg.shape or ()]
            whole = {axis.name for axis in axes if axis.name and axis.name.isidentifier()}
            integers = {name for name, arg in self.scalars.items() if arg.dtype.is_integer}
            self.dimensions = integers | (whole - self.buffers.keys() - self.scalars.keys() - {UNITS})
            """The integer scalars, and the names that stand alone as an axis."""
            self.check_names(name for axis in axes for name in axis.names)

        self.bounds = {}
        for name, bounds in field(data, "bounds", dict, {}).items():
            with about(f"bounds.{name}"):
                self.check_names([name])
                self.bounds[name] = parse_bounds(expect(bounds, dict))
        conditions = strings(data, "where")
        with about("where"):
            self.where = tuple(map(parse_condition, conditions))
            self.check_names((name for condition in self.where for name in condition.names), also=[UNITS])
            for condition in self.where:
                if not condition.names and not condition.holds({}):
                    raise InvalidArtifact(f"{condition} never holds")
        pairs = field(data, "in_place", list, [])
        with about("in_place"):
            self.in_place = frozenset(map(self._parse_pair, pairs))

        self.names = frozenset(self.bounds).union(
            *(axis.names for axis in axes), *(condition.names for condition in self.where)
        )
        """The dimensions that some check depends on."""

    def to_data(self) -> dict[str, Any]:
        return {
            "args": [str(arg) for arg in self.args],
            "bounds": {name: self.bounds[name].to_data() for name in sorted(self.bounds)},
            "where": [str(condition) for condition in self.where],
            "in_place": sorted(sorted(pair) for pair in self.in_place),
        }

    @property
    def fingerprint(self) -> int:
        """A u64 that is equal for kernels whose buffers have the same shapes, in the same order."""
        return xxhash.xxh3_64_intdigest(";".join(arg.shape_text for arg in self.buffers.values()).encode())

    def check_names(self, names: Iterable[str], also: Collection[str] = ()) -> None:
        """Refuse a name that has no integer value at launch."""
        for name in sorted(set(names).difference(self.dimensions, also), key=str):
            if name in self.scalars:
                raise InvalidArtifact(f"{name} is {self.scalars[name].dtype}, but an integer is needed here")
            if name in self.buffers:
                raise InvalidArtifact(f"{name} is a buffer, but an integer is needed here")
            if str(name).startswith("stride("):
                raise InvalidArtifact(f"{name}: a stride is for params, and needs a buffer declared with that axis")
            if name == UNITS:
                raise InvalidArtifact(f"{UNITS} depends on the device, so it cannot be used here")
            raise InvalidArtifact(
                f"{name} is neither an integer scalar nor a whole axis of a buffer; "
                + suggest(name, sorted({*self.dimensions, *also}))
            )

    def resolve(self, given: Mapping[str, Shape], values: dict[str, int]) -> dict[str, Shape]:
        """Hold a call's shapes and integers against the contract.

        Adds the dimensions that it reads from the shapes to `values`. Returns the shape of every buffer that
        the kernel will get, with the outputs that are left for kerndex to allocate.
        """
        shapes = self.resolve_shapes(given, values)
        self.check_values(values)
        return shapes

    def resolve_shapes(self, given: Mapping[str, Shape], values: dict[str, int]) -> dict[str, Shape]:
        """`resolve`, without the bounds and conditions."""
        read_from = {}
        for name, shape in given.items():
            arg = self.buffers[name]
            if arg.shape is not None and len(arg.shape) != len(shape):
                raise ArgumentMismatch(f"{name} has shape {shape}, but is declared {arg.shape_text}")
            for axis, extent in zip(arg.shape or (), shape, strict=False):
                if axis.name and axis.name not in values:
                    values[axis.name], read_from[axis.name] = extent, name

        shapes = dict(given)
        for name, arg in self.buffers.items():
            if name not in given and arg.optional:
                continue
            if name not in given and arg.is_required:
                raise ArgumentMismatch(f"{name} is missing")
            if arg.shape is not None:
                needed = needed_shape(name, arg.shape, values)
                if shapes.setdefault(name, needed) != needed:
                    cause = _cause(arg.shape, values, read_from)
                    raise ArgumentMismatch(f"{name} has shape {given[name]}, but {cause} needs {needed}")
        for name, like in self.likes.items():
            if (name in given or not self.buffers[name].optional) and shapes.setdefault(name, given[like]) != given[
                like
            ]:
                raise ArgumentMismatch(f"{name} has shape {given[name]}, but needs that of {like}, {given[like]}")
        return shapes

    def check_values(self, values: Mapping[str, int]) -> None:
        """Check the bounds and conditions, as far as `values` holds their names."""
        for name, bounds in self.bounds.items():
            if name in values:
                bounds.check(name, values[name])
        for condition in self.where:
            if condition.names <= values.keys():
                condition.check(values)

    def name_outputs(self, result: Any) -> dict[str, Any]:
        """What a call returned, by name."""
        arrays = [result] if len(self.outputs) == 1 else result or ()
        return {arg.name: array for arg, array in zip(self.outputs, arrays, strict=True)}

    def _parse_pair(self, pair: object) -> frozenset[str]:
        match pair:
            case [str(first), str(second)] if first in self.buffers and second in self.buffers:
                accesses = sorted([self.buffers[first].access, self.buffers[second].access])
                if accesses in (["in", "inout"], ["in", "out"]):
                    return frozenset([first, second])
        raise InvalidArtifact(f"{pair!r:.80} must name one 'in' buffer and one 'out' or 'inout' buffer")


def check_shape(extents: Any) -> Shape:
    """A shape from a request."""
    if type(extents) in (list, tuple) and len(extents) <= MAX_RANK:
        for extent in extents:
            if type(extent) is not int or not 0 <= extent < 2**63:
                break
        else:
            return tuple(extents)
    raise ArgumentMismatch(f"{extents!r:.80} is not a shape: up to {MAX_RANK} whole numbers, from 0 to 2**63 - 1")


def check_unique(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name == UNITS:
            raise InvalidArtifact(f"the name {UNITS} is reserved for the device's multiprocessors or cores")
        if name in seen:
            raise InvalidArtifact(f"{name} is declared twice")
        seen.add(name)


def needed_shape(name: str, axes: tuple[Expression, ...], values: Mapping[str, int]) -> Shape:
    try:
        shape = tuple([axis.evaluate(values) for axis in axes])
    except ArgumentMismatch as error:
        error.within(f"the shape of {name} is unknown")
        raise
    if any(extent < 0 for extent in shape):  # Not by min(), which would tie a traced graph to the order of its sizes.
        raise ArgumentMismatch(f"{_cause(axes, values, {})} gives {name} the shape {shape}")
    return shape


def _cause(axes: tuple[Expression, ...], values: Mapping[str, int], read_from: Mapping[str, str]) -> str:
    names = dict.fromkeys(name for axis in axes for name in sorted(axis.names))
    origins = {name: f" (from {buffer})" for name, buffer in read_from.items()}
    return ", ".join(f"{name} = {values[name]}{origins.get(name, '')}" for name in names) or "the contract"
