"""The manifest: TOML or Python data, checked by pydantic, unfolded into one recipe for each variant."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from kerndex.formats.contract import Contract
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.keys import FORMATS, PIPELINE, Key, check_format
from kerndex.formats.params import MAX_NESTING
from kerndex.registry.files import open_input
from kerndex.registry.layout import MAGIC
from kerndex.registry.toolchain import HOST_LEVELS

Axes = Annotated[list[Any], BeforeValidator(lambda axes: [axes] if isinstance(axes, int | str) else axes)]

_SAMPLES = {
    "requires": "features = [...]",
    "reference": 'kernel = "demo.ref.v1", ulp = 4',
    "derivative": 'kind = "vjp", primal = "demo.energy.v1", wrt = ["v"]',
}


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

    grid: Axes = []
    block: Axes = []
    cluster: Axes = []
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
    payload: bytes | None = None
    arch: str | list[str] | None = None
    abi: str = "plain"
    count: Any = None
    flags: list[str] = []


class Reference(_Table):
    kernel: str | None = None
    ulp: int = 0
    atol: float = 0.0


class Inputs(_Table):
    min: Any = None
    max: Any = None
    shape: list[Any] | None = None


class Derivative(_Table):
    kind: str
    primal: str
    wrt: list[str]


class _Named(_Table):
    target: str
    version: int
    doc: str = ""
    args: list[str]
    bounds: dict[str, Bounds] = {}
    where: list[str] = []
    reference: Reference | None = None
    inputs: dict[str, Inputs] = {}
    derivative: Derivative | None = None


class Kernel(_Named, _Launch):
    in_place: list[list[str]] = []
    build: list[Build]


class Pipeline(_Named):
    scratch: list[str] = []
    stages: list[Any]


class Manifest(_Table):
    kernel: list[Kernel] = []
    pipeline: list[Pipeline] = []


class Recipe(NamedTuple):
    """How to get one variant."""

    label: str
    fields: dict[str, Any]
    """Its record, but for the architecture."""
    arch: str | None
    folder: Path
    name: str
    """Of its source or file, relative to the folder."""
    content: Path | bytes
    is_source: bool
    flags: tuple[str, ...]

    @property
    def format(self) -> str:
        return str(self.fields["format"])


def read_manifest(path: Path) -> list[Recipe]:
    with open_input(path) as file, about(path):
        if (content := file.read(len(MAGIC))) == MAGIC:
            raise InvalidArtifact("it is a registry, and a build takes manifests")
        try:
            document = tomllib.loads((content + file.read()).decode("utf-8-sig"))
        except (ValueError, RecursionError) as error:
            raise InvalidArtifact(f"it is not TOML in UTF-8: {error}") from None
        return _unfold(_validate(document), path.parent, f"{path}: ")


def read_kernel(kernel: object, number: int) -> list[Recipe]:
    """One `[[kernel]]` or `[[pipeline]]` as a dict. Its paths are relative to the working directory."""
    if not isinstance(kernel, Mapping):
        raise InvalidArtifact(f"kernel {number} is {kernel!r:.60}, but must be a dict, or the path of a manifest")
    return _unfold(_validate({"pipeline" if "stages" in kernel else "kernel": [_as_toml(kernel)]}, number), Path(), "")


def check_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A kernel's own keys, without builds, once their names and types are right."""
    kernel = _validate({"kernel": [{**_as_toml(fields), "build": []}]}).kernel[0]
    return kernel.model_dump(exclude_unset=True, exclude={"build"})


def _as_toml(value: Any, depth: int = 0) -> Any:
    """Python has several spellings for each of TOML's types, and None for a key that is left out."""
    if depth > 2 * MAX_NESTING:
        raise InvalidArtifact("a kernel's lists or dicts nest too deep")
    if isinstance(value, Mapping):
        return {name: _as_toml(each, depth + 1) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_as_toml(each, depth + 1) for each in value]
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate(document: dict[str, Any], first: int = 1) -> Manifest:
    try:
        return Manifest.model_validate(document)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem, document, first) for problem in error.errors()[:20])
        raise InvalidArtifact("\n  ".join(problems)) from None


def _unfold(manifest: Manifest, folder: Path, origin: str) -> list[Recipe]:
    recipes = [recipe for kernel in manifest.kernel for recipe in _recipes(kernel, folder, origin)]
    for pipeline in manifest.pipeline:
        fields = {**pipeline.model_dump(exclude_unset=True), "format": PIPELINE, "entry": PIPELINE}
        label = f"{origin}{pipeline.target}.v{pipeline.version}"
        recipes.append(Recipe(label, fields, None, folder, PIPELINE, b"", is_source=False, flags=()))
    return recipes


def _recipes(kernel: Kernel, folder: Path, origin: str) -> Iterator[Recipe]:
    common = kernel.model_dump(exclude_unset=True, exclude={"build"})
    name = f"{kernel.target}.v{kernel.version}"
    if not kernel.build:
        raise InvalidArtifact(f"{name}: it has no [[kernel.build]]")
    with about(name):
        Key(kernel.target, kernel.version, FORMATS[0]).check()
        Contract(common)
    for number, build in enumerate(kernel.build, 1):
        label = f"{name}, build {number}"
        if build.format == PIPELINE:
            raise InvalidArtifact(f"{label}: a pipeline is not a build; write it under [[pipeline]]")
        with about(label):
            check_format(build.format)
        if [build.source, build.file, build.payload].count(None) != 2:
            inline = "" if origin else " or payload (its bytes)"
            raise InvalidArtifact(f"{label}: give either source (to compile) or file (already built){inline}")
        if build.arch == []:
            raise InvalidArtifact(f"{label}: arch is an empty list")
        if any("\0" in word for word in (build.source or "", build.file or "", *build.flags)):
            raise InvalidArtifact(f"{label}: a path or flag cannot hold a NUL")
        fields = common | build.model_dump(exclude_unset=True, exclude={"source", "file", "payload", "arch", "flags"})
        path = build.source or build.file or ""
        content = folder / path if build.payload is None else build.payload
        arches = HOST_LEVELS if (build.format, build.arch) == ("cpu_object", "levels") and build.source else build.arch
        for arch in arches if isinstance(arches, list) else [arches]:
            yield Recipe(
                label=f"{origin}{label} ({build.format})",
                fields=fields,
                arch=arch,
                folder=folder.absolute(),
                name=path or "payload",
                content=content,
                is_source=build.source is not None,
                flags=(*build.flags,),
            )


def _explain(problem: ErrorDetails, document: dict[str, Any], first: int) -> str:
    steps, places = list(problem["loc"]), []
    table: type[_Table] = Manifest
    if len(steps) > 2 and (kind := steps[0]) in ("kernel", "pipeline") and isinstance(steps[1], int):
        target = document[str(kind)][steps[1]].get("target")
        places.append(target if isinstance(target, str) else f"{kind} {steps[1] + first}")
        steps, table = steps[2:], Kernel if kind == "kernel" else Pipeline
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
        inner |= {"reference": Reference, "inputs": Inputs, "derivative": Derivative}
        known = (inner[steps[0]] if len(steps) > 1 else table).model_fields
        return f"{place}unknown key {name!r}; {suggest(steps[-1], known)}"
    if name in ("kernel", "pipeline", "build"):
        return f"{place}write each {name} as a table under [[{'kernel.build' if name == 'build' else name}]]"
    expected = problem["msg"].lower()
    if name == "arch":
        expected = "it should be a string or a list of strings"
    elif problem["type"] == "model_type":
        sample = _SAMPLES.get(name, "max = 1024")
        expected = f"it should be a table such as {{ {sample} }}"
    return f"{place}{name}: {expected}, not {problem['input']!r:.60}"
