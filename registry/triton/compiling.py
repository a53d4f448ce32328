"""Compiles a `@triton.jit` function without a GPU, letting Triton assume only what the contract demands."""

import importlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kerndex.formats.architectures import parse_sm
from kerndex.formats.arguments import BufferArg, ScalarArg, parse_argument
from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import InvalidArtifact, about
from kerndex.registry.triton.terms import DIVISIBLE, DIVISOR, TYPE_NAMES, Source, check_known


def compile_function(
    function: Any,
    fields: dict[str, Any],
    sources: Mapping[str, Source],
    arches: Sequence[str],
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
) -> list[Any]:
    triton = importlib.import_module("triton")
    check_known("constants", constants, function.arg_names)
    fixed = {each.name: each.default for each in function.params if each.is_constexpr and each.has_default}
    # Above all a stride of 1, without which no load is vectorised.
    fixed |= {name: each.value for name, each in sources.items() if each.value == 1 and type(each.value) is int}
    fixed |= constants
    with about("args"):
        args = {arg.name: arg for arg in map(parse_argument, fields["args"])}
    signature, assumed = {}, {}
    for position, parameter in enumerate(function.params):
        name = parameter.name
        if name in fixed:
            signature[name] = "constexpr"
            continue
        if parameter.is_constexpr:
            raise InvalidArtifact(f"constants: {name} is a constexpr, and needs a value")
        source = sources.get(name, Source(name))
        signature[name] = parameter.annotation_type or _type(source, args.get(source.text))
        if _is_divisible(source, fields):
            assumed[(position,)] = [[DIVISIBLE, DIVISOR]]

    unit = triton.compiler.ASTSource(function, signature, fixed, assumed)
    compiled = []
    for sm in map(parse_sm, arches):
        gpu = triton.backends.compiler.GPUTarget("cuda", 10 * sm.major + sm.minor, 32)
        check_known("options", options, vars(triton.compiler.make_backend(gpu).parse_options({})))
        try:
            compiled.append(triton.compile(unit, target=gpu, options=dict(options)))
        except Exception as error:  # Triton's front end and passes raise errors of every kind.
            raise InvalidArtifact(f"{function.__name__} did not compile for sm_{gpu.arch}:\n{error}") from error
    return compiled


def _type(source: Source, arg: BufferArg | ScalarArg | None) -> str:
    if isinstance(arg, BufferArg):
        return f"*{TYPE_NAMES[arg.dtype.name]}"
    if source.dtype:
        return TYPE_NAMES[source.dtype.name]
    dtype = (
        arg.dtype
        if arg
        else DTYPES["f32" if type(source.value) is float else "bool" if type(source.value) is bool else "i32"]
    )
    # Triton makes Python's integers signed, and kernels count on that: `i < n` differs for an unsigned n.
    return ("i64" if dtype.size == 8 else "i32") if dtype.is_integer else TYPE_NAMES[dtype.name]


def _is_divisible(source: Source, fields: dict[str, Any]) -> bool:
    conditions = (re.fullmatch(r"(\w+)%([0-9]+)==0", "".join(each.split())) for each in fields.get("where", ()))
    divisors = [
        fields.get("align", {}).get(source.text),
        fields.get("bounds", {}).get(source.text, {}).get("multiple_of"),
        *(int(match[2]) for match in conditions if match and match[1] == source.text),
        source.value,
    ]
    return any(type(divisor) is int and divisor % DIVISOR == 0 for divisor in divisors)
