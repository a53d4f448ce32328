"""A source that gives only what is vouched for, by a trusted key's signature here or by a lock file."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from kerndex.formats.artifact import KernelCallArtifact, WrappedArtifact
from kerndex.formats.errors import ArgumentMismatch
from kerndex.formats.keys import Key
from kerndex.formats.lazy import lazy
from kerndex.formats.signing import is_signed
from kerndex.registry.source import Source, untrusted

Trust: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
"""Files of public keys. None stands for those of KERNDEX_TRUST."""


def trusted_keys(trust: Trust) -> frozenset[str]:
    """Empty if no trust is asked for."""
    if trust is None and "KERNDEX_TRUST" not in os.environ:
        return frozenset()
    listed = filter(None, map(str.strip, os.environ["KERNDEX_TRUST"].split(os.pathsep))) if trust is None else trust
    if not (paths := [listed] if isinstance(listed, str | os.PathLike) else [*listed]):
        name = "KERNDEX_TRUST" if trust is None else "trust"
        raise ArgumentMismatch(f"{name} is set but empty, which would trust anything: name a public key, or unset it")
    from kerndex.registry.keyfiles import read_public

    return read_public(paths)


class Vouched(WrappedArtifact):
    """Its record is known to be genuine, so its payload must match that by more than a checksum."""

    def stored(self) -> memoryview:
        self.verified(stored := self.given.stored())
        return stored

    @lazy
    def payload(self) -> memoryview:
        # A copy, since a mapped file could still be changed after the check.
        return self.given.payload if self.given.is_digested else self.verified(memoryview(bytes(self.given.stored())))


class Trusting(Source):
    """Variants are judged one by one, so that an unsigned architecture does not take the signed ones down."""

    def __init__(self, source: Source, keys: frozenset[str], skips: bool = False) -> None:
        """With `skips`, going through all kernels leaves the untrusted ones out, instead of stopping there."""
        self._source, self._keys, self._skips = source, keys, skips

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        return self._source.keys(prefix, after)

    def search(self, words: list[str], after: Key | None = None) -> Iterator[Key]:
        return self._source.search(words, after)

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        return map(self._admitted if self._skips else self.insist, self._source.kernels(prefix, after))

    def kernels_checked(self) -> Iterator[list[KernelCallArtifact]]:
        return map(self.insist, self._source.kernels_checked())

    def replaced(self, target: str, version: int, lately: bool = False) -> list[KernelCallArtifact]:
        return self._admitted(self._source.replaced(target, version, lately))

    def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        return [each for each in self._source.variants(target, version) if not is_signed(each, self._keys)]

    def insist(self, kernel: list[KernelCallArtifact]) -> list[KernelCallArtifact]:
        for artifact in kernel:
            if not is_signed(artifact, self._keys):
                raise untrusted(artifact)
        return [*map(Vouched, kernel)]

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        kernel = self._source.variants(target, version)
        return self._admitted(kernel) or self.insist(kernel)

    def _admitted(self, kernel: list[KernelCallArtifact]) -> list[KernelCallArtifact]:
        return [Vouched(each) for each in kernel if is_signed(each, self._keys)]
