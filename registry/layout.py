"""The bytes of a .kdx file, declared once for reader and writer. docs/file-format.md has the tables."""

import struct

from xxhash import xxh3_64_intdigest

from kerndex.formats.keys import Key

MAGIC = b"\x89KDX\r\n\x1a\n"
VERSION = 1
PAYLOAD_ALIGNMENT = 64
KEYS_PER_PAGE = 128
MAX_KEY = 320

checksum = xxh3_64_intdigest

CHECK = struct.Struct("<Q")
HEADER = struct.Struct("<8sIIQQQQ8x")
"""Magic, layout version, log2 of the slot count, keys, table offset, directory offset, file size. Sealed."""
SLOT = struct.Struct("<QQ")
"""Tag and entry offset, both 0 in an empty slot. Sealed with the slot's index."""
ENTRY = struct.Struct("<QIIQ")
"""After the key: offset and size of the records, variants, `entry_checksum`. An extent for each variant follows."""
EXTENT = struct.Struct("<QQQ")
"""Offset, size and checksum: of a payload, or of a page of the key list."""

HEADER_SIZE = HEADER.size + CHECK.size
SLOT_SIZE = SLOT.size + CHECK.size


def key_bytes(key: Key) -> bytes:
    """The closing NUL makes a comparison of this many bytes a comparison of whole keys."""
    return f"{key}\0".encode()


def entry_offsets(table: memoryview) -> memoryview:
    """The second field of every slot."""
    return table.cast("Q")[1 :: SLOT_SIZE // 8]


def entry_prefix(key_size: int) -> struct.Struct:
    """An entry's key, and the offset and size of its first payload: all that a look-up reads."""
    return struct.Struct(f"<{key_size}s{ENTRY.size}x{EXTENT.format[1:-1]}")


def entry_checksum(tag: int, extents: bytes | memoryview, records: bytes | memoryview) -> int:
    return checksum(records, checksum(extents, tag))


def seal(fields: bytes | memoryview, seed: int = 0) -> bytes:
    """`fields`, then their checksum. The seed ties them to their place, so a moved copy is noticed."""
    return bytes(fields) + CHECK.pack(checksum(fields, seed))


def is_sealed(data: memoryview, seed: int = 0) -> bool:
    return seal(data[: -CHECK.size], seed) == data


def page_count(keys: int) -> int:
    return -(-keys // KEYS_PER_PAGE)
