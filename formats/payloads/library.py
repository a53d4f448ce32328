"""Reads a CPU object or shared library."""

import ctypes
import struct
from io import BytesIO
from itertools import chain
from typing import TYPE_CHECKING

from kerndex.formats.errors import InvalidArtifact
from kerndex.formats.lazy import lazy
from kerndex.formats.payloads import elf
from kerndex.formats.payloads.mangling import Symbols
from kerndex.formats.payloads.signatures import Payload, Signature

if TYPE_CHECKING:
    from kerndex.formats.payloads.dwarf import Prototypes

_FAMILIES = {62: "x86-64", 183: "aarch64"}
_RELOCATABLE, _SHARED = 1, 3
_NEEDED, _FLAGS_1, _IS_PROGRAM = 1, 0x6FFFFFFB, 0x08000000
_FIRST_VERSION = 2
_RUNTIMES = (
    "libc.",
    "libm.",
    "libmvec.",
    "libdl.",
    "librt.",
    "libpthread.",
    "libgcc_s.",
    "libstdc++.",
    "libgomp.",
    "ld-",
)
"""Libraries that give every symbol a version."""
_MOST_DEBUG_BYTES = 4 << 20
"""Of a prebuilt library's debug information, which takes up to seconds a megabyte to read."""


class Library(Payload):
    """`is_described` says that it was compiled with full debug information, just for that."""

    def __init__(self, data: bytes, is_described: bool = False) -> None:
        file = self._elf = elf.Elf(data)
        if file.machine not in _FAMILIES:
            raise InvalidArtifact(f"it is not for x86-64 or aarch64: its ELF machine is {file.machine}")
        self.arch, self.is_relocatable = _FAMILIES[file.machine], file.kind == _RELOCATABLE
        tags, libraries = [], []
        if dynamic := file.of_kind(elf.DYNAMIC):
            with elf.whole():
                tags = list(struct.iter_unpack("<QQ", file.contents(dynamic)))
            libraries = [file.string(dynamic, value) for tag, value in tags if tag == _NEEDED]
        if file.kind not in (_RELOCATABLE, _SHARED) or dict(tags).get(_FLAGS_1, 0) & _IS_PROGRAM:
            raise InvalidArtifact("it is a program, not an object or a shared library; link it with -shared")

        symbols = file.symbols(elf.SYMTAB if self.is_relocatable else elf.DYNSYM)
        functions = (elf.FUNCTION, elf.INDIRECT_FUNCTION)
        self.symbols = Symbols(
            each.name for each in symbols if each.is_defined and each.binding != elf.LOCAL and each.kind in functions
        )
        # A symbol has a version if the linker found it in one of the runtimes.
        versions = file.contents(table) if (table := file.of_kind(elf.VERSYM)) else b""
        needs = [
            each.name
            for index, each in enumerate(symbols)
            if each.binding == elf.GLOBAL
            and not each.is_defined
            and int.from_bytes(versions[2 * index : 2 * index + 2], "little") < _FIRST_VERSION
        ]
        self.is_cxx = any(name.startswith(("_Z", "__cxa_", "__gxx_")) for name in needs)
        """Whether a relocatable object needs the C++ runtime."""
        # Another library, which only the machines that run the kernel may have, could define anything.
        self.unresolved = _not_in_libc(needs) if all(name.startswith(_RUNTIMES) for name in libraries) else []
        size = sum(section.size for section in file.sections if section.name == ".debug_info")
        self._is_described = is_described
        self._debugged = data if size and (is_described or size <= _MOST_DEBUG_BYTES) else None
        self._addresses = {
            each.name: each.address
            for each in (file.symbols(elf.SYMTAB) if self._debugged else ())
            if each.kind == elf.FUNCTION
        }

    def signature(self, symbol: str) -> None:
        return None

    def variable(self, name: str) -> bytes | None:
        return self._elf.variable(elf.SYMTAB if self.is_relocatable else elf.DYNSYM, name)

    def prototype(self, symbol: str) -> Signature | None:
        if not self._prototypes:
            return None
        # An alias has no debug information of its own.
        twins = (name for name, address in self._addresses.items() if address == self._addresses.get(symbol))
        return next(filter(None, map(self._prototypes.find, chain([symbol], twins))), None)

    @lazy
    def _prototypes(self) -> "Prototypes | None":
        if not self._debugged:
            return None
        from kerndex.formats.payloads.dwarf import Prototypes

        return Prototypes.of_elf(BytesIO(self._debugged), self._is_described)


def _not_in_libc(names: list[str]) -> list[str]:
    """Python has libm and libc loaded, so a library that was linked without them still finds them."""
    libm = ctypes.CDLL("libm.so.6")
    libm.dlsym.restype, handle = ctypes.c_void_p, ctypes.c_void_p(libm._handle)
    return [name for name in names if not libm.dlsym(handle, name.encode())]
