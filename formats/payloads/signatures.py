"""The terms in which PTX, cubins, C++ names and debug information all describe an entry."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from kerndex.formats.geometry import Extents

if TYPE_CHECKING:
    from kerndex.formats.payloads.mangling import Symbols

POINTER, STRUCT = "pointer", "struct"
INTEGER = "integer"
"""Of either sign. With 8 bytes it may also be an address."""
OPAQUE = "opaque"
"""Only the size is known, if that."""


class Type(NamedTuple):
    text: str
    """As its source spells it."""
    size: int
    kind: str
    """The name of a dtype, or one of the four above."""
    target: "Type | None" = None
    """What a pointer points at, if that is known."""
    is_const: bool = False
    fields: tuple[tuple[int, "Type"], ...] = ()
    """A struct's members, with their offsets."""
    alignment: int = 1
    """What the code assumes of a pointer."""
    oddity: str = ""
    """What it is, or has a member that is, if a CPU's ABI has rules of its own for that."""

    def flatten(self, offset: int = 0) -> Iterator[tuple[int, "Type"]]:
        if self.kind != STRUCT:
            yield offset, self
        for start, member in self.fields:
            yield from member.flatten(offset + start)


class Parameter(NamedTuple):
    type: Type
    name: str = ""

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}".strip()

    @property
    def is_grid(self) -> bool:
        """Whether its type names what abi = "grid" passes."""
        return "kdx_grid" in self.type.text


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    result: str = "void"
    is_variadic: bool = False
    depth: str = "widths"
    """How much it tells: "types", "built-in types" or "widths"."""


class Demands(NamedTuple):
    """What a GPU entry needs of its launch."""

    block: Extents | None = None
    max_threads: int | None = None
    cluster: Extents | None = None
    uses_dynamic_shared: bool = False


class Payload(ABC):
    """The constructors refuse what is not of their format."""

    arch: str
    """For a CPU, only the family: nothing tells which instructions an object uses."""
    symbols: "Symbols"
    unresolved: list[str]
    """The symbols that it uses, and that nothing will define when it is loaded."""
    ptx_version: str | None = None
    cuda_version: str | None = None

    @abstractmethod
    def signature(self, symbol: str) -> Signature | None:
        """What the code itself tells of an entry's parameters."""

    def prototype(self, symbol: str) -> Signature | None:
        """The entry as its source declares it, from debug information."""
        return None

    @abstractmethod
    def variable(self, name: str) -> bytes | None:
        """What a global array starts as."""

    def demands(self, symbol: str) -> Demands:
        return Demands()


_SYSTEM_CALLS = ("vprintf", "vfprintf", "malloc", "free", "__assertfail", "__profile")


def is_gpu_system_call(name: str) -> bool:
    """Whether the CUDA driver supplies this function to any module."""
    return name in _SYSTEM_CALLS or name.startswith(("__cuda_syscall", "cnp", "cudaGraph"))
