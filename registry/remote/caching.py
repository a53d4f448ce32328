"""A remote registry behind the cache, which is all that is left of it offline."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from typing import NoReturn

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact, WrappedArtifact
from kerndex.formats.errors import ArgumentMismatch, Unreachable
from kerndex.formats.keys import Key, is_target
from kerndex.formats.lazy import lazy
from kerndex.registry.remote.cache import Cache, Records
from kerndex.registry.remote.routes import Address
from kerndex.registry.remote.served import ServedSource
from kerndex.registry.remote.static import StaticSource
from kerndex.registry.source import Source

_OUTAGE = 30.0
"""Seconds after a failure in which what is cached does not wait for the source again."""
_SWITCH = {"": False, "0": False, "false": False, "no": False, "off": False}
_SWITCH |= {"1": True, "true": True, "yes": True, "on": True}


class CachingSource(Source):
    """Online, every look-up asks the source, so it is never stale. Payloads are fetched once."""

    def __init__(self, url: str, token: str | None = None) -> None:
        address = Address.parse(url)
        self._remote = (StaticSource if address.is_file else ServedSource)(url, token)
        self._url = str(address).rstrip("/")
        self.cache, self._down_until = Cache(f"{self._url}?{address.query}"), 0.0
        if (switch := os.environ.get("KERNDEX_OFFLINE", "").strip().lower()) not in _SWITCH:
            raise ArgumentMismatch(f"KERNDEX_OFFLINE is {switch!r:.40}, but must be 1 or 0")
        self._is_offline = _SWITCH[switch]

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        if not self._is_offline:
            return self._remote.keys(prefix, after)
        targets = (target for target in self.cache.targets() if target.startswith(prefix) and is_target(target))
        names = ((target, version) for target in targets for version in self._versions(target))
        keys = (key for name in names for key in dict.fromkeys(each.key for each in self._kept(*name)))
        return (key for key in keys if key > (after or ()))

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        return map(self._wrap, self._online().kernels(prefix, after))

    def replaced(self, target: str, version: int, lately: bool = False) -> list[KernelCallArtifact]:
        name = f"{version}.replaced"
        if not self._is_offline:
            try:
                found = self._remote.replaced(target, version)
                self.cache.keep_records(target, name, _records(found))
                return self._wrap(found)
            except Unreachable:
                if self._cached(target, name) is None:
                    raise
        return self._cached(target, name) or []

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        if self._is_offline:
            number = (
                max(self.cache.versions(target) or self._versions(target), default=0) if version is None else version
            )
            return self._kept(target, number) or self._miss(target if version is None else f"{target}.v{version}")
        # A version's meaning is fixed, so its copy will do. Which is the latest, only the source can say.
        if version is not None and monotonic() < self._down_until and (kept := self._kept(target, version)):
            return kept
        try:
            found = self._remote.variants(target, version)
        except Unreachable as error:
            self._down_until = monotonic() + _OUTAGE
            if version is not None and (kept := self._kept(target, version)):
                return kept
            if version is None and (versions := self.cache.versions(target)):
                hint = f"{target}.v{versions[-1]} is cached: name it, or set KERNDEX_OFFLINE=1"
                raise Unreachable(f"{error}. {hint}") from None
            raise
        if found:
            self.cache.keep_records(target, f"{found[0].version}.seen", _records(found))
        if version is None:
            for number in self._versions(target):
                if not found or number > found[0].version:
                    self.cache.forget(target, number)
        elif not found:
            self.cache.forget(target, version)
        return [_CachedArtifact(each, self.cache, _records(found)) for each in found]

    def _versions(self, target: str) -> list[int]:
        return sorted({*self.cache.versions(target), *self.cache.versions(target, ".seen")})

    def _kept(self, target: str, version: int) -> list[KernelCallArtifact]:
        """What was only looked at, or was refused, must not take the place of what has worked."""
        return self._cached(target, version) or self._cached(target, f"{version}.seen") or []

    def _wrap(self, kernel: list[KernelCallArtifact]) -> list[KernelCallArtifact]:
        return [_CachedArtifact(each, self.cache) for each in kernel]

    def _cached(self, target: str, name: object) -> list[KernelCallArtifact] | None:
        records = self.cache.records(target, name)
        fetch: Callable[[KernelCallArtifact], memoryview] = self._miss if self._is_offline else self._remote.fetch
        return None if records is None else self._wrap([FetchedArtifact(record, fetch) for record in records])

    def _online(self) -> Source:
        if self._is_offline:
            raise Unreachable(f"this needs all of {self._url}, and KERNDEX_OFFLINE is set")
        return self._remote

    def _miss(self, subject: object) -> NoReturn:
        raise Unreachable(
            f"{subject} from {self._url} is not in the cache at {self.cache.folder}, and KERNDEX_OFFLINE is set"
        )


class _CachedArtifact(WrappedArtifact):
    def __init__(self, given: KernelCallArtifact, cache: Cache, kernel: Records = ()) -> None:
        """`kernel` has the records to keep once it is used."""
        super().__init__(given)
        self._cache, self._kernel = cache, kernel

    def keep(self) -> None:
        if self._cache.has_payload(self):
            self._keep_records()
            return
        with suppress(Unreachable):
            self.payload  # noqa: B018

    @lazy
    def payload(self) -> memoryview:
        if (payload := self._cache.payload(self)) is None:
            self._cache.keep_payload(self, payload := self.verified(self.stored()))
        self._keep_records()
        return payload

    def _keep_records(self) -> None:
        if self._kernel:
            self._cache.keep_records(self.target, self.version, self._kernel)


def _records(kernel: list[KernelCallArtifact]) -> Records:
    return [each.record for each in kernel]
