"""Reads a cubin. NVIDIA does not publish the format; `cuobjdump -elf` names the attributes used here."""

import math
import re
import struct
from collections.abc import Iterator
from typing import cast

from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.geometry import Extents
from kerndex.formats.payloads.elf import GLOBAL, SYMTAB, Elf, whole
from kerndex.formats.payloads.mangling import Symbols
from kerndex.formats.payloads.signatures import (
    OPAQUE,
    Demands,
    Parameter,
    Payload,
    Signature,
    Type,
    is_gpu_system_call,
)

_EM_CUDA = 190
_IS_ENTRY = 0x10
"""A bit of a symbol's `other`."""
_FATBIN = b"\x50\xed\x55\xba"

_ATTRIBUTE = struct.Struct("<BBH")
"""Its form, its number, and either its value or, in one form, the size of the value that follows."""
_SIZED = 4
_MAX_THREADS, _REQNTID, _CUDA_VERSION, _CLUSTER, _BLOCKS_ARE_CLUSTERS = 0x05, 0x10, 0x37, 0x3D, 0x5B
_PARAMETER, _LARGE_PARAMETER = 0x17, 0x45


class Cubin(Payload):
    def __init__(self, data: bytes) -> None:
        if data.startswith(_FATBIN):
            raise InvalidArtifact("it is a fat binary; take the cubins out with `cuobjdump -xelf all`")
        elf = self._elf = Elf(data)
        if elf.machine != _EM_CUDA:
            raise InvalidArtifact(f"it is not a cubin: its ELF machine is {elf.machine}")
        sections = {section.name: section for section in elf.sections}
        note = sections.get(".note.nv.tkinfo")
        self.arch = _arch(elf, elf.contents(note) if note else b"")
        symbols = elf.symbols(SYMTAB)
        needs = (each.name for each in symbols if each.binding == GLOBAL and not each.is_defined)
        self.unresolved = [name for name in needs if not is_gpu_system_call(name)]
        self._infos = {
            each.name: elf.contents(info)
            for each in symbols
            if each.is_defined and each.other & _IS_ENTRY and (info := sections.get(f".nv.info.{each.name}"))
        }
        self.symbols = Symbols(self._infos)
        if version := dict(_attributes(next(iter(self._infos.values()), b""))).get(_CUDA_VERSION):
            self.cuda_version = "{}.{}".format(*divmod(int.from_bytes(version[:2], "little"), 10))

    def signature(self, symbol: str) -> Signature:
        sizes = {}
        for number, value in _attributes(self._infos[symbol]):
            if number in (_PARAMETER, _LARGE_PARAMETER):
                with whole():
                    position, bits = struct.unpack("<4xH2xI", value)
                sizes[position] = bits >> 18 if number == _PARAMETER else bits & 0xFFFF
        return Signature(tuple(Parameter(Type(f"{size} bytes", size, OPAQUE)) for _, size in sorted(sizes.items())))

    def variable(self, name: str) -> bytes | None:
        return self._elf.variable(SYMTAB, name)

    def demands(self, symbol: str) -> Demands:
        found = dict(_attributes(self._infos[symbol]))
        with whole():
            block, most, cluster = (
                cast(Extents, struct.unpack("<3I", found[number])) if number in found else None
                for number in (_REQNTID, _MAX_THREADS, _CLUSTER)
            )
        return Demands(block, math.prod(most) if most else None, None if _BLOCKS_ARE_CLUSTERS in found else cluster)


def _arch(elf: Elf, tool_note: bytes) -> str:
    # From version 8 of NVIDIA's ELF ABI the number is the flags' second byte; before, their first. A bit
    # marks an "a" target, except from CUDA 13 on: there the assembler's recorded command line tells.
    if elf.abi_version < 8:
        return f"sm_{elf.flags & 0xFF}{'a' if elf.flags & 0x800 else ''}"
    match = re.search(rb"-arch sm_\d+([af])", tool_note)
    return f"sm_{elf.flags >> 8 & 0xFF}{match[1].decode() if match else 'a' if elf.flags & 0x8 else ''}"


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while (start := end + _ATTRIBUTE.size) <= len(info):
        form, number, size = _ATTRIBUTE.unpack_from(info, end)
        end = start + (size if form == _SIZED else 0)
        yield number, info[start:end]
