"""The plugins of some bundles as kernels, with each derivative tied to its primal."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from kerndex.formats.contract import Contract
from kerndex.formats.derivatives import PREFIXES, Pairing, parse_derivative
from kerndex.formats.errors import ArgumentMismatch, DuplicateArtifact, InvalidArtifact, about
from kerndex.registry.eagle import entries
from kerndex.registry.eagle.bundle import Plugin, read_bundle
from kerndex.registry.eagle.roles import Names, Roles, Shapes
from kerndex.registry.eagle.sequence import Launches
from kerndex.registry.eagle.sidecars import Cell
from kerndex.registry.inspection import read_all

Kernel = dict[str, Any]


class Importer:
    def __init__(self, prefix: str, version: int, arch: str, shapes: Shapes, warn: Callable[[str], None]) -> None:
        self._prefix, self._version, self._arch, self._shapes, self._warn = prefix, version, arch, shapes, warn
        self._contracts: dict[str, Contract] = {}
        """By plugin."""

    def kernels(self, bundles: Iterable[Path], formats: Collection[str]) -> list[Kernel]:
        found = [stages for path in bundles for stages in _grouped(read_bundle(path, formats))]
        if not (found := [stages for stages in found if stages[0].payloads]):
            raise InvalidArtifact(f"there is no enabled plugin{' with ' * bool(formats)}{' or '.join(sorted(formats))}")
        kernels: dict[str, Kernel] = {}
        for stages in _primals_first(found):
            with about(stages[0].origin):
                for kernel in self._translate(stages):
                    _merge(kernels.setdefault(kernel["target"], kernel), kernel)
        for name, shape in self._shapes.items():
            shaped = (each.buffers[name].shape_text for each in self._contracts.values() if name in each.buffers)
            if Contract({"args": [f"x: in u8[{', '.join(map(str, shape))}]"]}).buffers["x"].shape_text not in shaped:
                raise ArgumentMismatch(
                    f"a shape is given for {name!r:.80}, but no plugin has such a plane of unknown size"
                )
        return [*kernels.values()]

    def _translate(self, stages: Sequence[Plugin]) -> list[Kernel]:
        first, sidecars = stages[0], [each.sidecar for each in stages]
        name, shapes = f"{self._prefix}{first.id}", dict(self._shapes)
        derivative = first.sidecar.derivative
        if derivative and (primal := self._contracts.get(derivative.primal or "")):
            declared = ((name, arg.shape) for name, arg in primal.buffers.items() if arg.shape is not None)
            for plane, axes in declared:
                shapes[plane] = shapes[PREFIXES[derivative.kind] + plane] = [*map(str, axes)]
            if derivative.kind == "jvp":
                _expose_tangents(first.sidecar.cells, primal)
        taken = [name for each in sidecars for role, name in each.arg_spec if role != "nsamples"]
        names = Names([*taken, *first.sidecar.cells])
        roles = [Roles(each, sidecars, names, shapes) for each in sidecars]
        if len(stages) > 1 or first.sidecar.cells or first.sidecar.companions:
            kernels = Launches(name, self._version, self._arch, names).kernels([*zip(stages, roles, strict=True)])
        else:
            builds = entries.main_builds(first, roles[0], self._arch)
            contract = entries.contract(roles[0].args.values(), roles)
            kernels = [{"target": name, "version": self._version, **contract, "build": builds}]
        kernels[0]["doc"] = f"The eagle plugin {first.id}, in {first.sidecar.scalar_type}"
        self._contracts[first.id] = Contract(kernels[0])
        if derivative:
            self._tie(kernels[0], first)
        return kernels

    def _tie(self, kernel: Kernel, plugin: Plugin) -> None:
        """One that cannot be called with its primal's arguments alone is still a kernel."""
        name, derivative = f"{kernel['target']}.v{self._version}", plugin.sidecar.derivative
        try:
            if not derivative or derivative.primal not in self._contracts:
                raise InvalidArtifact(f"its primal, {derivative and derivative.primal}, is not among the plugins")
            mark = {"kind": derivative.kind, "primal": f"{self._prefix}{derivative.primal}.v{self._version}"}
            parsed = parse_derivative({**mark, "wrt": derivative.wrt}, kernel=name)
            pairing = Pairing(parsed, self._contracts[derivative.primal], self._contracts[plugin.id])
            for arg in pairing.own.outputs:
                if arg.name.startswith(PREFIXES[derivative.kind]) and arg.name not in pairing.results:
                    raise InvalidArtifact(f"its output {arg.name} belongs to none of its primal's arguments")
            kernel["derivative"] = parsed.to_data("primal")
        except InvalidArtifact as error:
            self._warn(f"{name} is imported as an ordinary kernel, and not as a derivative: {error}")


def _expose_tangents(cells: dict[str, Cell], primal: Contract) -> None:
    """hawk hides the tangent of a reduction that is read again, and gives a vector's as one cell for each column."""
    for arg in primal.outputs:
        name, width = f"dot_{arg.name}", arg.fixed_length or 0
        columns = [name] if name in cells else [f"{name}_{column}" for column in range(min(width, len(cells)))]
        if columns and all(each in cells for each in columns):
            parts = [*map(cells.pop, columns)]
            cells[name] = Cell(op=parts[0].op, columns=sum(each.columns for each in parts))


def _grouped(plugins: list[Plugin]) -> Iterator[list[Plugin]]:
    """Each with the later stages that it was split into."""
    by_id = {each.id: each for each in plugins}
    later = {stage.kernel for each in plugins for stage in each.sidecar.stages[1:]}
    for plugin in (each for each in plugins if each.id not in later):
        if missing := [stage.kernel for stage in plugin.sidecar.stages[1:] if stage.kernel not in by_id]:
            raise InvalidArtifact(f"{plugin.origin}: its stage {missing[0]!r:.80} is not in the bundle")
        yield [plugin, *(by_id[stage.kernel] for stage in plugin.sidecar.stages[1:])]


def _primals_first(found: list[list[Plugin]]) -> list[list[Plugin]]:
    primals = {each[0].id: derivative.primal for each in found if (derivative := each[0].sidecar.derivative)}

    def order(stages: list[Plugin]) -> int:
        chain: dict[str | None, None] = {}
        name: str | None = stages[0].id
        while name in primals and name not in chain:
            chain[name], name = None, primals[name]
        return len(chain)

    return sorted(found, key=order)


def _merge(kernel: Kernel, other: Kernel) -> None:
    """Bundles for several devices make one kernel. A library that is in all of them counts once."""
    if kernel is other:
        return
    if {**kernel, "build": None} != {**other, "build": None}:
        raise DuplicateArtifact(f"{kernel['target']} is also in an earlier bundle, with other arguments or types")

    def facts(build: Kernel) -> Kernel:
        return {**build, "file": build.get("file") and read_all(build["file"])}

    for build in other.get("build", ()):
        kernel["build"] += [build] * (facts(build) not in map(facts, kernel["build"]))
