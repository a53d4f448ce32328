"""A remote registry behind the cache, which is all that is left of it offline."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.errors import ArgumentMismatch, Unreachable
from kerndex.formats.keys import Key, is_target
from kerndex.formats.lazy import lazy
from kerndex.registry.remote.cache import Cache, Records
from kerndex.registry.remote.routes import Address
from kerndex.registry.remote.served import ServedSource
from kerndex.registry.remote.static import StaticSource
from kerndex.registry.source import Source

_SWITCH = {"": False, "0": False, "false": False, "no": False, "off": False}
_SWITCH |= {"1": True, "true": True, "yes": True, "on": True}


class CachingSource(Source):
    """Online, every look-up asks the source, so it is never stale. Payloads are fetched once."""

    def __init__(self, url: str, token: str | None = None) -> None:
        address = Address.parse(url)
        self._remote = (StaticSource if address.is_file else ServedSource)(url, token)
        self._url = str(address).rstrip("/")
        self.cache = Cache(self._url)
        if (switch := os.environ.get("KERNDEX_OFFLINE", "").strip().lower()) not in _SWITCH:
            raise ArgumentMismatch(f"KERNDEX_OFFLINE is {switch!r:.40}, but must be 1 or 0")
        self._is_offline = _SWITCH[switch]

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        if not self._is_offline:
            return self._remote.keys(prefix, after)
        targets = (target for target in self.cache.targets() if target.startswith(prefix) and is_target(target))
        names = ((target, version) for target in targets for version in self.cache.versions(target))
        keys = (key for name in names for key in dict.fromkeys(each.key for each in self._cached(*name) or ()))
        return (key for key in keys if key > (after or ()))

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        return map(self._wrap, self._online().kernels(prefix, after))

    def replaced(self, target: str, version: int) -> list[KernelCallArtifact]:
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
            number = max(self.cache.versions(target), default=0) if version is None else version
            return self._cached(target, number) or self._miss(target if version is None else f"{target}.v{version}")
        try:
            found = self._remote.variants(target, version)
        except Unreachable as error:
            # A version's meaning is fixed, so its copy will do. Which is the latest, only the source can say.
            if version is not None and (kept := self._cached(target, version)):
                return kept
            if version is None and (versions := self.cache.versions(target)):
                raise Unreachable(
                    f"{error}. {target}.v{versions[-1]} is cached: name it, or set KERNDEX_OFFLINE=1"
                ) from None
            raise
        if found:
            self.cache.keep_records(target, found[0].version, _records(found))
        if version is None:
            for number in self.cache.versions(target):
                if not found or number > found[0].version:
                    self.cache.forget(target, number)
        elif not found:
            self.cache.forget(target, version)
        return self._wrap(found)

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


class _CachedArtifact(KernelCallArtifact):
    is_digested = True

    def __init__(self, remote: KernelCallArtifact, cache: Cache) -> None:
        self.record, self.extent, self._remote, self._cache = remote.record, remote.extent, remote, cache

    def stored(self) -> memoryview:
        return self._remote.stored()

    def keep(self) -> None:
        if not self._cache.has_payload(self):
            with suppress(Unreachable):
                self.payload  # noqa: B018

    @lazy
    def payload(self) -> memoryview:
        if (payload := self._cache.payload(self)) is None:
            self._cache.keep_payload(self, payload := self.verified(self.stored()))
        return payload


def _records(kernel: list[KernelCallArtifact]) -> Records:
    return [each.record for each in kernel]
