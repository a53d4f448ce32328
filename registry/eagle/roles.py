"""What each of a plugin's roles becomes in a contract."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from kerndex.formats.arguments import BufferArg, ScalarArg, parse_argument
from kerndex.formats.derivatives import PREFIXES
from kerndex.formats.errors import InvalidArtifact
from kerndex.registry.eagle.sidecars import Axis, Sidecar, Uniform

Arg = BufferArg | ScalarArg
Shapes = Mapping[str, Sequence[int | str]]
ROW = 32
"""The samples that a kernel reduces to one row of a cell."""

_SAMPLED = ("per_sample", "vec_in", "mat_in", "terminated", "mutable", "out")
_INTEGERS = {"int": "i64", "int32": "i32", "uint32": "u32"}
_VECTOR = 3
"""The width of a vector whose sidecar does not say."""


class Names:
    """Gives out names that none of a plugin's own arguments has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._given = {*taken}, dict[str, str]()

    def __getitem__(self, wanted: str) -> str:
        if wanted not in self._given:
            name = wanted[:56]
            while name in self._taken:
                name += "_"
            self._taken.add(self._given.setdefault(wanted, name))
        return self._given[wanted]


class Roles:
    """One entry's arguments. A plugin that is split into stages has several entries, which share their dimensions."""

    def __init__(self, sidecar: Sidecar, stages: Sequence[Sidecar], names: Names, shapes: Shapes) -> None:
        """`shapes` has those of the planes whose size no sidecar tells, as far as they are known otherwise."""
        self.sidecar, self._first, self._names, self._shapes = sidecar, stages[0], names, shapes
        self.real = "f32" if sidecar.scalar_type == "float32" else "f64"
        self._mutables = {each.name: each for each in sidecar.mutables}
        self._counted = next(
            (name for each in stages for role, name in each.arg_spec if role == "nsamples"), "n_samples"
        )
        self.lanes = [*map(self._extent, sidecar.launch.lane_space.axes)]
        self.samples = product(self.lanes)
        reduced = self._first.cells.items()
        self.columns = {
            name if cell.columns == 1 else f"{name}_{column}": (name, column)
            for name, cell in reduced
            for column in range(cell.columns)
        }
        """For each plane that stands for one column of a cell, the two."""
        written = {name for role, name in sidecar.arg_spec if role == "accum_out"}
        self.rows = written & {f"{plane}{end}" for plane in self.columns for end in ("", "_comp")}
        self.counters = {each.mix: each.K for each in sidecar.dispatch if each.mix}
        """The tables that it writes, by their lengths."""
        self.counters |= {sidecar.finish.counter: 1} if sidecar.finish else {}
        if len({name for _, name in sidecar.arg_spec}) < len(sidecar.arg_spec):
            raise InvalidArtifact("two of its arguments have one name")
        self.args = {name: self._arg(role, name) for role, name in sidecar.arg_spec if role != "nsamples"}

    def is_wide(self, role: str, name: str) -> bool:
        """Whether it is passed in the struct that has a stride for components."""
        is_matrix_or_vector = name in self._mutables and self._mutables[name].dtype in ("vector", "matrix")
        return role in ("out", "vec_in", "mat_in") or (role == "mutable" and is_matrix_or_vector)

    def columns_of(self, name: str) -> str:
        """A matrix that is the same along some axes of the lanes is held only once for those."""
        if name not in self.sidecar.gather_mats:
            return self.samples
        if (kept := self.sidecar.gather_mats[name]) is None:
            return self._names[f"{name}_columns"]
        return product(extent for extent, varies in zip(self.lanes, kept, strict=False) if varies)

    def _arg(self, role: str, name: str) -> Arg:
        sidecar, mutable = self.sidecar, self._mutables.get(name)
        if role == "uniform":
            is_integer = Uniform(name=name, dtype="int") in sidecar.params
            return parse_argument(f"{name}: {'i64' if is_integer else self.real}")
        usual = "bool" if role == "terminated" else _INTEGERS.get(mutable.dtype if mutable else "", self.real)
        shape = self._shape(role, name)
        access, default = self._access(role, name)
        ending = "" if default is None or shape == "*" else f" = {default}"
        return parse_argument(f"{name}: {access} {sidecar.arg_dtypes.get(name, usual)}[{shape}]{ending}")

    def _access(self, role: str, name: str) -> tuple[str, object]:
        """With what a plane starts as if it is left out."""
        sidecar, mutable = self.sidecar, self._mutables.get(name)
        if name in self.rows or name in sidecar.companions:
            return "zeroed", None
        if name in self.counters or (sidecar.finish and name == sidecar.finish.mask):
            return "inout", 0
        if role == "terminated":
            return "in", 0
        if role == "lookup" and name == "fused_steps":
            return "in", 1
        if role != "mutable":
            return ("inout", 0) if role in ("out", "wide_out", "accum_out") else ("in", None)
        # Only from schema 2 on does a sidecar say which mutables are read.
        if not mutable or mutable.prior or mutable.default is not None or sidecar.schema_version == 1:
            return "inout", mutable and mutable.default
        # A sample that the mask skips keeps what it had.
        is_masked = any(each == "terminated" for each, _ in sidecar.arg_spec)
        # A compensated sink adds to two like planes, and no sidecar tells those from two that are only written.
        is_paired = sum((each.dtype, each.width) == (mutable.dtype, mutable.width) for each in sidecar.mutables) > 1
        return ("inout", 0) if is_masked or is_paired else ("out", None)

    def _shape(self, role: str, name: str) -> str:
        if (axes := self._axes(role, name)) is not None:
            return ", ".join(map(str, axes))
        plain = name.removeprefix(PREFIXES[self.sidecar.derivative.kind]) if self.sidecar.derivative else name
        like = self.sidecar.adjoint_like.get(name, plain)
        for other_role, other in self.sidecar.arg_spec:
            if other == like != name and other_role in (*_SAMPLED, "lookup", "wide_in"):
                axes = self._axes(other_role, other)
                return f"*{like}" if axes is None else ", ".join(map(str, axes))
        return "*"

    def _axes(self, role: str, name: str) -> Sequence[int | str] | None:
        sidecar = self.sidecar
        if name in sidecar.plane_axes:
            return [*sidecar.plane_axes[name].payload, *map(self._extent, sidecar.plane_axes[name].axes)]
        if role in _SAMPLED:
            width = self._width(role, name)
            return (
                [width, self.columns_of(name)] if name in sidecar.gather_mats else [*[width] * (width > 1), *self.lanes]
            )
        if name in self.rows:
            return [f"ceil_div({self.samples}, {ROW})"]
        if name in (*self.columns, *self.counters, *sidecar.param_planes) or (role, name) == ("lookup", "fused_steps"):
            return [self.counters.get(name, 1)]
        if keyed := self._first.keyed.get(name):
            return [product([keyed.width, *(extent or self.lanes[0] for _, extent in keyed.axes)])]
        if table := next((each for each in sidecar.buffers if each.name == name), None):
            if math.prod(table.shape or [table.count]) != table.count:
                raise InvalidArtifact(f"the table {name} has the shape {table.shape}, but a count of {table.count}")
            return table.shape or [table.count]
        if (summed := sidecar.companions.get(name, name)) != name:
            return self._axes(role, summed) if summed not in sidecar.companions else None
        if role in ("wide_out", "accum_out") and sidecar.exec_access in ("sample_local", "cross_sample_read"):
            return self.lanes  # No sample writes anywhere but at its own place.
        if name in sidecar.companions.values():
            return self._shapes.get(name, [self._names[f"{name}_size"]])
        return self._shapes.get(name)

    def _width(self, role: str, name: str) -> int:
        sidecar, mutable = self.sidecar, self._mutables.get(name)
        if not self.is_wide(role, name):
            return 1
        matrix = sidecar.mat_shapes.get(name) or (mutable.shape if mutable else None)
        stated = sidecar.arg_widths.get(name) or sidecar.vec_widths.get(name) or (mutable.width if mutable else None)
        if not matrix and not stated and (role == "mat_in" or mutable):
            raise InvalidArtifact(f"it does not say how many components {name} has")
        return math.prod(matrix) if matrix else stated or _VECTOR

    def _extent(self, axis: Axis) -> int | str:
        return axis.extent or self._names[axis.label or self._counted]


def product(factors: Iterable[object]) -> str:
    return " * ".join(f"({each})" for each in factors) or "1"


def dimensions(args: Collection[Arg], more: Iterable[int | str] = ()) -> list[str]:
    """The names that these shapes and extents have, but for those that are arguments already."""
    axes = (axis for arg in args if isinstance(arg, BufferArg) for axis in arg.shape or ())
    named = [*(each for each in more if isinstance(each, str)), *(name for axis in axes for name in sorted(axis.names))]
    return [name for name in dict.fromkeys(named) if not any(arg.name == name for arg in args)]
