"""A bundle's JSON documents, as far as a launch depends on them. What could not be launched right is refused."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from kerndex.formats.errors import InvalidArtifact, LimitExceeded, suggest
from kerndex.formats.expressions import NAME
from kerndex.registry.files import open_input

NEWEST_SCHEMA, NEWEST_PARAMS_SCHEMA = 3, 2
ABIS = ("aether-abi/1", "aether-abi/2")
ROLES = (
    *("per_sample", "vec_in", "mat_in", "terminated", "lookup", "wide_in"),
    *("mutable", "out", "wide_out", "accum_out", "uniform", "nsamples"),
)
MAX_DOCUMENT = 16 << 20

Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Extent = Annotated[int, Field(gt=0, lt=2**32)]
Document = TypeVar("Document", bound=BaseModel)


class Listed(BaseModel):
    id: str
    artifact: str
    sidecar: str | None = None
    format: Literal["host", "ptx", "cubin"]
    enabled: bool = True


class Manifest(BaseModel):
    plugins: list[Listed]


class Uniform(BaseModel):
    name: str
    dtype: Literal["float", "int"] = "float"


class Mutable(BaseModel):
    name: str
    dtype: Literal["scalar", "float", "int", "int32", "uint32", "vector", "matrix"]
    width: Extent | None = None
    shape: tuple[Extent, Extent] | None = None
    prior: bool = False
    default: int | float | None = None


class Table(BaseModel):
    name: str
    kind: Literal["lookup"]
    count: Extent
    shape: list[Extent] = []


class Axis(BaseModel):
    label: Name | None
    extent: Extent | None


class Axes(BaseModel):
    payload: list[Extent] = []
    axes: Annotated[list[Axis], Field(min_length=1)]


class Box(BaseModel):
    """Each thread computes T lanes that lie `stride` apart."""

    T: Extent
    stride: Extent


class Launch(BaseModel):
    lane_space: Axes = Axes(axes=[Axis(label=None, extent=None)])
    block: Extent | None = None
    box: Box | None = None


class Cell(BaseModel):
    """A reduction over all samples. The kernel writes a row for every 32 of them, and its runtime does the rest."""

    op: Literal["sum", "mean", "max", "min"]
    columns: Annotated[int, Field(gt=0, le=64)]
    internal: bool = False


class Keyed(BaseModel):
    """A reduction along some axes, which one stage hands to the next."""

    width: Extent
    axes: list[tuple[str, Extent | None]]


class Stage(BaseModel):
    kernel: str


class Dispatch(BaseModel):
    K: Extent
    policy: str
    mix: str | None = None


class Finish(BaseModel):
    mask: str
    counter: str


class Derivative(BaseModel):
    kind: Literal["vjp", "jvp"]
    wrt: list[str]
    primal: str | None = None
    residuals: list[Any] = []


class Sidecar(BaseModel):
    schema_version: int = 1
    params_schema: int = 1
    aether_abi: str
    kernel: str
    host_entry: str | None = None
    scalar_type: Literal["float64", "float32", "softdouble"] = "float64"
    exec_targets: list[Literal["host", "device"]] | None = None
    exec_access: Literal["sample_local", "cross_sample_read", "cross_sample_write"] | None = None
    arg_spec: list[tuple[str, Name]]
    arg_dtypes: dict[str, Literal["float64", "float32", "int64", "int32", "uint32", "bool"]] = {}
    arg_widths: dict[str, Extent] = {}
    vec_widths: dict[str, Extent] = {}
    mat_shapes: dict[str, tuple[Extent, Extent]] = {}
    params: list[Uniform | str] = []
    mutables: list[Mutable] = []
    buffers: list[Table] = []
    param_planes: list[str] = []
    """Uniforms that are passed as tables of one cell."""
    launch: Launch = Launch()
    plane_axes: dict[str, Axes] = {}
    gather_mats: dict[str, list[bool] | None] = {}
    adjoint_like: dict[str, str] = {}
    companions: dict[str, str] = {}
    """For each plane that holds what a compensated sum has lost, the sum's own."""
    cells: dict[Name, Cell] = {}
    keyed: dict[str, Keyed] = {}
    stages: list[Stage] = []
    dispatch: list[Dispatch] = []
    finish: Finish | None = None
    derivative: Derivative | None = None


def read_manifest(path: Path) -> Manifest:
    return _read(path, Manifest)


def read_sidecar(path: Path) -> Sidecar:
    sidecar = _read(path, Sidecar)
    if sidecar.params_schema > NEWEST_PARAMS_SCHEMA:
        raise InvalidArtifact(f"params_schema is {sidecar.params_schema}; kerndex reads up to {NEWEST_PARAMS_SCHEMA}")
    if sidecar.aether_abi not in ABIS:
        raise InvalidArtifact(f"unknown aether_abi {sidecar.aether_abi!r:.40}; expected {' or '.join(ABIS)}")
    if (sidecar.aether_abi == ABIS[0]) != (sidecar.schema_version == 1):
        raise InvalidArtifact(f"{sidecar.aether_abi} does not go with schema_version {sidecar.schema_version}")
    for role, name in sidecar.arg_spec:
        if role not in ROLES:
            raise InvalidArtifact(f"{name} has the unknown role {role!r:.40}; {suggest(role, ROLES)}")
    described = [*sidecar.arg_dtypes, *(getattr(each, "name", each) for each in (*sidecar.params, *sidecar.mutables))]
    if unpassed := {*described} - {name for _, name in sidecar.arg_spec}:
        raise InvalidArtifact(f"it describes {min(map(str, unpassed))!r:.80}, which is not in its arg_spec")
    for name, dtype in sidecar.arg_dtypes.items():
        if dtype.startswith("float") and (dtype == "float32") != (sidecar.scalar_type == "float32"):
            raise InvalidArtifact(f"{name} is {dtype}, but its scalar_type is {sidecar.scalar_type}")
    if sidecar.derivative and sidecar.derivative.residuals:
        saved = ", ".join(map(str, sidecar.derivative.residuals))
        raise InvalidArtifact(f"it is a derivative with residuals ({saved:.200}), which its primal does not return")
    if any(each.policy == "segmented" for each in sidecar.dispatch):
        raise InvalidArtifact(
            "its dispatch is segmented, which needs eagle to sort the samples; build it with another policy"
        )
    if ("lookup", "active_map") in sidecar.arg_spec:
        raise InvalidArtifact("it reads an active set, which only eagle keeps; build it without active_set")
    return sidecar


def _read(path: Path, model: type[Document]) -> Document:
    with open_input(path) as file:
        if len(content := file.read(MAX_DOCUMENT + 1)) > MAX_DOCUMENT:
            raise LimitExceeded(f"it is larger than {MAX_DOCUMENT} bytes")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidArtifact(f"it is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise InvalidArtifact("it is not a JSON object")
    # First, since anything else may have another meaning in a newer one.
    version = data.get("schema_version", data.get("version", 1) if model is Manifest else 1)
    if type(version) is not int or not 1 <= version <= NEWEST_SCHEMA:
        raise InvalidArtifact(f"its schema_version is {version!r:.20}, and this kerndex reads 1 to {NEWEST_SCHEMA}")
    if data.get("pattern", "pure") not in ("pure", "vector"):
        raise InvalidArtifact(f"its pattern is {data['pattern']!r:.40}, and only pure and vector plugins are kernels")
    if data.get("sample_sums"):
        raise InvalidArtifact("it has the sample_sums of schema 2; build it again with hawk 0.7 or newer")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        is_name = problem["type"] == "string_pattern_mismatch"
        rule = "a name is up to 64 ASCII letters, digits and _" if is_name else problem["msg"]
        cause = " is missing" if problem["type"] == "missing" else f" is {problem['input']!r:.60}: {rule}"
        raise InvalidArtifact(f"{place:.200}{cause}") from None
