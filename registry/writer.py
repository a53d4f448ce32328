"""Writes a .kdx file as a stream, with at most one payload in memory."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import IO, Any, BinaryIO, NamedTuple

import msgpack
import xxhash

from kerndex.formats import compression
from kerndex.formats.errors import InvalidArtifact, LimitExceeded
from kerndex.formats.variant import Variant
from kerndex.registry import layout
from kerndex.registry.files import replacing
from kerndex.registry.index import Extent
from kerndex.registry.layout import ENTRY, EXTENT, HEADER, KEY_SLOT, NAME_SLOT, checksum
from kerndex.registry.ordering import check_neighbours

_SPOOL = 64 << 20


class Item(NamedTuple):
    """A variant that is new to any registry."""

    variant: Variant
    chunks: Iterable[bytes | memoryview]
    """The payload, read once, when its turn comes."""
    origin: Hashable = None
    """Items that give the same have the same payload, which is then read only once."""


class Copy(NamedTuple):
    """A variant from another registry. Its record keeps every field, known or not, and its payload stays as stored."""

    variant: Variant
    record: Mapping[str, Any]
    stored: memoryview
    """Checked against the record's digest. It may be empty where an earlier item had the same payload."""


def write_registry(path: str | os.PathLike[str], items: Iterable[Item | Copy], compress: bool = False) -> None:
    """Write items that are sorted by `order`. On any failure, what was at `path` stays."""
    with replacing(path) as file:
        write_into(file, items, compress)


def write_into(file: BinaryIO, items: Iterable[Item | Copy], compress: bool = False) -> None:
    file.write(bytes(layout.HEADER_SIZE))
    payloads = _Payloads(file, compress)
    # Records stand together after the payloads, so that reading all of them is one pass over few pages.
    with tempfile.SpooledTemporaryFile(_SPOOL) as spool:
        index = _Index(spool)
        for _, kernel in groupby(_checked(items), key=lambda item: item.variant.key[:2]):
            index.add([(item.variant, *payloads.add(item)) for item in kernel])
        index.write(file)


def _checked(items: Iterable[Item | Copy]) -> Iterator[Item | Copy]:
    previous = None
    for item in items:
        if previous:
            check_neighbours(previous, item.variant)
        previous = item.variant
        yield item


class _Payloads:
    def __init__(self, file: BinaryIO, compress: bool) -> None:
        self._file, self._compress = file, compress
        self._extents: dict[str, Extent] = {}
        self._origins: dict[Hashable, tuple[str, int]] = {}

    def add(self, item: Item | Copy) -> tuple[Mapping[str, Any], Extent]:
        """Its record, and where its payload is."""
        if isinstance(item, Copy):
            if (digest := item.record["sha256"]) not in self._extents:
                self._store([item.stored], lambda: digest)
            return item.record, self._extents[digest]
        if item.origin is None or item.origin not in self._origins:
            self._origins[item.origin] = self._store_new(item)
        digest, size = self._origins[item.origin]
        return {**item.variant.to_data(), "sha256": digest, "size": size}, self._extents[digest]

    def _store_new(self, item: Item) -> tuple[str, int]:
        strong, size = hashlib.sha256(), 0

        def digested() -> Iterator[bytes | memoryview]:
            nonlocal size
            for chunk in item.chunks:
                strong.update(chunk)
                size += len(chunk)
                yield chunk

        self._store([compression.compress(b"".join(digested()))] if self._compress else digested(), strong.hexdigest)
        if size == 0:
            raise InvalidArtifact(f"{item.variant}: the payload is empty")
        return strong.hexdigest(), size

    def _store(self, chunks: Iterable[bytes | memoryview], digest: Callable[[], str]) -> None:
        before = self._file.tell()
        offset, quick = _align(self._file), xxhash.xxh3_64()
        for chunk in chunks:
            quick.update(chunk)
            self._file.write(chunk)
        extent = offset, self._file.tell() - offset, quick.intdigest()
        if self._extents.setdefault(digest(), extent) is not extent:
            self._file.seek(before)  # Stored already; what comes next overwrites this copy.


class _Page:
    def __init__(self, offset: int) -> None:
        self.offset, self.size, self.kernels = offset, 0, 0
        self.keys: list[bytes] = []
        self.check = xxhash.xxh3_64()


class _Index:
    """All that follows the payloads. Until `write`, records' offsets count from the first block."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._size, self._identity = spool, 0, xxhash.xxh3_64()
        self._entries: dict[bytes, bytes] = {}
        self._names: dict[tuple[str, int | None], Extent] = {}
        self._pages: list[_Page] = []

    def add(self, kernel: list[tuple[Variant, Mapping[str, Any], Extent]]) -> None:
        if (
            not self._pages
            or self._pages[-1].kernels == layout.KERNELS_PER_PAGE
            or self._pages[-1].size > layout.FULL_PAGE
        ):
            self._pages.append(_Page(self._size))
        packer, page = msgpack.Packer(), self._pages[-1]
        block = bytearray(packer.pack_array_header(len(kernel)))
        for variant, record, (offset, size, check) in kernel:
            block += packer.pack_array_header(4)
            key, packed = layout.key_bytes(variant.key), packer.pack(record)
            if key not in self._entries:
                tag, full = checksum(key), record["size"]
                where = self._size + len(block), len(packed), checksum(packed) ^ tag
                self._entries[key] = ENTRY.pack(offset, size, check ^ tag ^ full, full, *where)
                page.keys.append(key)
            block += b"".join([packed, *map(packer.pack, (offset, size, check))])
        if len(block) > layout.MAX_BLOCK:
            raise LimitExceeded(f"the records of {variant.key.name} take {len(block)} bytes, of {layout.MAX_BLOCK}")
        # Versions rise, so the last to say so is the latest.
        target, version, _ = variant.key
        self._names[target, version] = self._names[target, None] = self._size, len(block), checksum(block)
        self._identity.update(block)
        page.check.update(block)
        page.kernels, page.size = page.kernels + 1, page.size + len(block)
        self._size += self._spool.write(block)

    def write(self, file: BinaryIO) -> None:
        base, identity = file.tell(), self._identity.intdigest()
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, file)
        key_bits, slots = _table(self._write_entries(file, base), len(self._entries))
        key_table = _align(file)
        file.writelines(slot or bytes(KEY_SLOT.size) for slot in slots)
        name_table, (name_bits, slots) = file.tell(), _table(self._name_slots(base), len(self._names))
        empty = bytes(NAME_SLOT.size)
        file.writelines(layout.seal(slot or empty, identity ^ index) for index, slot in enumerate(slots))
        key_list, directory = file.tell(), self._write_key_list(file, base, identity)
        size = file.truncate(file.tell())
        counts, places = (len(self._entries), len(self._pages)), (key_table, name_table, key_list, directory, size)
        file.seek(0)
        file.write(
            layout.seal(HEADER.pack(layout.MAGIC, layout.VERSION, key_bits, name_bits, identity, *counts, *places))
        )

    def _write_entries(self, file: BinaryIO, base: int) -> Iterator[tuple[int, bytes]]:
        offset = file.tell()
        for key, entry in self._entries.items():
            *payload, start, size, check = ENTRY.unpack(entry)
            yield checksum(key), KEY_SLOT.pack(offset)
            offset += file.write(key + ENTRY.pack(*payload, base + start, size, check))

    def _name_slots(self, base: int) -> Iterator[tuple[int, bytes]]:
        for name, (offset, size, check) in self._names.items():
            hashed, tag = layout.name_hash(*name)
            yield hashed, NAME_SLOT.pack(tag, size, base + offset, check)

    def _write_key_list(self, file: BinaryIO, base: int, identity: int) -> int:
        directory = []
        for number, page in enumerate(self._pages):
            text = b"\n".join(key[:-1] for key in page.keys)
            directory.append(EXTENT.pack(file.tell(), len(text), checksum(text) ^ identity ^ number))
            directory.append(EXTENT.pack(base + page.offset, page.size, page.check.intdigest() ^ identity ^ number))
            file.write(text)
        start = file.tell()
        file.writelines(directory)
        return start


def _table(items: Iterable[tuple[int, bytes]], count: int) -> tuple[int, list[bytes | None]]:
    """Linear probing that never wraps around, so that a run of slots is one range: the table grows a tail instead."""
    bits = (2 * count - 1).bit_length()
    slots: list[bytes | None] = [None] * ((1 << bits) + 1)
    for hashed, fields in items:
        index = hashed % (1 << bits)
        while slots[index]:
            index += 1
        slots[index] = fields
        if slots[-1]:
            slots.append(None)
    return bits, slots


def _align(file: BinaryIO) -> int:
    file.write(bytes(-file.tell() % layout.ALIGNMENT))
    return file.tell()
