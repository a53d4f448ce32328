"""The bytes of a .kdx file, declared once for readers and writer. docs/file-format.md has the tables."""

import struct
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kerndex.formats.keys import Key

MAGIC = b"\x89KDX\r\n\x1a\n"
VERSION = 1
ALIGNMENT = 64
KERNELS_PER_PAGE = 128
FULL_PAGE = 1 << 20
"""A page also ends with the kernel that takes its blocks past this."""
MAX_BLOCK = 1 << 24
MAX_KEY = 320

checksum = xxh3_64_intdigest

CHECK = struct.Struct("<Q")
HEADER = struct.Struct("<8sIBB2x8Q40x")
"""Sealed. Every later layout keeps the magic, the version and the seal where they are."""
KEY_SLOT = struct.Struct("<Q")
"""The offset of an entry; 0 if empty."""
ENTRY = struct.Struct("<7Q")
"""After the key: the extent of its first variant's payload, the payload's full size, the extent of its record."""
NAME_SLOT = struct.Struct("<IIQQ")
"""Tag, then size, offset and checksum of a block; all 0 if empty. Sealed with the identity and the slot's index."""
EXTENT = struct.Struct("<QQQ")
"""Offset, size and check."""

HEADER_SIZE = HEADER.size + CHECK.size
NAME_SLOT_SIZE = NAME_SLOT.size + CHECK.size
PAGE_SIZE = 2 * EXTENT.size
"""In the directory: the extent of the page's keys, and that of its blocks."""
KEYS, BLOCKS = 0, 1


class Header(NamedTuple):
    magic: bytes
    version: int
    key_bits: int
    name_bits: int
    identity: int
    """A checksum of all the blocks. Other checks depend on it, so that pieces of two files never pass together."""
    keys: int
    pages: int
    key_table: int
    name_table: int
    key_list: int
    directory: int
    size: int


def key_bytes(key: Key) -> bytes:
    """The closing NUL makes a comparison of this many bytes a comparison of whole keys."""
    return f"{key}\0".encode()


def name_hash(target: str, version: int | None) -> tuple[int, int]:
    """What gives the first slot to probe, and the tag. Its last bit keeps a version from passing as the latest."""
    hashed = checksum(f"{target}/{'latest' if version is None else version}".encode())
    return hashed, hashed >> 33 << 1 | (version is None)


def entry_prefix(key_size: int) -> struct.Struct:
    """An entry's key, and the offset and size of its payload: all that a repeated look-up reads."""
    return struct.Struct(f"<{key_size}sQQ")


def seal(fields: bytes | memoryview, seed: int = 0) -> bytes:
    """`fields`, then their checksum. The seed ties them to their place, so a moved copy is noticed."""
    return bytes(fields) + CHECK.pack(checksum(fields, seed))


def is_sealed(data: memoryview, seed: int = 0) -> bool:
    return seal(data[: -CHECK.size], seed) == data
