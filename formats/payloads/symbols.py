"""Keeps a library's symbols to itself."""

from kerndex.formats.payloads.elf import DYNSYM, SYMBOL, UNIQUE, WEAK, Elf

_INFO_OFFSET = 4
_WEAKEN = bytes(WEAK << 4 | info & 15 if info >> 4 == UNIQUE else info for info in range(256))


def without_unique_symbols(library: memoryview) -> bytearray:
    """A copy in which GNU's "unique" symbols are weak, as `-fno-gnu-unique` would have made them.

    g++ gives that binding to the statics of inline functions and templates, and the loader then shares each
    among all the libraries in a process: version 2 of a kernel would read version 1's tables.
    """
    copy = bytearray(library)
    if table := Elf(copy).of_kind(DYNSYM):
        infos = slice(table.offset + _INFO_OFFSET, table.offset + table.size, SYMBOL.size)
        copy[infos] = copy[infos].translate(_WEAKEN)
    return copy
