"""Reads a PTX module's header, entries and external names. Instructions are left to the driver."""

import codecs
import math
import re
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple, cast

from kerndex.formats.architectures import parse_release, parse_sm
from kerndex.formats.errors import InvalidArtifact, about
from kerndex.formats.geometry import Extents
from kerndex.formats.lazy import lazy
from kerndex.formats.payloads.mangling import Symbols
from kerndex.formats.payloads.signatures import (
    INTEGER,
    OPAQUE,
    POINTER,
    Demands,
    Parameter,
    Payload,
    Signature,
    Type,
    is_gpu_system_call,
)

if TYPE_CHECKING:
    from kerndex.formats.payloads.dwarf import Prototypes

NAME = r"[A-Za-z_$%][\w$]*+"
_NUMBER = r"(?:0[xX][0-9a-fA-F]{1,16}|[0-9]{1,19})U?"
_INERT = re.compile(r'//[^\n]*+|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"?', re.DOTALL)
"""Comments and strings, in either of which anything may stand."""
_HEADER = re.compile(r"\s*+\.version\s++(\d{1,2}\.\d{1,2})\s++\.target\s++(\w++(?:\s*+,\s*+\w++)*+)")
_OPENING = re.compile(r"\.(entry|func|section)\b")
_ENTRY = re.compile(rf"\s*+({NAME})\s*+(?:\(([^(){{}};]*+)\))?((?:\.pragma[\s,]*+;|[^(){{}};])*+)([{{;])")
_FUNCTION = re.compile(rf"\s*+(?:\([^(){{}};]*+\)\s*+)?({NAME})[^{{}};]*+\{{")
_EXTERN = re.compile(rf"\.extern\b((?:\s*+(?:\.\w++|{_NUMBER}|\([^(){{}};]*+\)))*+)\s*+({NAME})?")
_PARAMETER = re.compile(
    rf"\s*+\.param\b((?:\s*+(?:\.\w++|{_NUMBER}))++)\s*+({NAME})\s*+((?:\[\s*+{_NUMBER}\s*+\]\s*+)*+)"
)
_DATUM = re.compile(r"\.b(8|16|32|64)\s++([^\n]*+)")

# The version of PTX that brought each target. "f" targets came with 8.8.
_SINCE = {
    "sm_70": "6.0",
    "sm_72": "6.1",
    "sm_75": "6.3",
    "sm_80": "7.0",
    "sm_86": "7.1",
    "sm_87": "7.4",
    "sm_89": "7.8",
    "sm_90": "7.8",
    "sm_90a": "8.0",
    "sm_100": "8.6",
    "sm_101": "8.6",
    "sm_103": "8.8",
    "sm_110": "9.0",
    "sm_120": "8.7",
    "sm_121": "8.8",
}


class _Entry(NamedTuple):
    parameters: str
    directives: str
    body: slice


def loadable_ptx(data: bytes) -> bytes:
    """The same bytes, unless an editor has added what the driver refuses: a byte-order mark, or accents in comments."""
    if data.isascii():
        return data
    text = data.removeprefix(codecs.BOM_UTF8).decode("latin-1")
    return _INERT.sub(lambda inert: inert[0].encode("ascii", "replace").decode(), text).encode("latin-1")


class Ptx(Payload):
    """`is_described` says that nvcc compiled it with full debug information, just for that."""

    def __init__(self, data: bytes, is_described: bool = False) -> None:
        # NVRTC counts the closing NUL as part of its output.
        source = data.rstrip(b"\0").decode("latin-1")
        text = self._text = _INERT.sub(" ", source)
        self._is_described = is_described
        self._read_header()
        if "\0" in source or not source.isascii():
            odd = cast("re.Match[str]", re.search(r"[^\x01-\x7f]", source))
            cause = "a NUL, where the driver would stop reading" if odd[0] == "\0" else "a character that is not ASCII"
            raise InvalidArtifact(f"line {source.count(chr(10), 0, odd.start()) + 1} has {cause}")
        if (opened := text.count("{")) != (closed := text.count("}")):
            raise InvalidArtifact(f"it is cut short, or damaged: it has {opened} '{{' and {closed} '}}'")

        self._entries: dict[str, _Entry] = {}
        self._functions: dict[str, slice] = {}
        self._sections: list[slice] = []
        openings = list(_OPENING.finditer(text))
        for opening, end in zip(openings, [*(each.start() for each in openings[1:]), len(text)], strict=False):
            if opening[1] == "section":
                self._sections.append(slice(opening.end(), end))
            elif opening[1] == "entry":
                self._read_entry(opening.end(), end)
            elif function := _FUNCTION.match(text, opening.end(), end):
                self._functions[function[1]] = slice(function.end(), end)
        self.symbols = Symbols(self._entries)
        externs = {match[2]: ".shared" in match[1] for match in _EXTERN.finditer(text) if match[2]}
        self._dynamic_shared = {name for name, is_shared in externs.items() if is_shared}
        others = {name for name in externs.keys() - self._dynamic_shared if not is_gpu_system_call(name)}
        # The assembler fails on a function that is called, and makes up a variable. A mere declaration is harmless.
        self.unresolved = [name for name, times in _mentions(others, text).items() if times > 1]

    def signature(self, symbol: str) -> Signature:
        declared = self._entries[symbol].parameters
        with about(symbol):
            parameters = tuple(_parameter(text, symbol) for text in declared.split(",") if declared.strip())
            if len(set(self.parameter_names(symbol))) != len(parameters):
                raise InvalidArtifact("two of its parameters have one name")
        return Signature(parameters)

    def prototype(self, symbol: str) -> Signature | None:
        return self._prototypes.find(symbol) if self._is_described else None

    def variable(self, name: str) -> bytes | None:
        array = rf"\.[bus](8|16|32|64)\s++{re.escape(name)}\s*+\[\s*+([0-9]{{1,4}})\s*+\]\s*+=\s*+\{{([^{{}};]*+)\}}"
        if not (match := re.search(array, self._text)):
            return None
        size, values = int(match[1]) // 8, map(_integer, re.findall(_NUMBER, match[3]))
        # Zeros at the end are left out.
        data = b"".join((value % 256**size).to_bytes(size, "little") for value in values)
        return data.ljust(size * int(match[2]), b"\0")

    def demands(self, symbol: str) -> Demands:
        directives = self._entries[symbol].directives
        block, most, cluster = (_extents(name, directives) for name in ("reqntid", "maxntid", "reqnctapercluster"))
        return Demands(
            block,
            math.prod(most) if most else None,
            None if ".blocksareclusters" in directives else cluster,
            bool(_mentions(self._leads_to_dynamic_shared, self.body(symbol))),
        )

    def parameter_names(self, symbol: str) -> list[str]:
        return [match[2] for match in _PARAMETER.finditer(self._entries[symbol].parameters)]

    def body(self, symbol: str) -> str:
        return self._text[self._entries[symbol].body]

    def _read_header(self) -> None:
        header = _HEADER.match(self._text)
        target = re.search(r"\b(?:sm|compute)_(\w+)", header[2]) if header else None
        if not header or not target:
            raise InvalidArtifact("it is not PTX: it does not start with .version and .target, in ASCII")
        self.ptx_version, self.arch = header[1], f"sm_{target[1]}"
        since = max(
            _SINCE.get(self.arch) or _SINCE.get(self.arch.rstrip("af"), "1.0"),
            "8.8" if parse_sm(self.arch).suffix == "f" else "1.0",
            key=parse_release,
        )
        if parse_release(header[1]) < parse_release(since):
            raise InvalidArtifact(f"its .version is {header[1]}, but .target {self.arch} needs PTX {since} or newer")
        if re.compile(r"\s*+\.address_size\s++32\b").match(self._text, header.end()):
            raise InvalidArtifact("its .address_size is 32, but pointers have 64 bits")

    def _read_entry(self, start: int, end: int) -> None:
        if not (match := _ENTRY.match(self._text, start, end)):
            raise InvalidArtifact(f"it is cut short, or damaged, at '.entry {_brief(self._text[start : start + 200])}'")
        if match[4] == "{":
            if match[1] in self._entries:
                raise InvalidArtifact(f"it defines {match[1]:.200} twice")
            self._entries[match[1]] = _Entry(match[2] or "", match[3], slice(match.end(), end))

    @lazy
    def _leads_to_dynamic_shared(self) -> set[str]:
        """Its names, and those of the functions that use it, however deep their calls go."""
        found, callers = set(self._dynamic_shared), defaultdict(list)
        names = {*found, *self._functions}
        for function, body in self._functions.items() if found else ():
            for name in _mentions(names, self._text[body]):
                callers[name].append(function)
        waiting = list(found)
        while waiting:
            new = set(callers[waiting.pop()]) - found
            found |= new
            waiting += new
        return found

    @lazy
    def _prototypes(self) -> "Prototypes":
        from kerndex.formats.payloads.dwarf import Prototypes

        texts = (self._text[section].partition("{") for section in self._sections)
        return Prototypes.of_sections({name.strip(): _assemble(data) for name, _, data in texts})


def _parameter(text: str, symbol: str) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    element = re.search(r"\.([busf])(1|8|16|32|64|128)\b", match[1]) if match else None
    if not match or not element:
        raise InvalidArtifact(f"cannot pass the parameter '{_brief(text)}'")
    letter, bits = element[1], int(element[2])
    counts = [_integer(count) for count in re.findall(_NUMBER, match[3]) + re.findall(r"\.v(\d)\b", match[1])]
    spelled = element[0] + "".join(f"[{count}]" for count in counts)
    name = "" if match[2].startswith(f"{symbol}_param_") else match[2]
    if not counts and (pointer := re.search(rf"\.ptr\b(?:.*?\.align\s++({_NUMBER}))?", match[1], re.DOTALL)):
        return Parameter(Type(f"{spelled} .ptr", bits // 8, POINTER, alignment=_integer(pointer[1] or "1")), name)
    # nvcc calls every integer and pointer .u; newer LLVM calls everything .b.
    kind = OPAQUE if counts or letter == "b" else f"f{bits}" if letter == "f" else INTEGER
    return Parameter(Type(spelled, max(bits // 8, 1) * math.prod(counts), kind), name)


def _extents(directive: str, text: str) -> Extents | None:
    if not (match := re.search(rf"\.{directive}\s++({_NUMBER}(?:\s*+,\s*+{_NUMBER}){{0,2}})", text)):
        return None
    x, y, z, *_ = *map(_integer, re.findall(_NUMBER, match[1])), 1, 1
    return x, y, z


def _integer(text: str) -> int:
    digits = text.removesuffix("U")
    return int(digits, 16 if "x" in digits.lower() else 8 if re.fullmatch("0[0-7]+", digits) else 10)


def _mentions(names: set[str], text: str) -> Counter[str]:
    return Counter(word[0] for word in re.finditer(r"[\w$%]++", text if names else "") if word[0] in names)


def _assemble(section: str) -> bytes:
    """A debug section's bytes. Its labels stand for addresses, which nothing here needs."""
    data = bytearray()
    for bits, values in _DATUM.findall(section):
        for value in map(str.strip, values.split(",")):
            data += ((int(value) if value.isdigit() else 0) % 2 ** int(bits)).to_bytes(int(bits) // 8, "little")
    return bytes(data)


def _brief(text: str) -> str:
    return " ".join(text.split())[:80]
