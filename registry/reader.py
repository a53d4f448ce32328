"""Reads a .kdx file through a mapping. Every byte is checked before anything rests on it."""

import bisect
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any, BinaryIO, Self

import msgpack

from kerndex.formats.artifact import KernelCallArtifact, matches_digest
from kerndex.formats.errors import ArgumentMismatch, Corrupt, Unavailable
from kerndex.formats.keys import Key, Version
from kerndex.formats.lazy import lazy
from kerndex.registry import layout
from kerndex.registry.files import open_input
from kerndex.registry.layout import ENTRY, EXTENT, HEADER, HEADER_SIZE, SLOT, SLOT_SIZE, checksum
from kerndex.registry.source import Source

_read_entry = [layout.entry_prefix(size).unpack_from for size in range(layout.MAX_KEY + 1)]
_read_extent = EXTENT.unpack_from
_ENTRY_SIZE, _EXTENT_SIZE = ENTRY.size, EXTENT.size


class Reader(Source):
    def __init__(self, file: BinaryIO, name: str) -> None:
        """`file` may be closed afterwards. The mapping lasts until the last artifact and view are gone."""
        self.name = name
        size = os.fstat(file.fileno()).st_size
        header = memoryview(os.pread(file.fileno(), HEADER_SIZE, 0))
        if header[: len(layout.MAGIC)] != layout.MAGIC:
            raise Corrupt(f"{name} is not a kerndex registry; `kerndex build` makes one from a manifest")
        if size < HEADER_SIZE or not layout.is_sealed(header):
            raise self.damaged("its header")
        _, version, bits, self.count, self._table, self._directory, expected = HEADER.unpack_from(header)
        if version > layout.VERSION:
            raise Unavailable(f"{name} needs a newer kerndex: its layout is {version}, and this reads {layout.VERSION}")
        if size != expected:
            raise Corrupt(f"{name} is damaged: it has {size} bytes, but was written with {expected}")
        self._mask = (1 << min(bits, 63)) - 1
        self._pages = layout.page_count(self.count)
        if max(self._table + SLOT_SIZE * (self._mask + 1), self._directory + EXTENT.size * self._pages) > size:
            raise self.damaged("its header")
        self._map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        self.view = memoryview(self._map)
        self._starts = layout.entry_offsets(self.view[self._table :][: SLOT_SIZE * (self._mask + 1)])
        self.passed = memoryview(mmap.mmap(-1, self._mask + 1, flags=mmap.MAP_PRIVATE))
        """For each slot, a bit for each of its first eight variants: its payload has passed, and need not again."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Reader":
        with open_input(path) as file:
            return cls(file, os.fspath(path))

    def damaged(self, part: str) -> Corrupt:
        return Corrupt(f"{self.name} is damaged: {part} fails its check")

    def find(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact | None:
        # A hit needs no check of its slots: the whole key is compared, and the key's tag seeds the checksums
        # of all that follows. Anything else goes the careful way: absence, `latest`, the table's end.
        try:
            key = f"{target}/{version}/{format}\0".encode()
            slot = checksum(key) & self._mask
            while arch is None and (start := self._starts[slot]):
                stored, offset, size = _read_entry[len(key)](self._map, start)
                if stored == key:
                    if self.passed[slot] & 1:
                        artifact: StoredArtifact = _PassedArtifact()
                        artifact.payload = self.view[offset : offset + size]
                    else:
                        artifact = StoredArtifact()
                    artifact.place = self, key, slot, start, 0
                    return artifact
                slot += 1
        except (UnicodeEncodeError, IndexError, OverflowError, struct.error):
            pass
        return super().find(target, version, format, arch)

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        start = Key(prefix, 0, "")
        following = self._keys_after(max(start, after) if after else start)
        return takewhile(lambda key: key.target.startswith(prefix), following)

    def verify(self) -> Iterator[KernelCallArtifact]:
        """Check the whole file, digests and contracts included, yielding each artifact that has passed."""
        used = sum(bool(self._slot(index)[1]) for index in range(self._mask + 1))
        if used != self.count:
            raise self.damaged("the number of keys")
        for key in self.keys():
            for artifact in self._listed(key):
                if artifact.variant.key != key or not matches_digest(artifact, artifact.payload):
                    raise self.damaged(f"the digest of {key}")
                yield artifact

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        version = self._latest(target) if version is None else version
        keys = takewhile(lambda key: key[:2] == (target, version), self._keys_after(Key(target, version, "")))
        return [artifact for key in keys for artifact in self._listed(key)]

    def _latest(self, target: str) -> int:
        """0, which no key has, if there is no such target."""
        page, position = self._locate(Key(target, 2**32, ""))
        last = self._parse(self._page(page)[position - 1]) if position else None
        return last.version if last and last.target == target else 0

    def _listed(self, key: Key) -> list[KernelCallArtifact]:
        if not (variants := self._variants(*key)):
            raise self.damaged(f"the index entry of {key}")
        return variants

    def _variants(self, target: str, version: int | None, format: str) -> list[KernelCallArtifact]:
        """Probe with every slot checked, so that "absent" is never the work of damage."""
        key = layout.key_bytes(Key(target, self._latest(target) if version is None else version, format))
        tag = checksum(key)
        for step in range(self._mask + 1):
            found, start = self._slot(slot := (tag + step) & self._mask)
            if not start:
                return []
            if found != tag:
                continue
            stored = self._map[start : self._map.find(b"\0", start, start + layout.MAX_KEY) + 1]
            if stored == key:
                records = enumerate(self.records(key, start))
                return [StoredArtifact.of(record, (self, key, slot, start, index)) for index, record in records]
            if checksum(stored) != tag:
                raise self.damaged(f"the key {key[:-1].decode()}")
        raise self.damaged("the index")

    def _slot(self, index: int) -> tuple[int, int]:
        position = self._table + SLOT_SIZE * index
        tag, start = SLOT.unpack_from(self._map, position)
        if not layout.is_sealed(self.view[position : position + SLOT_SIZE], index) or start > len(self.view):
            raise self.damaged(f"index slot {index}")
        return tag, start

    def records(self, key: bytes, start: int) -> list[dict[str, Any]]:
        entry = start + len(key)
        try:
            offset, size, count, check = ENTRY.unpack_from(self._map, entry)
            extents, packed = self.view[entry + ENTRY.size :][: count * EXTENT.size], self.view[offset : offset + size]
            if layout.entry_checksum(checksum(key), extents, packed) == check:
                records: list[dict[str, Any]] = msgpack.unpackb(packed)
                if type(records) is list and len(records) == count > 0 and {*map(type, records)} == {dict}:
                    return records
        except (struct.error, ValueError):
            pass
        raise self.damaged(f"the record of {key[:-1].decode()}")

    def _keys_after(self, key: Key) -> Iterator[Key]:
        first, position = self._locate(key)
        for page in range(first, self._pages):
            yield from map(self._parse, self._page(page)[position if page == first else 0 :])

    def _locate(self, key: Key) -> tuple[int, int]:
        """The page and position just past the last key that is not greater than `key`."""
        page = bisect.bisect(range(self._pages), key, key=lambda page: self._parse(self._page(page, 1)[0])) - 1
        return (page, bisect.bisect(self._page(page), key, key=self._parse)) if page >= 0 else (0, 0)

    def _page(self, page: int, splits: int = -1) -> list[str]:
        offset, size, check = _read_extent(self._map, self._directory + EXTENT.size * page)
        text = self.view[offset : offset + size]
        if checksum(text, page) != check:
            raise self.damaged(f"page {page} of the key list")
        return str(text, "latin-1").split("\n", splits)

    def _parse(self, text: str) -> Key:
        try:
            return Key.parse(text)
        except ArgumentMismatch:
            raise self.damaged("the key list") from None


class StoredArtifact(KernelCallArtifact):
    """It has no `__init__`, since a call of one would be a tenth of a look-up."""

    place: tuple[Reader, bytes, int, int, int]
    """Its reader, its key and slot, the offset of its entry, and its number among the key's variants."""

    @classmethod
    def of(cls, record: Mapping[str, Any], place: tuple[Reader, bytes, int, int, int]) -> Self:
        artifact = cls()
        artifact.place, artifact.record = place, record
        return artifact

    @lazy
    def record(self) -> Mapping[str, Any]:
        reader, key, _, start, index = self.place
        return reader.records(key, start)[index]

    @lazy
    def payload(self) -> memoryview:
        reader, key, slot, start, index = self.place
        try:
            offset, size, check = _read_extent(reader.view, start + len(key) + _ENTRY_SIZE + _EXTENT_SIZE * index)
        except struct.error:
            raise reader.damaged(f"the record of {key[:-1].decode()}") from None
        payload = reader.view[offset : offset + size]
        if not reader.passed[slot] >> index & 1:
            if checksum(payload, checksum(key) ^ index) != check:
                raise reader.damaged(f"the payload of {self.key} for {self.arch}")
            reader.passed[slot] |= 1 << index & 0xFF
        return payload


class _PassedArtifact(StoredArtifact):
    """Its payload is set from the start, and a slot is quicker than an attribute that hides a descriptor."""

    __slots__ = ("payload", "place")
