"""Keeps a library's symbols to itself. This runs at every load, where importing pyelftools would cost too much."""

import struct

from kerndex.formats.errors import InvalidArtifact

_SECTIONS = struct.Struct("<40xQ10xHH")
"""From an ELF64 header: the section table's offset, the size of its entries, and their number."""
_SECTION = struct.Struct("<4xI16xQQ")
"""Type, offset and size."""
_SHT_DYNSYM = 11
_SYMBOL_SIZE, _INFO_OFFSET = 24, 4
_STB_WEAK, _STB_GNU_UNIQUE = 2, 10
_WEAKEN = bytes(_STB_WEAK << 4 | info & 15 if info >> 4 == _STB_GNU_UNIQUE else info for info in range(256))


def without_unique_symbols(library: memoryview) -> bytearray:
    """A copy in which GNU's "unique" symbols are weak, as `-fno-gnu-unique` would have made them.

    g++ gives that binding to the statics of inline functions and templates, and the loader then shares each
    among all the libraries in a process: version 2 of a kernel would read version 1's tables.
    """
    copy = bytearray(library)
    try:
        table, step, count = _SECTIONS.unpack_from(copy)
        sections = [_SECTION.unpack_from(copy, table + step * index) for index in range(count)]
    except (struct.error, OverflowError):
        raise InvalidArtifact("the payload is not a whole ELF library") from None
    for kind, offset, size in sections:
        if kind == _SHT_DYNSYM:
            infos = slice(offset + _INFO_OFFSET, offset + size, _SYMBOL_SIZE)
            copy[infos] = copy[infos].translate(_WEAKEN)
    return copy
