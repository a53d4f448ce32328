"""A plugin that takes more than one launch, as a pipeline: its stages, the folds of its sums, and its cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerndex.formats.architectures import cpu_family
from kerndex.formats.arguments import BufferArg, parse_argument
from kerndex.formats.errors import InvalidArtifact
from kerndex.registry.eagle import entries
from kerndex.registry.eagle.bundle import Plugin
from kerndex.registry.eagle.roles import Arg, Names, Roles, dimensions, product

_FINISH = Path(__file__).parent / "finish"
_OPS = {"sum": 0, "mean": 0, "max": 1, "min": 2}
"""As finish.h numbers them. A mean's terms are divided already."""


class Launches:
    def __init__(self, name: str, version: int, arch: str, names: Names) -> None:
        self._name, self._version, self._arch, self._names = name, version, arch, names
        self._parts: dict[str, dict[str, Any]] = {}
        self._stages: list[dict[str, Any]] = []
        self._args: dict[str, Arg] = {}
        self._scratch: dict[str, str] = {}

    def kernels(self, stages: Sequence[tuple[Plugin, Roles]]) -> list[dict[str, Any]]:
        """The pipeline, and then its parts."""
        for number, (plugin, roles) in enumerate(stages, 1):
            suffix = f"_{number}" * (len(stages) > 1)
            given = self._launch(f"launch{suffix}", plugin, roles, stages[0][0])
            for companion, target in plugin.sidecar.companions.items():
                self._fold(f"fold{suffix}_{target}", plugin, roles, given, target, companion)
            for plane in (plane for plane in roles.columns if plane in roles.rows):
                self._finish(plugin, roles, given, plane, stages[0][0])
        pipeline = entries.contract(self._args.values(), [roles for _, roles in stages])
        pipeline |= {"scratch": [*self._scratch.values()], "stages": self._stages}
        return [{"target": self._name, "version": self._version, **pipeline}, *self._parts.values()]

    def _launch(self, part: str, plugin: Plugin, roles: Roles, first: Plugin) -> dict[str, str]:
        """Returns what the pipeline gives for each argument."""
        args, given = dict(roles.args), {}
        for name, arg in roles.args.items():
            if not isinstance(arg, BufferArg):
                given[name] = self._share(arg)
            elif name in roles.rows or name in plugin.sidecar.companions:
                given[name] = self._keep(self._names[f"{name}_{len(self._stages)}"], arg)
            elif name in roles.columns:
                given[name] = self._column(roles, name, first)
            elif name in first.sidecar.keyed:
                if name not in self._scratch:
                    args[name] = arg._replace(access="zeroed", fill=None)
                given[name] = self._keep(name, arg)
            else:
                given[name] = self._share(arg)
        given |= {name: name for name in dimensions(args.values(), roles.lanes)}
        builds = entries.main_builds(plugin, roles, self._arch)
        self._add(part, {**entries.contract(args.values(), [roles]), "build": builds}, given)
        return given

    def _fold(self, part: str, plugin: Plugin, roles: Roles, given: dict[str, str], *planes: str) -> None:
        buffers = [arg for arg in map(roles.args.get, planes) if isinstance(arg, BufferArg) and arg.shape is not None]
        if len(buffers) != 2:
            raise InvalidArtifact(
                f"companions names {' and '.join(planes):.200}, which are not a sum and its companion"
            )
        size, real = self._names["size"], roles.real
        args = [f"{name}: inout {real}[{size}]" for name in planes]
        builds = entries.fold_builds(plugin, roles, planes, planes[0], size, self._arch)
        flat = {arg.name: f"{given[arg.name]} as [{product(arg.shape or ())}]" for arg in buffers}
        self._add(part, {"args": [*args, f"{size}: u32"], **_trials(**dict.fromkeys(planes, 2)), "build": builds}, flat)

    def _finish(self, plugin: Plugin, roles: Roles, given: dict[str, str], plane: str, first: Plugin) -> None:
        """eagle's runtime ends a reduction itself, so here a kernel of kerndex's does."""
        op, real = first.sidecar.cells[roles.columns[plane][0]].op, roles.real
        on_cpu = {"format": "cpu_object", "source": _FINISH.with_suffix(".c"), "arch": cpu_family(self._arch)}
        on_cuda = {"format": "cuda_ptx", "source": _FINISH.with_suffix(".cu"), "block": [1024]}
        common = {"entry": "finish", "flags": [f"-DREAL={'float' if real == 'f32' else 'double'}"]}
        builds = {format == "cpu_object": on_cpu if format == "cpu_object" else on_cuda for format in plugin.payloads}
        kernel = {
            "args": [f"rows: in {real}[n]", f"lost: in {real}[n]?", f"cell: out {real}[1]", "n: u32"],
            "static": [f"op: i32 = {_OPS[op]}"],
            **_trials(rows=2, lost=1e-7),
            "build": [{**build, **common} for build in builds.values()],
        }
        lost = {"lost": given[f"{plane}_comp"]} if f"{plane}_comp" in roles.rows else {}
        self._add(f"finish_{op}", kernel, {"rows": given[plane], **lost, "cell": self._column(roles, plane, first)})

    def _column(self, roles: Roles, plane: str, first: Plugin) -> str:
        name, column = roles.columns[plane]
        cell = parse_argument(f"{name}: out {roles.real}[{first.sidecar.cells[name].columns}]")
        if first.sidecar.cells[name].internal and isinstance(cell, BufferArg):
            self._keep(name, cell)
        else:
            self._args[name] = cell
        return f"{name}[{column}:{column + 1}]"

    def _share(self, arg: Arg) -> str:
        """The first stage that has an argument declares it."""
        earlier = self._args.setdefault(arg.name, arg)
        if isinstance(earlier, BufferArg) and isinstance(arg, BufferArg):
            access = "inout" if arg.is_written and not earlier.is_written else earlier.access
            self._args[arg.name] = (arg if earlier.is_open else earlier)._replace(access=access)
        return arg.name

    def _keep(self, name: str, arg: BufferArg) -> str:
        self._scratch[name] = f"{name}: {arg.dtype}{arg.shape_text}"
        return name

    def _add(self, part: str, kernel: dict[str, Any], given: dict[str, str]) -> None:
        target = f"{self._name}.{part}"
        self._parts[part] = {"target": target, "version": self._version, "doc": f"A part of {self._name}", **kernel}
        self._stages.append({"kernel": f"{target}.v{self._version}", "args": given})


def _trials(**most: float) -> dict[str, Any]:
    return {"reference": {"ulp": 4}, "inputs": {name: {"min": 0, "max": each} for name, each in most.items()}}
