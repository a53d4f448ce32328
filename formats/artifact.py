"""The artifact: a variant together with its payload."""

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgpack

from kerndex.formats.compression import expand
from kerndex.formats.errors import Corrupt, Unavailable, about
from kerndex.formats.fields import field
from kerndex.formats.keys import Key
from kerndex.formats.lazy import lazy

if TYPE_CHECKING:
    from kerndex.formats.contract import Contract
    from kerndex.formats.geometry import Geometry
    from kerndex.formats.variant import Variant


class KernelCallArtifact:
    """One variant of one key. Its record and payload are each read, and checked, when first used."""

    extent: Any = None
    """Where a file has the payload. Equal payloads share one."""
    is_at_hand = False
    """Whether `payload` costs neither time nor memory."""
    is_digested = False
    """Whether `payload` is a private copy that has been held against its SHA-256."""

    @lazy
    def record(self) -> Mapping[str, Any]:
        """Everything but the payload, as plain data."""
        raise NotImplementedError

    @lazy
    def payload(self) -> memoryview:
        """The bytes. The view stays valid for as long as it is held."""
        return self.expanded(self.stored())

    def stored(self) -> memoryview:
        """The payload as its source keeps it, compressed or not, read afresh."""
        raise NotImplementedError

    def keep(self) -> None:
        """It is in use, though its payload may not have been asked for. A source with a cache needs to know."""

    def read_ahead(self, end: int) -> None:
        """Its file's payloads from this one up to that offset are wanted next, on this thread."""

    def expanded(self, stored: memoryview) -> memoryview:
        if len(stored) == self.size:
            return stored
        with about(self):
            return expand(stored, self.size)

    def verified(self, stored: memoryview) -> memoryview:
        """The payload, held against its SHA-256, which unlike a file's checksums resists a forger."""
        payload = self.expanded(stored)
        if hashlib.sha256(payload).hexdigest() != self.sha256:
            raise Corrupt(f"{self}: the payload does not match its SHA-256")
        return payload

    def packed_record(self) -> bytes | memoryview:
        packed: bytes = msgpack.packb(self.record)
        return packed

    @lazy
    def variant(self) -> "Variant":
        from kerndex.formats.variant import Variant  # A look-up alone does not pay for this import.

        with about(self.key):
            return Variant(self.record)

    @property
    def key(self) -> Key:
        return Key(self.target, self.version, self.format)

    @property
    def target(self) -> str:
        return field(self.record, "target", str)

    @property
    def version(self) -> int:
        return field(self.record, "version", int)

    @property
    def format(self) -> str:
        return field(self.record, "format", str)

    @property
    def arch(self) -> str:
        return field(self.record, "arch", str)

    @property
    def entry(self) -> str:
        return field(self.record, "entry", str)

    @property
    def sha256(self) -> str:
        """The payload's digest, in hexadecimal."""
        return field(self.record, "sha256", str)

    @property
    def size(self) -> int:
        return field(self.record, "size", int)

    @property
    def contract(self) -> "Contract":
        return self.variant.contract

    @property
    def fingerprint(self) -> int:
        return self.contract.fingerprint

    def geometry(self, /, **scalars: object) -> "Geometry":
        """The grid, block and shared size for these scalars. Pass `units` if the rule uses it."""
        variant = self.variant
        with about(variant.key.name):
            return variant.geometry(scalars)

    def __str__(self) -> str:
        return f"{self.key.name} {self.format} {self.arch}"

    def __repr__(self) -> str:
        return f"<KernelCallArtifact {self}>"


class WrappedArtifact(KernelCallArtifact):
    """Another artifact, whose payload it gives only as a private copy that matches the digest."""

    is_digested = True

    def __init__(self, given: KernelCallArtifact) -> None:
        self.record, self.extent, self.given = given.record, given.extent, given

    def stored(self) -> memoryview:
        return self.given.stored()

    def keep(self) -> None:
        self.given.keep()

    def read_ahead(self, end: int) -> None:
        self.given.read_ahead(end)


def _no_payload(artifact: KernelCallArtifact) -> memoryview:
    raise Unavailable(f"{artifact} is only a record")


class FetchedArtifact(KernelCallArtifact):
    """An artifact whose record is at hand, and whose payload is elsewhere."""

    def __init__(
        self, record: Mapping[str, Any], fetch: Callable[[KernelCallArtifact], memoryview] = _no_payload
    ) -> None:
        self.record, self._fetch = record, fetch

    def stored(self) -> memoryview:
        return self._fetch(self)
