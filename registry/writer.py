"""Writes a .kdx file as a stream: of a payload, one chunk is in memory at a time."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby
from typing import BinaryIO, NamedTuple

import msgpack
import xxhash

from kerndex.formats.architectures import portability
from kerndex.formats.errors import DuplicateArtifact, InvalidArtifact
from kerndex.formats.keys import Key
from kerndex.formats.variant import Variant
from kerndex.registry import layout
from kerndex.registry.files import replacing
from kerndex.registry.layout import ENTRY, EXTENT, HEADER, HEADER_SIZE, SLOT, checksum


class Item(NamedTuple):
    variant: Variant
    chunks: Iterable[bytes | memoryview]
    """The payload, read once, when its turn comes."""
    origin: Hashable = None
    """Items that give the same have the same payload, which is then digested only once."""


def order(variant: Variant) -> tuple[Key, tuple[int, int, str]]:
    """Items are written in this order, so that the one they came in leaves no trace in the file."""
    return variant.key, portability(variant.key.format, variant.arch)


def check_neighbours(earlier: Variant, later: Variant) -> None:
    """Refuse two variants that cannot stand one after the other in a registry."""
    if order(earlier) > order(later):
        raise ValueError(f"{later} comes after {earlier}: items must be sorted")
    if (earlier.key, earlier.arch) == (later.key, later.arch):
        raise DuplicateArtifact(f"{later} is given twice")
    if earlier.key[:2] == later.key[:2] and earlier.contract.to_data() != later.contract.to_data():
        raise InvalidArtifact(f"{earlier} and {later} share a version, but differ in args, bounds, where or in_place")


def write_registry(path: str | os.PathLike[str], items: Iterable[Item]) -> None:
    """Write items that are sorted by `order`. On any failure, what was at `path` stays."""
    with replacing(path) as file:
        writer = _Writer(file)
        for key, group in groupby(_checked(items), key=lambda item: item.variant.key):
            writer.add(key, group)
        writer.finish()


def _checked(items: Iterable[Item]) -> Iterator[Item]:
    previous = None
    for item in items:
        if previous:
            check_neighbours(previous, item.variant)
        previous = item.variant
        yield item


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._payloads: dict[bytes, int] = {}
        self._origins: dict[Hashable, tuple[int, int, bytes]] = {}
        self._entries: dict[bytes, bytes] = {}
        file.write(bytes(HEADER_SIZE))

    def add(self, key: Key, items: Iterable[Item]) -> None:
        name = layout.key_bytes(key)
        tag = checksum(name)
        extents, records = b"", []
        for index, item in enumerate(items):
            offset, size, check, digest = self._add_payload(item, seed=tag ^ index)
            extents += EXTENT.pack(offset, size, check)
            records.append({**item.variant.to_data(), "sha256": digest.hex(), "size": size})
        packed = msgpack.packb(records)
        check = layout.entry_checksum(tag, extents, packed)
        self._entries[name] = ENTRY.pack(self._file.tell(), len(packed), len(records), check) + extents
        self._file.write(packed)

    def finish(self) -> None:
        bits = (2 * len(self._entries) - 1).bit_length()
        table, directory = self._write_table(bits), self._write_key_list()
        size = self._file.truncate(self._file.tell())
        self._file.seek(0)
        header = HEADER.pack(layout.MAGIC, layout.VERSION, bits, len(self._entries), table, directory, size)
        self._file.write(layout.seal(header))

    def _add_payload(self, item: Item, seed: int) -> tuple[int, int, int, bytes]:
        quick = xxhash.xxh3_64(seed=seed)
        if item.origin is not None and item.origin in self._origins:
            for chunk in item.chunks:
                quick.update(chunk)
        else:
            self._origins[item.origin] = self._store(item, quick)
        offset, size, digest = self._origins[item.origin]
        return offset, size, quick.intdigest(), digest

    def _store(self, item: Item, quick: xxhash.xxh3_64) -> tuple[int, int, bytes]:
        before = self._file.tell()
        offset, strong = self._align(), hashlib.sha256()
        for chunk in item.chunks:
            quick.update(chunk)
            strong.update(chunk)
            self._file.write(chunk)
        size = self._file.tell() - offset
        if size == 0:
            raise InvalidArtifact(f"{item.variant}: the payload is empty")
        first = self._payloads.setdefault(strong.digest(), offset)
        if first != offset:
            self._file.seek(before)  # Stored already; what comes next overwrites this copy.
        return first, size, strong.digest()

    def _write_table(self, bits: int) -> int:
        mask = (1 << bits) - 1
        empty, offset = SLOT.pack(0, 0), self._file.tell()
        slots = [empty] * (mask + 1)
        # The entries stand together, away from payloads and records, so that look-ups touch few pages.
        for name, entry in self._entries.items():
            index = checksum(name) & mask
            while slots[index] is not empty:
                index = (index + 1) & mask
            slots[index] = SLOT.pack(checksum(name), offset)
            offset += self._file.write(name + entry)
        start = self._align()
        for index, fields in enumerate(slots):
            self._file.write(layout.seal(fields, index))
        return start

    def _write_key_list(self) -> int:
        names, directory = list(self._entries), []
        for page in range(layout.page_count(len(names))):
            first = page * layout.KEYS_PER_PAGE
            text = b"\n".join(name[:-1] for name in names[first : first + layout.KEYS_PER_PAGE])
            directory.append(EXTENT.pack(self._file.tell(), len(text), checksum(text, page)))
            self._file.write(text)
        start = self._file.tell()
        self._file.writelines(directory)
        return start

    def _align(self) -> int:
        self._file.write(bytes(-self._file.tell() % layout.PAYLOAD_ALIGNMENT))
        return self._file.tell()
