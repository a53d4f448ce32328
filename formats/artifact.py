"""The artifact: a variant together with its payload."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from kerndex.formats.contract import Contract
from kerndex.formats.errors import about
from kerndex.formats.fields import field
from kerndex.formats.geometry import Geometry
from kerndex.formats.keys import Key
from kerndex.formats.lazy import lazy
from kerndex.formats.variant import Variant


class KernelCallArtifact:
    """One variant of one key. Its record and payload are each read, and checked, when first used."""

    @lazy
    def record(self) -> Mapping[str, Any]:
        """Everything but the payload, as plain data."""
        raise NotImplementedError

    @lazy
    def payload(self) -> memoryview:
        """The bytes. The view stays valid for as long as it is held."""
        raise NotImplementedError

    @lazy
    def variant(self) -> Variant:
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
    def contract(self) -> Contract:
        return self.variant.contract

    @property
    def fingerprint(self) -> int:
        return self.contract.fingerprint

    def geometry(self, /, **scalars: object) -> Geometry:
        """The grid, block and shared size for these scalars. Pass `units` if the rule uses it."""
        variant = self.variant
        with about(variant.key.name):
            return variant.geometry(scalars)

    def __repr__(self) -> str:
        return f"<KernelCallArtifact {self.key.name} {self.format} {self.arch}>"


def matches_digest(artifact: KernelCallArtifact, payload: bytes | memoryview) -> bool:
    return hashlib.sha256(payload).hexdigest() == artifact.sha256


class FetchedArtifact(KernelCallArtifact):
    """An artifact whose record is at hand, and whose payload is elsewhere."""

    def __init__(self, record: Mapping[str, Any], fetch: Callable[[KernelCallArtifact], memoryview]) -> None:
        self.record, self._fetch = record, fetch

    @lazy
    def payload(self) -> memoryview:
        return self._fetch(self)
