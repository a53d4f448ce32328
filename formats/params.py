"""What an entry receives, and where each value lies in a C parameter block."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from kerndex.formats.arguments import BufferArg, ScalarArg, StaticArg
from kerndex.formats.dtypes import DTYPES, DType, parse_scalar_dtype
from kerndex.formats.errors import InvalidArtifact, suggest
from kerndex.formats.expressions import Expression, parse_expression
from kerndex.formats.fields import expect

POINTER = DTYPES["u64"]
UNTYPED = "ptr"
MAX_NESTING = 8
MAX_BYTES = 4096
"""The parameter space that every CUDA driver grants."""
TYPED = re.compile(r"(\w+)\s*:(.*)", re.DOTALL)
"""A value with its type before it, as in "u32: n"."""


class Leaf(NamedTuple):
    """One machine value.

    Its `kind` is "pointer" (to a buffer), "scalar" (an argument's value), "reference" (a pointer to a
    scalar's copy in device memory) or "computed" (the value of `expression`).
    """

    kind: str
    dtype: DType
    text: str
    name: str = ""
    expression: Expression | None = None

    @property
    def is_untyped(self) -> bool:
        """Whether it is a buffer that the entry may take as a pointer to anything."""
        return self.text.startswith(f"{UNTYPED}:")


Param: TypeAlias = "Leaf | list[Param]"
"""A list is a C struct, passed by value."""

Declared = Mapping[str, BufferArg | ScalarArg | StaticArg]


def parse_param(source: object, declared: Declared, depth: int = 0) -> Param:
    if isinstance(source, list):
        if not source or depth == MAX_NESTING:
            raise InvalidArtifact(f"a struct needs a field, and nests at most {MAX_NESTING} deep")
        return [parse_param(member, declared, depth + 1) for member in source]
    text = expect(source, str).strip()
    if match := TYPED.fullmatch(text):
        if match[1] == UNTYPED:
            return _untyped(match[2].strip(), declared)
        return _typed(parse_scalar_dtype(match[1]), parse_expression(match[2]), declared)
    name = text.removeprefix("&").strip()
    if name not in declared:
        raise InvalidArtifact(
            f"{name!r:.80} is not an argument (to pass a computed value, give its type: 'u32: n'); "
            + suggest(name, declared)
        )
    arg = declared[name]
    if not isinstance(arg, BufferArg):
        return Leaf("scalar", arg.dtype, name, name) if text == name else Leaf("reference", POINTER, f"&{name}", name)
    if text != name:
        raise InvalidArtifact(f"{text}: {name} is a buffer, and is a pointer already")
    return Leaf("pointer", POINTER, name, name)


def _untyped(name: str, declared: Declared) -> Leaf:
    if not isinstance(declared.get(name), BufferArg):
        raise InvalidArtifact(f"{UNTYPED}: {name:.80} needs a buffer; a null pointer is 'u64: 0'")
    return Leaf("pointer", POINTER, f"{UNTYPED}: {name}", name)


def _typed(dtype: DType, expression: Expression, declared: Declared) -> Leaf:
    text = f"{dtype}: {expression}"
    arg = declared.get(expression.name or "")
    if isinstance(arg, ScalarArg | StaticArg) and not arg.dtype.is_integer:
        widens = dtype.is_integer if arg.dtype.name == "bool" else (arg.dtype.name, dtype.name) == ("f32", "f64")
        if dtype != arg.dtype and not widens:
            raise InvalidArtifact(f"{text}: {arg.name} is {arg.dtype}, and would be cast")
        return Leaf("scalar", dtype, text, arg.name)
    if dtype.name == "bool":
        raise InvalidArtifact(f"{text}: an expression gives an integer, not a bool")
    if not expression.names and dtype.is_integer and not dtype.fits(expression.evaluate({})):
        raise InvalidArtifact(f"{text}: it does not fit")
    return Leaf("computed", dtype, text, expression=expression)


def param_data(param: Param) -> Any:
    return [param_data(member) for member in param] if isinstance(param, list) else param.text


def leaves(param: Param) -> Iterator[Leaf]:
    if isinstance(param, list):
        for member in param:
            yield from leaves(member)
    else:
        yield param


class Block(NamedTuple):
    """Parameters laid out one after another, as a C compiler would."""

    format: str
    """For `struct`: it packs the leaves in order."""
    offsets: list[int]
    sizes: list[int]
    size: int


def lay_out(params: Sequence[Param]) -> Block:
    format, offsets, sizes, end = "", [], [], 0
    for param in params:
        alignment = max(leaf.dtype.size for leaf in leaves(param))
        if isinstance(param, list):
            inner = lay_out(param)
            tail = -inner.size % alignment
            code, size = f"{inner.format[1:]}{tail}x", inner.size + tail
        else:
            code, size = param.dtype.code, param.dtype.size
        gap = -end % alignment
        format += f"{gap}x{code}"
        offsets.append(end + gap)
        sizes.append(size)
        end += gap + size
    return Block("<" + format, offsets, sizes, end)


def placed(param: Param, start: int = 0) -> Iterator[tuple[int, Leaf]]:
    """Each leaf with its offset."""
    if isinstance(param, list):
        for offset, member in zip(lay_out(param).offsets, param, strict=True):
            yield from placed(member, start + offset)
    else:
        yield start, param
