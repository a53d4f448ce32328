"""What a payload says about itself: PTX, cubins and ELF objects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from kerndex.formats.errors import InvalidArtifact

_CPU_FAMILIES = {"EM_X86_64": "x86-64", "EM_AARCH64": "aarch64"}
_PTX_HEAD = 1 << 20
_PTX_COMMENT = re.compile(rb"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


class CpuObject(NamedTuple):
    family: str
    relocatable: bool
    is_cxx: bool
    """Whether it needs the C++ runtime."""
    exports: frozenset[str]


def read_cpu_object(stream: BinaryIO) -> CpuObject:
    with _elf(stream) as elf:
        if elf["e_machine"] not in _CPU_FAMILIES or elf["e_type"] not in ("ET_REL", "ET_DYN"):
            raise InvalidArtifact(
                f"it is {elf['e_type']} for {elf['e_machine']}, not an x86-64 or aarch64 object or library"
            )
        relocatable = elf["e_type"] == "ET_REL"
        symbols = [
            symbol
            for section in elf.iter_sections("SHT_SYMTAB" if relocatable else "SHT_DYNSYM")
            if isinstance(section, SymbolTableSection)
            for symbol in section.iter_symbols()
        ]
        needs = [symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"]
        exports = frozenset(
            symbol.name
            for symbol in symbols
            # STT_LOOS is GNU's indirect function, which target_clones makes.
            if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["type"] in ("STT_FUNC", "STT_LOOS")
        )
        is_cxx = any(name.startswith(("_Z", "__cxa_", "__gxx_")) for name in needs)
        return CpuObject(_CPU_FAMILIES[elf["e_machine"]], relocatable, is_cxx, exports)


def read_ptx_arch(stream: BinaryIO) -> str:
    # The language puts .version and then .target first in a module.
    head = _PTX_COMMENT.sub(b" ", stream.read(_PTX_HEAD))
    if not (match := re.match(rb"\s*\.version\s+\d+\.\d+\s+\.target\s[\w\s,]*?\b(sm_\w+)", head)):
        raise InvalidArtifact("it is not PTX: it does not start with .version and .target")
    return match[1].decode()


def read_cubin_arch(stream: BinaryIO) -> str:
    with _elf(stream) as elf:
        if elf["e_machine"] != "EM_CUDA":
            raise InvalidArtifact(f"it is not a cubin: its machine is {elf['e_machine']}")
        # From version 8 of NVIDIA's ELF ABI the number is the flags' second byte; before, their first. A bit
        # marks an "a" target, except from CUDA 13 on: there the assembler's recorded command line tells.
        flags = elf["e_flags"]
        if elf["e_ident"]["EI_ABIVERSION"] < 8:
            return f"sm_{flags & 0xFF}{'a' if flags & 0x800 else ''}"
        note = elf.get_section_by_name(".note.nv.tkinfo")
        match = re.search(rb"-arch sm_\d+([af])", note.data()) if note else None
        return f"sm_{flags >> 8 & 0xFF}{match[1].decode() if match else 'a' if flags & 0x8 else ''}"


@contextmanager
def _elf(stream: BinaryIO) -> Iterator[ELFFile]:
    try:
        yield ELFFile(stream)
    except ELFError as error:
        raise InvalidArtifact(f"it is not a whole ELF file: {error}") from None
