"""The sections and symbols of a 64-bit, little-endian ELF file.

This runs at every load and for every payload of a build. pyelftools, which reads the debug information, takes
longer to import than a load takes, and dozens of times as long over a cubin.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kerndex.formats.errors import InvalidArtifact

SYMTAB, DYNAMIC, DYNSYM, VERSYM = 2, 6, 11, 0x6FFFFFFF
LOCAL, GLOBAL, WEAK, UNIQUE = 0, 1, 2, 10
FUNCTION, INDIRECT_FUNCTION = 2, 10
SYMBOL = struct.Struct("<IBBHQQ")
"""Name, binding and type, other, section, address, size."""

_HEADER = struct.Struct("<8xB7xHH20xQI8xHH")
_SECTION = struct.Struct("<II8xQQQI20x")
_ELSEWHERE = 0xFFFF


class Section(NamedTuple):
    name: str
    kind: int
    address: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    name: str
    binding: int
    kind: int
    other: int
    is_defined: bool
    address: int


class Elf:
    def __init__(self, data: bytes | bytearray) -> None:
        if not data.startswith(b"\x7fELF\x02\x01"):
            raise InvalidArtifact("it is not a 64-bit, little-endian ELF file")
        self._data = data
        with whole():
            self.abi_version, self.kind, self.machine, table, self.flags, count, names = _HEADER.unpack_from(data)
            # With too many sections for the header's fields, the first section holds the two numbers.
            *_, many, link = _SECTION.unpack_from(data, table)
            rows = [_SECTION.unpack_from(data, table + _SECTION.size * i) for i in range(count or many)]
            start = rows[link if names == _ELSEWHERE else names][3]
            self.sections = [Section(self._string(start + name), *rest) for name, *rest in rows]

    def contents(self, section: Section) -> bytes:
        if section.offset + section.size > len(self._data):
            raise InvalidArtifact(f"it is not a whole ELF file: {section.name:.60} runs past its end")
        return bytes(self._data[section.offset : section.offset + section.size])

    def of_kind(self, kind: int) -> Section | None:
        return next((section for section in self.sections if section.kind == kind), None)

    def string(self, user: Section, offset: int) -> str:
        """From the string table that `user` links to."""
        with whole():
            return self._string(self.sections[user.link].offset + offset)

    def symbols(self, kind: int) -> list[Symbol]:
        if not (table := self.of_kind(kind)):
            return []
        with whole():
            start = self.sections[table.link].offset
            return [
                Symbol(self._string(start + name), info >> 4, info & 15, other, section != 0, address)
                for name, info, other, section, address, _ in SYMBOL.iter_unpack(self.contents(table))
            ]

    def variable(self, kind: int, name: str) -> bytes | None:
        """What a variable in this kind of symbol table starts as."""
        if not (table := self.of_kind(kind)):
            return None
        with whole():
            for spelled, _, _, index, address, size in SYMBOL.iter_unpack(self.contents(table)):
                if index and self.string(table, spelled) == name:
                    start = address - self.sections[index].address
                    return self.contents(self.sections[index])[start : start + size]
        return None

    def _string(self, start: int) -> str:
        return self._data[start : self._data.index(0, start)].decode(errors="replace")


@contextmanager
def whole() -> Iterator[None]:
    """Around code that follows the file's own offsets."""
    try:
        yield
    except (struct.error, IndexError, OverflowError, ValueError):
        raise InvalidArtifact("it is not a whole ELF file: it is cut short, or damaged") from None
