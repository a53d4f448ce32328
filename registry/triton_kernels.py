"""Turns a Triton kernel into a kernel for `build`, with what its compiler assumed written into the contract."""

import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from kerndex.formats.architectures import parse_sm
from kerndex.formats.arguments import BufferArg, ScalarArg, parse_argument
from kerndex.formats.contract import Contract
from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import InvalidArtifact, about, suggest
from kerndex.formats.expressions import NAME, UNITS, parse_expression
from kerndex.formats.payloads.ptx import Ptx, loadable_ptx
from kerndex.registry.manifest import check_fields

_TYPES = {name: name for name in DTYPES} | {
    "bool": "i1",
    "f8e4m3": "fp8e4nv",
    "f8e5m2": "fp8e5",
    "f16": "fp16",
    "f32": "fp32",
    "f64": "fp64",
}
"""Triton's name for each dtype."""
_DTYPES = {theirs: ours for ours, theirs in _TYPES.items()} | {"u1": "bool"}
_DIVISIBLE, _DIVISOR = "tt.divisibility", 16
_UNSUPPORTED = {
    "global_scratch_size": "global scratch memory, as tl.make_tensor_descriptor does",
    "profile_scratch_size": "a profiler's scratch memory",
    "instrumentation_mode": "instrumentation",
    "launch_cooperative_grid": "a cooperative launch",
}


def from_triton(
    kernel: Any,
    *,
    target: str,
    version: int,
    args: Sequence[str],
    grid: Sequence[int | str],
    params: Mapping[str, int | str] | None = None,
    arch: str | Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """A kernel for `kerndex.build`, with a cubin and PTX for each architecture.

    `kernel` is a `@triton.jit` function, which is compiled for `arch` with the constexpr values in `constants` and
    Triton's `options`; or what a launch or `warmup` of one returned. A parameter gets the argument or dimension of
    its name, or its expression in `params`. `fields` are further keys of a manifest's kernel, such as `where`.
    """
    given = check_fields({"target": target, "version": version, "args": args, "grid": grid, **fields})
    sources = {name: str(value).strip() for name, value in (params or {}).items()}
    with about(f"{target}.v{version}"):
        if taken := {"block", "shared", "cluster", "static", "build"} & fields.keys():
            raise InvalidArtifact(f"{min(taken)} comes from Triton, and cannot be given")
        if hasattr(kernel, "asm"):
            if arch or constants or options:
                raise InvalidArtifact("arch, constants and options are for a @triton.jit function; this is compiled")
            compiled = [kernel]
        else:
            compiled = _compile(kernel, given, sources, arch, constants or {}, options or {})
        translation = _Translation(compiled[0].src, given, sources, constants or {})
        return {**translation.fields, "build": [build for each in compiled for build in translation.builds(each)]}


def _compile(
    function: Any,
    given: dict[str, Any],
    sources: Mapping[str, str],
    arch: str | Sequence[str] | None,
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
) -> list[Any]:
    """Triton is told to assume only what the contract demands. No GPU is needed."""
    if not hasattr(function, "params"):
        raise InvalidArtifact(
            f"a {type(function).__name__} is no @triton.jit function; of an autotuned one, pass what a launch returned"
        )
    if not arch:
        raise InvalidArtifact('a @triton.jit function needs an arch to be compiled for, such as "sm_90"')
    triton = importlib.import_module("triton")
    _check_known("constants", constants, function.arg_names)
    constants = {each.name: each.default for each in function.params if each.is_constexpr and each.has_default} | dict(
        constants
    )
    with about("args"):
        args = {arg.name: arg for arg in map(parse_argument, given["args"])}
    signature, assumed = {}, {}
    for position, parameter in enumerate(function.params):
        name = parameter.name
        if parameter.is_constexpr and name not in constants:
            raise InvalidArtifact(f"constants: {name} is a constexpr, and needs a value")
        source = sources.get(name, name)
        signature[name] = "constexpr" if name in constants else parameter.annotation_type or _type(args.get(source))
        divisor = given.get("align", {}).get(source) or given.get("bounds", {}).get(source, {}).get("multiple_of") or 1
        if name not in constants and divisor % _DIVISOR == 0:
            assumed[(position,)] = [[_DIVISIBLE, _DIVISOR]]

    source = triton.compiler.ASTSource(function, signature, constants, assumed)
    compiled = []
    for sm in map(parse_sm, [arch] if isinstance(arch, str) else arch):
        gpu = triton.backends.compiler.GPUTarget("cuda", 10 * sm.major + sm.minor, 32)
        _check_known("options", options, list(vars(triton.compiler.make_backend(gpu).parse_options({}))))
        try:
            compiled.append(triton.compile(source, target=gpu, options=dict(options)))
        except Exception as error:  # Triton's front end and passes raise errors of every kind.
            raise InvalidArtifact(f"{function.__name__} did not compile for sm_{gpu.arch}:\n{error}") from error
    return compiled


def _type(arg: BufferArg | ScalarArg | None) -> str:
    dtype = arg.dtype if arg else DTYPES["i32"]
    if isinstance(arg, BufferArg):
        return f"*{_TYPES[dtype.name]}"
    # Triton makes Python's integers signed, and kernels count on that: `i < n` differs for an unsigned n.
    return ("i64" if dtype.size == 8 else "i32") if dtype.is_integer else _TYPES[dtype.name]


def _check_known(field: str, given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InvalidArtifact(f"{field}: Triton has no {name!r} here; {suggest(name, known)}")


class _Translation:
    """Of one compiled signature into `params`, and of its assumptions into `where` and `align`."""

    def __init__(self, source: Any, given: dict[str, Any], sources: Mapping[str, str], chosen: Collection[str]) -> None:
        """`chosen` names the parameters that were made constants on purpose."""
        names = source.fn.arg_names
        _check_known("params", sources, names)
        constants = {names[path[0]]: getattr(value, "value", value) for path, value in source.constants.items()}
        constexprs = {*chosen, *(each.name for each in source.fn.params if each.is_constexpr)}
        declared = [text.partition(":")[0].strip() for text in given["args"]]
        self._numbers = {
            name: value for name, value in constants.items() if name in constexprs - {*declared} and type(value) is int
        }
        args = [
            head + bracket + self._fill_in(rest) for head, bracket, rest in (a.partition("[") for a in given["args"])
        ]
        self._contract = Contract({"args": args})
        self._where = [self._fill_in(condition) for condition in given.get("where", [])]
        self._align = dict(given.get("align", {}))
        self._params: list[str] = []
        for position, name in enumerate(names):
            kind, text = source.signature[name], sources.get(name, name)
            with about(f"Triton's parameter {name}"):
                if not isinstance(kind, str) or kind.startswith("tensordesc"):
                    raise InvalidArtifact("tuples and tensor descriptors cannot be passed")
                if name not in constants:
                    divisor = dict(source.attrs.get((position,), ())).get(_DIVISIBLE, 1)
                    (self._pass_buffer if kind.startswith("*") else self._pass_scalar)(text, kind, divisor)
                elif name in sources or name in declared or (name not in constexprs and constants[name] is not None):
                    self._fix(text, constants[name])
        if unused := sorted(self._contract.buffers.keys() - self._params):
            raise InvalidArtifact(f"args: no parameter gets {unused[0]}; params can say which one does")
        self._grid = [self._fill_in(axis) for axis in given["grid"]] or ["1"]
        where = list(dict.fromkeys(self._where))
        self.fields = {**given, "args": args, "grid": self._grid, "where": where, "align": self._align}

    def builds(self, compiled: Any) -> list[dict[str, Any]]:
        metadata = compiled.metadata
        if metadata.target.backend != "cuda":
            raise InvalidArtifact(f"it is compiled for {metadata.target.backend}, and only CUDA is taken")
        for name, need in _UNSUPPORTED.items():
            if getattr(metadata, name, None):
                raise InvalidArtifact(f"it needs {need}, which kerndex does not provide")
        ptx = compiled.asm["ptx"].encode()
        # The rest are Triton's scratch pointers, whose number depends on its version.
        hidden = len(Ptx(loadable_ptx(ptx)).signature(metadata.name).parameters) - len(self._params)
        build = {
            "entry": metadata.name,
            "params": [*self._params, *["u64: 0"] * hidden],
            "block": [32 * metadata.num_warps],
            "shared": metadata.shared,
        }
        if metadata.num_ctas > 1:
            # One program is then a cluster of blocks.
            cluster = getattr(metadata, "cluster_dims", (metadata.num_ctas, 1, 1))
            build["grid"] = [f"({axis}) * {n}" for axis, n in zip([*self._grid, 1, 1], cluster, strict=False)]
            build["cluster"] = list(cluster)
        return [
            {**build, "format": "cuda_cubin", "payload": compiled.asm["cubin"]},
            {**build, "format": "cuda_ptx", "payload": ptx},
        ]

    def _fix(self, text: str, value: Any) -> None:
        """The value is compiled in: a constexpr, or an argument that was 1 or None in the sample launch."""
        if type(value) is not int:
            raise InvalidArtifact(f"it is compiled in as {value!r:.40}, so it cannot be given {text}")
        if (expression := parse_expression(self._integer(text, is_assumed=True))).to_data() != value:
            if not expression.names:
                raise InvalidArtifact(f"it is compiled in as {value}, but {text} is {expression}")
            self._where.append(f"{expression} == {value}")

    def _pass_buffer(self, text: str, kind: str, divisor: int) -> None:
        buffer = self._contract.buffers.get(text)
        if not buffer:
            raise InvalidArtifact(f"args has no buffer {text!r}; {suggest(text, self._contract.buffers)}")
        element = re.sub(r"^\*k?", "", kind)
        if _DTYPES.get(element) != buffer.dtype.name:
            raise InvalidArtifact(f"it is compiled for {_DTYPES.get(element, element)}, but args has {buffer}")
        if buffer.optional:
            raise InvalidArtifact(f"{text} cannot be optional: Triton decides `is None` when it compiles")
        if divisor > 1:
            self._align[text] = max(divisor, self._align.get(text, 1))
        self._params.append(text)

    def _pass_scalar(self, text: str, kind: str, divisor: int) -> None:
        dtype = DTYPES.get(_DTYPES.get(kind, kind))
        if not dtype or not dtype.code:
            raise InvalidArtifact(f"a scalar of type {kind} cannot be passed")
        scalar = self._contract.scalars.get(text)
        if scalar and not scalar.dtype.is_integer:
            if scalar.dtype != dtype:
                raise InvalidArtifact(f"it is compiled as {dtype}, but args has {scalar}")
        elif scalar and not dtype.is_integer:
            raise InvalidArtifact(f"it is compiled as {dtype}, but args has {scalar}")
        else:
            text = self._integer(text, is_assumed=divisor > 1)
            if divisor > 1:
                self._where.append(f"({text}) % {divisor} == 0")
        self._params.append(f"{dtype}: {text}")

    def _integer(self, text: str, is_assumed: bool) -> str:
        """`where` cannot speak of strides. One that Triton assumes something of becomes that of a dense array."""

        def dense(stride: re.Match[str]) -> str:
            buffer = self._contract.buffers.get(stride[1])
            if not buffer or int(stride[2]) >= len(buffer.shape or ()):
                raise InvalidArtifact(f"{stride[0]} needs a buffer that is declared with that axis")
            later = (buffer.shape or ())[int(stride[2]) + 1 :]
            return f"({' * '.join(f'({axis})' for axis in later) or 1})" if is_assumed else stride[0]

        expression = parse_expression(self._fill_in(text))
        with about("it needs an argument or a dimension of its name, or an expression in params"):
            self._contract.check_names((name for name in expression.names if name.isidentifier()), also=[UNITS])
        return re.sub(rf"stride\(({NAME}), (\d+)\)", dense, str(expression))

    def _fill_in(self, text: object) -> str:
        """Put the constexprs' values for their names."""
        return re.sub(rf"\b{NAME}\b(?!\s*\()", lambda name: str(self._numbers.get(name[0], name[0])), str(text))
