"""Prototypes as the compiler understood them, after macros and typedefs, from its DWARF."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from typing import Any, BinaryIO, Self

from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo
from elftools.elf.elffile import ELFFile

from kerndex.formats.dtypes import DTYPES
from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.params import MAX_BYTES
from kerndex.formats.payloads.mangling import KNOWN_TYPES
from kerndex.formats.payloads.signatures import OPAQUE, POINTER, STRUCT, Parameter, Signature, Type

# The editions of each, by DW_AT_language. Other languages' parameters need not be the ABI's.
_C, _CXX = {0x01, 0x02, 0x0C, 0x1D, 0x2C}, {0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B}
_BOOLEAN, _COMPLEX = 2, 3
_LETTERS = {4: "f", 5: "i", 6: "i", 7: "u", 8: "u"}
"""By DW_AT_encoding."""
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_RECORDS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_STORED = ("DW_TAG_member", "DW_TAG_inheritance")
_BY_REFERENCE, _NOT_TRIVIAL = 4, "a class with its own destructor, copy constructor or virtual functions"
_LIBRARY_NAMESPACES = ("std", "__gnu_cxx", "cuda")
_VOID = Type("void", 0, OPAQUE)

Die = Any


class Prototypes:
    def __init__(self, dwarf: DWARFInfo, is_described: bool) -> None:
        self._functions: dict[str, Die] = {}
        for unit in dwarf.iter_CUs():
            top = unit.get_top_DIE()
            if _value(top, "language") not in _C | _CXX:
                continue
            # With line tables only (-g1), functions are listed too, but as if they had no parameters.
            if is_described or any(die.tag == "DW_TAG_base_type" for die in top.iter_children()):
                self._gather(top)

    @classmethod
    def of_elf(cls, file: BinaryIO, is_described: bool) -> Self:
        with _readable():
            return cls(ELFFile(file).get_dwarf_info(relocate_dwarf_sections=False, follow_links=False), is_described)

    @classmethod
    def of_sections(cls, sections: Mapping[str, bytes]) -> Self:
        names = (name for name in DWARFInfo.__init__.__code__.co_varnames if name.endswith("_sec"))
        given: dict[str, Any] = dict.fromkeys(names)
        for name in ("debug_info", "debug_abbrev", "debug_str"):
            data = sections.get(f".{name}", b"")
            given[f"{name}_sec"] = DebugSectionDescriptor(BytesIO(data), name, 0, len(data), 0)
        with _readable():
            return cls(DWARFInfo(DwarfConfig(True, "x64", 8), **given), True)

    def find(self, symbol: str) -> Signature | None:
        if (function := self._functions.get(symbol)) is None:
            return None
        with _readable():
            children = list(_unpacked(function))
            parameters = [
                Parameter(_type_of(die), _text(die, "name")) for die in children if die.tag == "DW_TAG_formal_parameter"
            ]
            if _value(function.cu.get_top_DIE(), "language") in _C and not _value(function, "prototyped"):
                # Defined the old way, it gets each float as a double.
                parameters = [p._replace(type=KNOWN_TYPES["double"]) if p.type.kind == "f32" else p for p in parameters]
            is_variadic = any(die.tag == "DW_TAG_unspecified_parameters" for die in children)
            result = _type_of(function)
        return Signature(tuple(parameters), "void" if result[1:3] == _VOID[1:3] else result.text, is_variadic, "types")

    def _gather(self, scope: Die) -> None:
        for die in scope.iter_children():
            if die.tag == "DW_TAG_namespace" and _text(die, "name") not in _LIBRARY_NAMESPACES:
                self._gather(die)
            # An inlined or cloned copy may lack parameters; the entry that it refers to has them all.
            elif die.tag == "DW_TAG_subprogram" and not {"DW_AT_declaration", "DW_AT_abstract_origin"} & {
                *die.attributes
            }:
                symbol = _text(die, "linkage_name") or _text(die, "MIPS_linkage_name") or _text(die, "name")
                # Another source may have a static function of the same name.
                if symbol not in self._functions or _value(die, "external"):
                    self._functions[symbol] = die


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # pyelftools raises whatever a wrong offset leads to.
        raise InvalidArtifact(f"its debug information cannot be read ({error!r:.100}); strip it") from None


def _unpacked(function: Die) -> Iterator[Die]:
    for die in function.iter_children():
        yield from die.iter_children() if die.tag == "DW_TAG_GNU_formal_parameter_pack" else [die]


def _holder(die: Die, name: str) -> Die | None:
    """The entry that has this attribute: `die`, or the declaration that it completes."""
    if f"DW_AT_{name}" in die.attributes:
        return die
    is_completion = "DW_AT_specification" in die.attributes
    return _holder(die.get_DIE_from_attribute("DW_AT_specification"), name) if is_completion else None


def _value(die: Die, name: str) -> Any:
    return holder.attributes[f"DW_AT_{name}"].value if (holder := _holder(die, name)) else None


def _text(die: Die, name: str) -> str:
    value = _value(die, name)
    return value.decode(errors="replace") if isinstance(value, bytes) else ""


def _type_of(die: Die, is_target: bool = False) -> Type:
    holder = _holder(die, "type")
    return _type(holder.get_DIE_from_attribute("DW_AT_type"), is_target) if holder else _VOID


def _type(die: Die, is_target: bool) -> Type:
    """`is_target` stops at the next pointer, since a struct may point at itself."""
    name, size = _text(die, "name"), _value(die, "byte_size") or 0
    if die.tag in _POINTERS:
        if is_target:
            return Type("void*", 8, POINTER)
        target = _type_of(die, True)
        return Type(f"{target.text}{'*' if die.tag == _POINTERS[0] else '&'}", 8, POINTER, target)
    if die.tag == "DW_TAG_base_type":
        return _base_type(name, size, _value(die, "encoding"))
    if die.tag == "DW_TAG_enumeration_type":
        return Type(name or "enum", size, _type_of(die).kind if _holder(die, "type") else f"i{8 * size}")
    if die.tag in _RECORDS:
        if packed := re.fullmatch(r"__nv_fp8x[24]_(e4m3|e5m2)", name):
            return Type(name, size, STRUCT, fields=tuple(enumerate([KNOWN_TYPES[f"__nv_fp8_{packed[1]}"]] * size)))
        return KNOWN_TYPES.get(name) or _record(die, name or die.tag.split("_")[2], size, is_target)
    if die.tag == "DW_TAG_array_type":
        return _array(die, _type_of(die, is_target))
    if die.tag == "DW_TAG_subroutine_type":
        return Type("function", 0, OPAQUE)
    inner = _type_of(die, is_target)
    if die.tag == "DW_TAG_const_type":
        return inner._replace(
            text=f"{inner.text} const" if inner.kind == POINTER else f"const {inner.text}", is_const=True
        )
    if re.fullmatch(r"__m\d+i(_u)?", name):  # Intel's vectors hold integers of any width.
        return inner._replace(
            text=name, fields=tuple((0, each) for each in KNOWN_TYPES.values() if each.kind[0] in "iu")
        )
    return inner._replace(text=name) if die.tag == "DW_TAG_typedef" else inner


def _base_type(name: str, size: int, encoding: int) -> Type:
    if name in KNOWN_TYPES or name == "char":
        # Plain char has no set sign, and is C's name for raw memory.
        return KNOWN_TYPES.get(name) or Type(name, 1, OPAQUE)
    if encoding == _COMPLEX:
        part = _base_type(f"half of a {name}", size // 2, 4)
        return Type(name, size, STRUCT, fields=((0, part), (part.size, part)))
    kind = "bool" if encoding == _BOOLEAN else f"{_LETTERS.get(encoding, '?')}{8 * size}"
    return Type(name, size, kind if kind in DTYPES else name)


def _record(die: Die, name: str, size: int, is_target: bool) -> Type:
    members = list(die.iter_children())
    stored = [each for each in members if each.tag in _STORED and not _value(each, "declaration")]
    fields = tuple((_offset(_value(each, "data_member_location") or 0), _type_of(each, is_target)) for each in stored)
    oddities = [] if is_target else [*(_oddity(each, die) for each in (die, *members)), *(t.oddity for _, t in fields)]
    oddity = next(filter(None, oddities), "")
    if die.tag == "DW_TAG_union_type" or any(_holder(each, "bit_size") for each in stored):
        return Type(name, size, OPAQUE, oddity=oddity)
    return Type(name, size, STRUCT, fields=fields, oddity=oddity)


def _oddity(die: Die, record: Die) -> str:
    """`die` is the record, or one of its members."""
    if (_value(die, "alignment") or 1) > 8:
        return "a type aligned to more than 8 bytes"
    if _value(die, "virtuality") or _value(die, "calling_convention") == _BY_REFERENCE:
        return _NOT_TRIVIAL
    if die.tag != "DW_TAG_subprogram" or _value(die, "artificial") or _value(die, "deleted"):
        return ""
    name, own = _text(die, "name"), _text(record, "name")
    taken = [_type_of(each).text for each in die.iter_children() if each.tag == "DW_TAG_formal_parameter"][1:]
    copies = name == own.partition("<")[0] and taken in ([f"{own}&"], [f"const {own}&"])
    # gcc does not say how a class is passed, but does say what it declares. 1 is "= default" inside the class.
    is_told = _holder(record, "calling_convention")
    return _NOT_TRIVIAL * ((copies or name.startswith("~")) and _value(die, "defaulted") != 1 and not is_told)


def _offset(location: int | list[int]) -> int:
    """DWARF 2, which nvcc writes, has an expression here: DW_OP_plus_uconst, then a LEB128 number."""
    return location if isinstance(location, int) else sum((byte & 127) << 7 * i for i, byte in enumerate(location[1:]))


def _array(die: Die, element: Type) -> Type:
    bounds = [(_value(axis, "count"), _value(axis, "upper_bound")) for axis in die.iter_children()]
    count = math.prod(n if isinstance(n, int) else last + 1 if isinstance(last, int) else 1 for n, last in bounds)
    # No parameter is larger than this, and of a pointer's target only the kinds of element matter.
    fields = tuple((i * element.size, element) for i in range(min(count, max(MAX_BYTES // (element.size or 1), 1))))
    oddity = "a vector type" if _holder(die, "GNU_vector") else element.oddity
    size = count * element.size
    return Type(f"{element.text}[{count}]", size, STRUCT, is_const=element.is_const, fields=fields, oddity=oddity)
