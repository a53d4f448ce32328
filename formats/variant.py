"""One build of a kernel, all but its payload. Manifests, files and servers all come in by this door."""

from collections.abc import Mapping
from typing import Any

from kerndex.formats.architectures import ANY, CUDA_FORMATS, check_arch, parse_release
from kerndex.formats.arguments import parse_static
from kerndex.formats.contract import Contract, check_unique
from kerndex.formats.derivatives import parse_derivative
from kerndex.formats.dtypes import DTYPES, parse_dtype
from kerndex.formats.errors import ArgumentMismatch, InvalidArtifact, about, suggest
from kerndex.formats.expressions import UNITS, Expression, parse_expression, stride_name
from kerndex.formats.fields import expect, field, strings
from kerndex.formats.geometry import Geometry, LaunchRule
from kerndex.formats.keys import PIPELINE, Key
from kerndex.formats.lazy import lazy
from kerndex.formats.params import MAX_BYTES, Declared, Leaf, lay_out, leaves, param_data, parse_param
from kerndex.formats.stages import Stages
from kerndex.formats.trials import parse_inputs, parse_reference

ABIS = ("plain", "grid", "params", "range")
COUNTS = {"params": DTYPES["i32"], "range": DTYPES["i64"]}
"""The ABIs that pass an array of pointers, and the type of the count that each passes last."""
MAX_ALIGNMENT = 256
"""What every backend's allocator gives."""
MAX_PUSH_CONSTANTS = 128
MAX_ENTRY = 1 << 16


class Variant:
    """Built from a record's fields. Fields that it does not know are ignored, so that records can grow."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.key = Key(field(data, "target", str), field(data, "version", int), field(data, "format", str))
        self.key.check()
        self.arch = field(data, "arch", str, ANY)
        check_arch(self.key.format, self.arch)
        self.entry = field(data, "entry", str)
        if not (0 < len(self.entry.strip()) <= MAX_ENTRY and self.entry.isascii() and self.entry.isprintable()):
            raise InvalidArtifact(f"entry {self.entry!r:.80} is not a symbol's name")
        self.doc = field(data, "doc", str, "")
        self.checked = field(data, "checked", str, "")
        """How much of the entry's parameters the build could hold the contract against."""
        self.contract = Contract(data)
        self._read_static(data)
        self._read_rule(data)
        self._read_params(data)
        self._read_abi(data)
        self._read_needs(data)
        self.reference, self.inputs = parse_reference(data), parse_inputs(data, self.contract)
        self._read_derivatives(data)
        self.stages = Stages(data, self.contract) if self.key.format == PIPELINE else None
        if self.stages and (
            self.arch != ANY or self.static or self.rule.names or param_data(self.params) != [*self.declared]
        ):
            raise InvalidArtifact("a pipeline has no arch, static, params or geometry of its own")
        self.push_constants = self._push_constants() if self.key.format == "vulkan_spirv" else None

    def __str__(self) -> str:
        return f"{self.key.name} {self.key.format} {self.arch}"

    def to_data(self) -> dict[str, Any]:
        data = {
            **self.key._asdict(),
            "arch": self.arch,
            "entry": self.entry,
            "doc": self.doc,
            **self.contract.to_data(),
            "static": [str(arg) for arg in self.static.values()],
            "params": param_data(self.params),
            **self.rule.to_data(),
            "align": dict(sorted(self.align.items())),
            "requires": {"dtypes": self.dtypes, "features": self.features, "subgroup": self.subgroup},
            "checked": self.checked or None,
            "ptx_version": self.ptx_version and str(self.ptx_version),
            "cuda_version": self.cuda_version and str(self.cuda_version),
            "fingerprint": self.contract.fingerprint,
            "abi": self.abi if self.key.format == "cpu_object" else None,
            "count": self.count and self.count.to_data(),
            "push_constants": self.push_constants,
            **(self.stages.to_data() if self.stages else {}),
            "derivative": self.derivative and self.derivative.to_data("primal"),
            "derivatives": [each.to_data("kernel") for each in self.derivatives] or None,
            "reference": self.reference and self.reference.to_data(),
            "inputs": {name: self.inputs[name].to_data() for name in sorted(self.inputs)} or None,
        }
        return {name: value for name, value in data.items() if value is not None}

    @property
    def needs(self) -> list[tuple[str, int]]:
        """The kernels that it cannot run without."""
        return self.stages.kernels if self.stages else []

    @property
    def declared(self) -> Declared:
        return {arg.name: arg for arg in self.contract.args} | self.static

    @property
    def operands(self) -> list[Leaf]:
        """Every machine value of a launch, in order."""
        return [*leaves(self.params)]

    @lazy
    def names(self) -> frozenset[str]:
        """Every name that a check, the geometry or a computed parameter depends on."""
        computed = (each.names for each in (*(leaf.expression for leaf in self.operands), self.count) if each)
        return self.contract.names.union(self.rule.names, *computed, self.stages.names if self.stages else ())

    def alignment(self, buffer: str) -> int:
        return max(self.align.get(buffer, 1), self.contract.buffers[buffer].dtype.size)

    def geometry(self, given: Mapping[str, object]) -> Geometry:
        """The geometry for these scalars and dimensions. Only those that it depends on are needed."""
        contract, values = self.contract, dict(self.constants)
        for name, value in given.items():
            if name not in contract.scalars and name not in contract.dimensions and name != UNITS:
                known = sorted({*contract.scalars, *contract.dimensions})
                raise ArgumentMismatch(f"there is no scalar or dimension {name!r}; {suggest(name, known)}")
            dtype = contract.scalars[name].dtype if name in contract.scalars else DTYPES["u64"]
            scalar = dtype.convert(name, value)
            if dtype.is_integer:
                values[name] = int(scalar)
        contract.check_values(values)
        return self.rule.derive(values)

    def _read_static(self, data: Mapping[str, Any]) -> None:
        texts = strings(data, "static")
        with about("static"):
            static = [parse_static(text) for text in texts]
            taken = {*self.contract.buffers, *self.contract.scalars, *self.contract.dimensions}
            check_unique([*taken, *(arg.name for arg in static)])
        self.static = {arg.name: arg for arg in static}
        self.constants = {arg.name: int(arg.value) for arg in static if arg.dtype.is_integer}
        """The static arguments that expressions may use."""

    def _read_rule(self, data: Mapping[str, Any]) -> None:
        self.rule = LaunchRule(data if self.key.format in CUDA_FORMATS else {**data, "cluster": []})
        for part, axes in self.rule.parts.items():
            with about(part):
                names = (name for axis in axes for name in axis.names)
                self.contract.check_names(names, also=[UNITS, *self.constants])

    def _read_params(self, data: Mapping[str, Any]) -> None:
        contract = self.contract
        declared = self.declared
        sources = field(data, "params", list, list(declared))
        strides = {
            stride_name(name, axis): (name, axis)
            for name, arg in contract.buffers.items()
            for axis in range(len(arg.shape or ()))
        }
        with about("params"):
            self.params = [parse_param(source, declared) for source in sources]
            passed = list(leaves(self.params))
            names = {name for leaf in passed if leaf.expression for name in leaf.expression.names}
            contract.check_names(names, also=[UNITS, *self.constants, *strides])
            for arg in contract.outputs:
                if not any(leaf.name == arg.name for leaf in passed):
                    raise InvalidArtifact(f"the output {arg.name} is not passed, so it would never be written")
            self.block = lay_out(self.params)
            if self.block.size > MAX_BYTES:
                raise InvalidArtifact(f"they take {self.block.size} bytes; the limit is {MAX_BYTES}")
        self.strides = {name: strides[name] for name in sorted(names & strides.keys())}
        """The buffer and axis of each stride that the entry is told."""

    def _read_abi(self, data: Mapping[str, Any]) -> None:
        self.abi = field(data, "abi", str, "plain")
        if self.abi not in ABIS:
            raise InvalidArtifact(f"unknown abi {self.abi!r}; {suggest(self.abi, ABIS)}")
        if self.abi != "plain" and self.key.format != "cpu_object":
            raise InvalidArtifact(f"abi is for cpu_object, not {self.key.format}")
        if ("count" in data) != (self.abi in COUNTS):
            raise InvalidArtifact('count and abi = "params" or "range" go together: it is the entry\'s last parameter')
        self.count: Expression | None = None
        if "count" in data:
            with about("count"):
                self.count = parse_expression(data["count"])
                self.contract.check_names(self.count.names, also=[UNITS, *self.constants])
            if self.abi == "range" and max(len(self.rule.parts[part]) for part in ("grid", "block")) > 1:
                raise InvalidArtifact('abi = "range" needs a grid and a block of one axis')

    def _read_needs(self, data: Mapping[str, Any]) -> None:
        buffers = self.contract.buffers
        self.align: dict[str, int] = field(data, "align", dict, {})
        for name, alignment in self.align.items():
            with about(f"align.{name}"):
                if name not in buffers:
                    raise InvalidArtifact(f"there is no such buffer; {suggest(name, buffers)}")
                if not 1 <= expect(alignment, int) <= MAX_ALIGNMENT or alignment.bit_count() != 1:
                    raise InvalidArtifact(f"{alignment} is not a power of two up to {MAX_ALIGNMENT}")
        requires = field(data, "requires", dict, {})
        with about("requires"):
            self.dtypes = sorted({parse_dtype(name).name for name in strings(requires, "dtypes")})
            self.features = sorted(set(strings(requires, "features")))
            self.subgroup = sorted(set(strings(requires, "subgroup")))
        self.ptx_version, self.cuda_version = (
            parse_release(field(data, name, str)) if name in data else None for name in ("ptx_version", "cuda_version")
        )
        """The PTX that it is written in; the toolkit that made a cubin."""

    def _read_derivatives(self, data: Mapping[str, Any]) -> None:
        name, listed = self.key.name, field(data, "derivatives", list, [])
        with about("derivative"):
            self.derivative = parse_derivative(data["derivative"], kernel=name) if "derivative" in data else None
            """What it is a derivative of."""
            self.derivatives = [parse_derivative(each, primal=name) for each in listed]
            """Its own. They are no part of its terms, so each one's record must bear them out."""

    def _push_constants(self) -> dict[str, Any]:
        # SPIR-V has no bool in memory; shaders take one as a 32-bit integer.
        scalars = [
            leaf._replace(dtype=DTYPES["u32"]) if leaf.dtype.name == "bool" else leaf
            for leaf in leaves(self.params)
            if leaf.kind in ("scalar", "computed")
        ]
        block = lay_out(scalars)
        size = block.size + -block.size % 4
        if size > MAX_PUSH_CONSTANTS:
            raise InvalidArtifact(f"the scalars take {size} bytes of push constants; the limit is {MAX_PUSH_CONSTANTS}")
        return {"size": size, "offsets": dict(zip((leaf.text for leaf in scalars), block.offsets, strict=True))}
