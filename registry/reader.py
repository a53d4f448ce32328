"""Reads a .kdx file through a mapping, with a short way to a key's most portable variant."""

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise, zip_longest
from typing import Any, BinaryIO

import msgpack

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Corrupt
from kerndex.formats.keys import Version
from kerndex.formats.lazy import lazy
from kerndex.registry import layout
from kerndex.registry.files import open_input
from kerndex.registry.index import Extent, Index
from kerndex.registry.layout import ENTRY, checksum
from kerndex.registry.ordering import check_neighbours

_read_prefix = [layout.entry_prefix(size).unpack_from for size in range(layout.MAX_KEY + 1)]
_read_entry = ENTRY.unpack_from


class Reader(Index):
    def __init__(self, file: BinaryIO, name: str) -> None:
        """`file` may be closed afterwards. The mapping lasts until the last artifact and view are gone."""
        size = os.fstat(file.fileno()).st_size
        super().__init__(name, memoryview(os.pread(file.fileno(), layout.HEADER_SIZE, 0)), size)
        self._map = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
        self.view = memoryview(self._map)
        table = self.view[self.header.key_table : self.header.name_table]
        self._starts, self._mask = table[: len(table) // 8 * 8].cast("Q"), (1 << self.header.key_bits) - 1
        self.passed = memoryview(mmap.mmap(-1, len(self._starts), flags=mmap.MAP_PRIVATE))
        """For each slot, 1 if its payload is not compressed and has passed its check, which it need not again."""

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Reader":
        with open_input(path) as file:
            return cls(file, os.fspath(path))

    def find(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact | None:
        # A hit needs no check of its slots: the whole key is compared, and the checks of all that follows
        # depend on it. Anything else goes by the name table: absence, `latest`, another architecture.
        try:
            key = f"{target}/{version}/{format}\0".encode()
            slot = checksum(key) & self._mask
            while arch is None and (start := self._starts[slot]):
                stored, offset, size = _read_prefix[len(key)](self._map, start)
                if stored == key:
                    if self.passed[slot]:
                        artifact: _KeyedArtifact = _PassedArtifact()
                        artifact.payload = self.view[offset : offset + size]
                    else:
                        artifact = _KeyedArtifact()
                    artifact.place = self, key, slot, start
                    return artifact
                slot += 1
        except (UnicodeEncodeError, IndexError, OverflowError, struct.error):
            pass
        return super().find(target, version, format, arch)

    def kernels_checked(self) -> Iterator[list[KernelCallArtifact]]:
        """The blocks, the key list and both tables must tell one story, or a forged file could show two faces."""
        listed, names, keys = self.keys(), 0, 0
        previous: list[KernelCallArtifact] = []
        for kernel in self.kernels():
            for earlier, later in pairwise([*previous[-1:], *kernel]):
                check_neighbours(earlier.variant, later.variant)
            names += self._check_name(kernel, kernel[0].version)
            if previous and previous[0].target != kernel[0].target:
                names += self._check_name(previous, None)
            for key, variants in groupby(kernel, key=lambda artifact: artifact.key):
                keyed, first, keys = self.find(*key), next(variants), keys + 1
                if next(listed, None) != key or not isinstance(keyed, _KeyedArtifact) or not _is_same(keyed, first):
                    raise self.damaged(f"the index entry of {key}")
            yield (previous := kernel)
        names += self._check_name(previous, None) if previous else 0
        used = sum(map(bool, self._starts)), sum(bool(slot[1]) for slot in self._slots(0))
        if next(listed, None) or used != (keys, names) or keys != self.header.keys:
            raise self.damaged("the number of keys")

    def _check_name(self, kernel: list[KernelCallArtifact], version: int | None) -> int:
        if not all(_is_same(*pair) for pair in zip_longest(kernel, self._artifacts(kernel[0].target, version))):
            raise self.damaged(f"the index entry of {kernel[0].key.name}")
        return 1

    def _read(self, offset: int, size: int) -> memoryview:
        return self.view[offset : offset + size]

    def _artifact(self, record: Mapping[str, Any], payload: Extent) -> KernelCallArtifact:
        return _ListedArtifact(self, record, payload)


class _ListedArtifact(KernelCallArtifact):
    def __init__(self, reader: Reader, record: Mapping[str, Any], extent: Extent) -> None:
        self.reader, self.record, self.extent = reader, record, extent

    def stored(self) -> memoryview:
        offset, size, check = self.extent
        stored = self.reader.view[offset : offset + size]
        if checksum(stored) != check:
            raise self.reader.damaged(f"the payload of {self.key} for {self.arch}")
        return stored


class _KeyedArtifact(KernelCallArtifact):
    """It has no `__init__`, since a call of one would be a tenth of a look-up."""

    place: tuple[Reader, bytes, int, int]
    """Its reader, its key and slot, and the offset of its entry."""

    @lazy
    def extent(self) -> Extent:
        offset, size, check, full, *_ = self._entry()
        return offset, size, check ^ checksum(self.place[1]) ^ full

    def packed_record(self) -> memoryview:
        reader, key, _, _ = self.place
        _, _, _, _, offset, size, check = self._entry()
        packed = reader.view[offset : offset + size]
        if checksum(packed) ^ checksum(key) != check:
            raise self._damaged("record")
        return packed

    @lazy
    def record(self) -> Mapping[str, Any]:
        try:
            if type(record := msgpack.unpackb(self.packed_record())) is dict:
                return record
        except ValueError:
            pass
        raise self._damaged("record")

    def stored(self) -> memoryview:
        reader, key, slot, _ = self.place
        offset, size, check, full, _, _, _ = self._entry()
        stored = reader.view[offset : offset + size]
        if not reader.passed[slot]:
            if checksum(stored) ^ checksum(key) ^ full != check:
                raise self._damaged("payload")
            reader.passed[slot] = size == full
        return stored

    @lazy
    def payload(self) -> memoryview:
        stored = self.stored()
        return stored if self.place[0].passed[self.place[2]] else self.expanded(stored)

    def _entry(self) -> tuple[int, ...]:
        reader, key, _, start = self.place
        try:
            return _read_entry(reader.view, start + len(key))
        except struct.error:
            raise self._damaged("entry") from None

    def _damaged(self, part: str) -> Corrupt:
        return self.place[0].damaged(f"the {part} of {self.place[1][:-1].decode()}")


class _PassedArtifact(_KeyedArtifact):
    """Its payload is set from the start, and a slot is quicker than an attribute that hides a descriptor."""

    __slots__ = ("payload", "place")
    is_at_hand = True


def _is_same(one: Any, other: Any) -> bool:
    if not (one and other and (one.record, one.extent) == (other.record, other.extent)):
        return False
    return not isinstance(one, _KeyedArtifact) or one._entry()[3] == other.size
