"""The bytes of a .kdx file, declared once for reader and writer. docs/file-format.md has the tables."""

import struct

from xxhash import xxh3_64_intdigest

from kerndex.formats.keys import Key

MAGIC = b"\x89KDX\r\n\x1a\n"
VERSION = 1
PAYLOAD_ALIGNMENT = 64
KEYS_PER_PAGE = 128

checksum = xxh3_64_intdigest

CHECK = struct.Struct("<Q")
HEADER = struct.Struct("<8sIIQQQQ8x")
"""Magic, layout version, log2 of the slot count, keys, table offset, directory offset, file size. Sealed."""
SLOT = struct.Struct("<QQ")
"""Tag and entry offset, both 0 in an empty slot. Sealed with the slot's index."""
ENTRY = struct.Struct("<IIQ")
"""After the key: variants, size of their records, checksum of the extents and records that follow."""
EXTENT = struct.Struct("<QQQ")
"""Offset, size and checksum: of a payload, or of a page of the key list."""

HEADER_SIZE = HEADER.size + CHECK.size
SLOT_SIZE = SLOT.size + CHECK.size


def key_bytes(key: Key) -> bytes:
    """The closing NUL makes a comparison of this many bytes a comparison of whole keys."""
    return f"{key}\0".encode()


def seal(fields: bytes | memoryview, seed: int = 0) -> bytes:
    """`fields`, then their checksum. The seed ties them to their place, so a moved copy is noticed."""
    return bytes(fields) + CHECK.pack(checksum(fields, seed))


def is_sealed(data: memoryview, seed: int = 0) -> bool:
    return seal(data[: -CHECK.size], seed) == data


def page_count(keys: int) -> int:
    return -(-keys // KEYS_PER_PAGE)
