"""A registry file with the segments that were pushed over it, seen as one registry. It never changes."""

import heapq
from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice, takewhile
from typing import NamedTuple

from kerndex.formats.architectures import portability
from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.changes import is_same_build, terms
from kerndex.formats.keys import Key, Version, split_name
from kerndex.formats.signing import MAX_SIGNATURES, signatures
from kerndex.registry.reader import Reader
from kerndex.registry.source import Source, matching, start_of, verified

KEPT_OPEN = 256
"""Segments."""

Listed = tuple[str, int, int]
"""A segment's name, inode and time."""
Segment = Callable[[], Reader]
"""Opens it, or finds it open: a server may have more segments than it can keep descriptors for."""


class Pushed(NamedTuple):
    """Which segments have what. Their records stay on disk."""

    segments: dict[str, dict[int, tuple[Segment, ...]]]
    """By target and version, the oldest first."""
    keys: list[Key]
    files: list[Listed]

    def extended(self, more: Mapping[Listed, Segment]) -> "Pushed":
        segments, keys = dict(self.segments), dict.fromkeys(self.keys)
        for segment in more.values():
            keys |= (listed := dict.fromkeys(segment().keys()))
            for target, names in groupby(listed, key=lambda key: key.target):
                versions = segments[target] = dict(segments.get(target, {}))
                for version in {key.version for key in names}:
                    versions[version] = (*versions.get(version, ()), segment)
        return Pushed(segments, sorted(keys), [*self.files, *more])

    def history(self, target: str, version: int) -> list[KernelCallArtifact]:
        """Every build that was ever pushed for a kernel, the oldest first."""
        segments = self.segments.get(target, {}).get(version, ())
        return [artifact for segment in segments for artifact in segment().variants(target, version)]


NOTHING_PUSHED = Pushed({}, [], [])


class Layers(Source):
    def __init__(self, base: Reader, pushed: Pushed, former: Reader | None = None) -> None:
        """`former` is the file that `base` has replaced, for clients that got a record from it and want the payload."""
        self.base, self.pushed, self.former = base, pushed, former
        self._only: dict[tuple[str, Version], Callable[..., KernelCallArtifact | None]] = {}
        """The kernels so far found to be in one segment and nowhere else, whose own index then answers."""
        if not pushed.keys:
            self.find = base.find  # type: ignore[method-assign]

    def find(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact | None:
        if find := self._only.get((target, version)):
            return find(target, version, format, arch)
        pushed = self.pushed.segments
        if target not in pushed and target.rpartition(".v")[0] not in pushed:
            return self.base.find(target, version, format, arch)
        name, number = split_name(target, version)
        segments = pushed.get(name, {}).get(number or 0, ())
        if len(segments) == 1 and not self.base.variants(name, number):
            # A reader's own method is quicker, but keeps it open.
            is_held = len(self.pushed.files) <= KEPT_OPEN
            find = segments[0]().find if is_held else lambda *key: segments[0]().find(*key)
            return self._only.setdefault((name, number), find)(name, number, format, arch)
        return super().find(target, version, format, arch)

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        return _merged(self.base.keys(prefix, after), self._pushed_keys(prefix, after))

    def search(self, words: list[str], after: Key | None = None) -> Iterator[Key]:
        return _merged(self.base.search(words, after), matching(self._pushed_keys("", after), words))

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        return super().kernels(prefix, after) if self.pushed.keys else self.base.kernels(prefix, after)

    def kernels_checked(self) -> Iterator[list[KernelCallArtifact]]:
        segments = {each for versions in self.pushed.segments.values() for held in versions.values() for each in held}
        for reader in chain([self.base], (segment() for segment in segments)):
            # The builds that others hide are verified here, since the caller will not see them.
            layered = (each for each in reader.kernels_checked() if len(self._history(*each[0].key[:2])) > len(each))
            deque(verified(layered), maxlen=0)
        return self.kernels()

    def replaced(self, target: str, version: int, lately: bool = False) -> list[KernelCallArtifact]:
        former = self.former.variants(target, version) if self.former and lately else []
        history, current = [*former, *self._history(target, version)], self._artifacts(target, version)
        builds = {str(sorted(terms(each.record).items())): each for each in history}.values()
        return [_fully_signed(each, history) for each in builds if not any(is_same_build(each, c) for c in current)]

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        if not (versions := self.pushed.segments.get(target)):
            return self.base.variants(target, version)
        if version is None:
            version = max([*versions, *(each.version for each in self.base.variants(target, None))])
        return newest(self._history(target, version))

    def _history(self, target: str, version: int) -> list[KernelCallArtifact]:
        return [*self.base.variants(target, version), *self.pushed.history(target, version)]

    def _pushed_keys(self, prefix: str, after: Key | None) -> Iterator[Key]:
        start = bisect(self.pushed.keys, start_of(prefix, after))
        return takewhile(lambda key: key.target.startswith(prefix), islice(self.pushed.keys, start, None))


def newest(history: Sequence[KernelCallArtifact]) -> list[KernelCallArtifact]:
    """The last build of each variant, with the signatures and derivatives of every time that it was given."""
    last = {(each.format, portability(each.format, each.arch)): each for each in history}
    chosen = [last[place] for place in sorted(last)]
    chosen = chosen if len(last) == len(history) else [_fully_signed(each, history) for each in chosen]
    links = {link.kernel: link for each in history if "derivatives" in each.record for link in each.variant.derivatives}
    listed = [links[name].to_data("kernel") for name in sorted(links)]
    return [_amended(each, derivatives=listed) for each in chosen] if links else chosen


def _fully_signed(artifact: KernelCallArtifact, history: Sequence[KernelCallArtifact]) -> KernelCallArtifact:
    merged: dict[str, str] = {}
    for each in history:
        if "signatures" in each.record and is_same_build(each, artifact):
            merged = {key: merged[key] for key in merged if key not in signatures(each)} | signatures(each)
    return _amended(artifact, signatures=dict(sorted([*merged.items()][-MAX_SIGNATURES:]))) if merged else artifact


def _amended(artifact: KernelCallArtifact, **notes: object) -> KernelCallArtifact:
    record = {**artifact.record, **notes}
    return artifact if record == artifact.record else FetchedArtifact(record, lambda _: artifact.stored())


def _merged(*sorted_keys: Iterator[Key]) -> Iterator[Key]:
    return (key for key, _ in groupby(heapq.merge(*sorted_keys)))
