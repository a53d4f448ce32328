"""The manifest: TOML, checked by pydantic, unfolded into one recipe for each variant."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from kerndex.formats.contract import Contract
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.keys import FORMATS, Key
from kerndex.registry.files import open_input


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Bounds(_Table):
    min: int | None = None
    opt: int | None = None
    max: int | None = None
    multiple_of: int | None = None


class Requires(_Table):
    dtypes: list[str] = []
    features: list[str] = []
    subgroup: list[str] = []


class _Launch(_Table):
    """What a kernel sets for all its builds, and a build may set for itself."""

    grid: list[Any] = []
    block: list[Any] = []
    cluster: list[Any] = []
    shared: Any = 0
    align: dict[str, int] = {}
    requires: Requires = Requires()
    params: list[Any] = []
    static: list[str] = []


class Build(_Launch):
    format: str
    entry: str
    source: str | None = None
    file: str | None = None
    arch: str | list[str] | None = None
    abi: str = "plain"
    count: Any = None
    flags: list[str] = []


class Kernel(_Launch):
    target: str
    version: int
    doc: str = ""
    args: list[str]
    bounds: dict[str, Bounds] = {}
    where: list[str] = []
    in_place: list[list[str]] = []
    build: list[Build]


class Manifest(_Table):
    kernel: list[Kernel]


class Recipe(NamedTuple):
    """How to get one variant."""

    label: str
    fields: dict[str, Any]
    """Its record, but for the architecture."""
    arch: str | None
    path: str
    """Relative to the manifest."""
    is_source: bool
    flags: tuple[str, ...]

    @property
    def format(self) -> str:
        return str(self.fields["format"])


def read_manifest(path: Path) -> list[Recipe]:
    with open_input(path) as file, about(path):
        try:
            document = tomllib.loads(file.read().decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise InvalidArtifact(f"it is not TOML in UTF-8: {error}") from None
        try:
            manifest = Manifest.model_validate(document)
        except ValidationError as error:
            problems = dict.fromkeys(_explain(problem, document) for problem in error.errors()[:20])
            raise InvalidArtifact("\n  ".join(problems)) from None
        return [recipe for kernel in manifest.kernel for recipe in _recipes(kernel)]


def _recipes(kernel: Kernel) -> Iterator[Recipe]:
    common = kernel.model_dump(exclude_unset=True, exclude={"build"})
    name = f"{kernel.target}.v{kernel.version}"
    if not kernel.build:
        raise InvalidArtifact(f"{name}: it has no [[kernel.build]]")
    with about(name):
        Key(kernel.target, kernel.version, FORMATS[0]).check()
        Contract(common)
    for number, build in enumerate(kernel.build, 1):
        label = f"{name}, build {number}"
        if build.format not in FORMATS:
            raise InvalidArtifact(f"{label}: unknown format {build.format!r}; {suggest(build.format, FORMATS)}")
        if (build.source is None) == (build.file is None):
            raise InvalidArtifact(f"{label}: give either source (to compile) or file (already built)")
        if build.arch == []:
            raise InvalidArtifact(f"{label}: arch is an empty list")
        own = build.model_dump(exclude_unset=True, exclude={"source", "file", "arch", "flags"})
        path = build.source or build.file or ""
        for arch in build.arch if isinstance(build.arch, list) else [build.arch]:
            yield Recipe(f"{label} ({build.format})", common | own, arch, path, build.file is None, (*build.flags,))


def _explain(problem: ErrorDetails, document: dict[str, Any]) -> str:
    steps, places = list(problem["loc"]), []
    table: type[_Table] = Manifest
    if len(steps) > 2 and steps[0] == "kernel" and isinstance(steps[1], int):
        target = document["kernel"][steps[1]].get("target")
        places.append(target if isinstance(target, str) else f"kernel {steps[1] + 1}")
        steps, table = steps[2:], Kernel
    if len(steps) > 2 and steps[0] == "build" and isinstance(steps[1], int):
        places.append(f"build {steps[1] + 1}")
        steps, table = steps[2:], Build
    place = f"{', '.join(places)}: " if places else ""
    name = "arch" if steps[0] == "arch" else ".".join(step for step in steps if isinstance(step, str))

    if problem["type"] == "missing":
        return f"{place}{name} is missing"
    if problem["type"] == "extra_forbidden":
        if table is Build and name in Kernel.model_fields:
            return f"{place}{name} belongs to the kernel; move it above the first [[kernel.build]]"
        if table is Kernel and name in Build.model_fields:
            return f"{place}{name} belongs under [[kernel.build]]"
        inner: dict[str | int, type[_Table]] = {"bounds": Bounds, "requires": Requires}
        known = (inner[steps[0]] if len(steps) > 1 else table).model_fields
        return f"{place}unknown key {name!r}; {suggest(steps[-1], known)}"
    if name in ("kernel", "build"):
        return f"{place}write each {name} as a table under [[{'kernel' if name == 'kernel' else 'kernel.build'}]]"
    expected = problem["msg"].lower()
    if name == "arch":
        expected = "it should be a string or a list of strings"
    elif problem["type"] == "model_type":
        expected = f"it should be a table such as {'{ features = [...] }' if name == 'requires' else '{ max = 1024 }'}"
    return f"{place}{name}: {expected}, not {problem['input']!r:.60}"
