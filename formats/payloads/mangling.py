"""C++ symbols: which one a name means, and what one tells of its parameters."""

import ctypes
import re
from collections.abc import Collection
from functools import cache, lru_cache
from itertools import accumulate

from kerndex.formats.errors import InvalidArtifact, suggest
from kerndex.formats.lazy import lazy
from kerndex.formats.payloads.signatures import OPAQUE, POINTER, Parameter, Signature, Type

_LISTED = 20

KNOWN_TYPES = {
    name: Type(name, size, kind)
    for kind, size, *names in (
        ("bool", 1, "bool"),
        ("i8", 1, "signed char"),
        ("u8", 1, "unsigned char"),
        ("i16", 2, "short"),
        ("u16", 2, "unsigned short"),
        ("i32", 4, "int"),
        ("u32", 4, "unsigned int"),
        ("i64", 8, "long", "long long"),
        ("u64", 8, "unsigned long", "unsigned long long"),
        ("f8e4m3", 1, "__nv_fp8_e4m3"),
        ("f8e5m2", 1, "__nv_fp8_e5m2"),
        ("f16", 2, "__half", "half", "_Float16", "__fp16"),
        ("bf16", 2, "__nv_bfloat16", "__bf16", "std::bfloat16_t"),
        ("f32", 4, "float"),
        ("f64", 8, "double"),
    )
    for name in names
}


class Symbols(frozenset[str]):
    """Those of a payload's entries."""

    def resolve(self, entry: str) -> str:
        """The symbol that `entry` is, or stands for: `scale`, `ns::scale`, `scale<float>` or `scale(float*, int)`."""
        if entry in self:
            return entry
        wanted = "".join(entry.split()).removeprefix("::")
        # A function outside any namespace goes before those inside one, as in C++.
        found = self._meanings.get(wanted) or self._meanings.get(f"::{wanted}", set())
        if len(found) == 1:
            return min(found)
        if found:
            raise InvalidArtifact(f"it could be any of {len(found)} functions; name one of: {_listing(found)}")
        if not self:
            raise InvalidArtifact("there is no such entry, nor any other (a static function is not exported)")
        nearest = suggest(entry, map(plain_name, self))
        hint = f"{nearest} It has" if nearest.endswith("?") else "it has"
        raise InvalidArtifact(f"there is no such entry; {hint}: {_listing(self)}")

    def shortest_name(self, symbol: str) -> str:
        name = plain_name(symbol)
        return name if name not in self and self._meanings.get("".join(name.split())) == {symbol} else symbol

    @lazy
    def _meanings(self) -> dict[str, set[str]]:
        """By each spelling without spaces. One that leaves out namespaces starts with "::"."""
        meanings: dict[str, set[str]] = {}
        for symbol in self:
            for spelling in _spellings(symbol) if "_Z" in symbol else ():
                for start in (0, *(match.start() for match in re.finditer("::", _outside_brackets(spelling)))):
                    meanings.setdefault(spelling[start:], set()).add(symbol)
        return meanings


def plain_name(symbol: str) -> str:
    """With its namespaces and template arguments."""
    return _split(symbol)[0]


def readable(symbol: str) -> str:
    name, parameters = _split(symbol)
    return symbol if parameters is None else f"{name}({', '.join(parameters)})"


def signature(symbol: str) -> Signature | None:
    if (parameters := _split(symbol)[1]) is None:
        return None
    return Signature(
        tuple(Parameter(_type(text)) for text in parameters if text != "..."),
        is_variadic="..." in parameters,
        depth="built-in types",
    )


def _type(text: str) -> Type:
    bare = " ".join(re.sub(r"\b(const|volatile|restrict)\b", "", text).split())
    if not bare.endswith(("*", "&")):
        return KNOWN_TYPES.get(bare) or Type(text, 0, OPAQUE)
    target = KNOWN_TYPES.get(bare[:-1].strip()) or Type(bare[:-1], 0, OPAQUE)
    return Type(text, 8, POINTER, target._replace(is_const=bool(re.search(r" const( volatile)?[*&][^*&]*$", text))))


def _listing(symbols: Collection[str]) -> str:
    lines = [each if readable(each) == each else f"{readable(each)}, as {each}" for each in sorted(symbols)[:_LISTED]]
    more = [f"and {len(symbols) - _LISTED} more"] if len(symbols) > _LISTED else []
    return (
        "".join(f"\n  {line}" for line in lines + more)
        if any(" " in line for line in lines)
        else ", ".join(lines + more)
    )


def _spellings(symbol: str) -> tuple[str, ...]:
    name = plain_name(symbol)
    # A template argument is written 4u or 4ul, by its type, where people write 4.
    spellings = (
        name,
        re.sub(r"\b(\d+)[ul]+\b", r"\1", name),
        _outside_brackets(name).replace("\0", ""),
        readable(symbol),
    )
    return tuple("".join(each.split()) for each in spellings)


@lru_cache(maxsize=256)
def _split(symbol: str) -> tuple[str, list[str] | None]:
    """A function's name and its parameters' types."""
    # nvcc puts a prefix before the symbol of a static kernel.
    text = _demangle(re.sub(r"^__nv_static_\w+?_(?=_Z)", "", symbol))
    text = re.sub(r"\[abi:[^]]*\]|\(anonymous namespace\)::", "", text)
    if not text.endswith(")"):
        return symbol, None
    depths = accumulate((character == ")") - (character == "(") for character in reversed(text))
    opening = len(text) - 1 - next((back for back, depth in enumerate(depths) if not depth), 0)
    head, inside = text[:opening], text[opening + 1 : -1]
    name = head[_outside_brackets(head).rfind(" ") + 1 :]  # A template's name follows its result.
    commas = [i for i, character in enumerate(_outside_brackets(inside)) if character == ","]
    parameters = [inside[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, None], strict=True)]
    return name, parameters if inside else []


def _outside_brackets(text: str) -> str:
    """The text, with a NUL for each character that stands in or is a bracket."""
    characters, depth = [], 0
    for character in text:
        depth += character in "<("
        characters.append("\0" if depth else character)
        depth -= character in ">)"
    return "".join(characters)


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return ""
    runtime = _cxx_runtime()
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol.encode(), None, None, None)
    text = ctypes.string_at(address).decode(errors="replace") if address else ""
    runtime.free(ctypes.c_void_p(address))
    return text


@cache
def _cxx_runtime() -> ctypes.CDLL:
    """numpy needs it too, so it is there."""
    return ctypes.CDLL("libstdc++.so.6")
