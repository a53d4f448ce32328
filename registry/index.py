"""Finds and lists the kernels of a .kdx file, wherever its bytes are. Each is checked before anything rests on it."""

import bisect
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from itertools import dropwhile, takewhile
from typing import Any

import msgpack

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import ArgumentMismatch, Corrupt, Unavailable
from kerndex.formats.keys import Key
from kerndex.formats.lazy import lazy
from kerndex.registry import layout
from kerndex.registry.layout import BLOCKS, EXTENT, HEADER, KEYS, NAME_SLOT, NAME_SLOT_SIZE, PAGE_SIZE, checksum
from kerndex.registry.source import Source, matching, start_of

Extent = tuple[int, int, int]

_WINDOW = 128
"""Slots read at once. In a table that is half full, a longer run is rarer than one in a billion."""
_LONGEST_READ = 4 << 20
_MAX_PART = layout.FULL_PAGE + layout.MAX_BLOCK


class Index(Source):
    """A kernel takes two reads, whatever the file's size: a window of the name table, and its block of records."""

    def __init__(self, name: str, head: memoryview, size: int | None) -> None:
        self.name = name
        if head[: len(layout.MAGIC)] != layout.MAGIC:
            raise Corrupt(f"{name} is not a kerndex registry; `kerndex build` makes one from a manifest")
        if len(head) < layout.HEADER_SIZE or not layout.is_sealed(head):
            raise self.damaged("its header")
        header = self.header = layout.Header(*HEADER.unpack_from(head))
        if header.version > layout.VERSION:
            raise Unavailable(
                f"{name} needs a newer kerndex: its layout is {header.version}, and this reads {layout.VERSION}"
            )
        if size not in (None, header.size):
            raise Corrupt(f"{name} is damaged: it has {size} bytes, but was written with {header.size}")
        self._name_slots = (header.key_list - header.name_table) // NAME_SLOT_SIZE
        if not (
            (header.name_table - header.key_table) // layout.KEY_SLOT.size >> header.key_bits > 0
            and self._name_slots >> header.name_bits > 0
            and header.key_list <= header.directory == header.size - PAGE_SIZE * header.pages
        ):
            raise self.damaged("its header")

    @abstractmethod
    def _read(self, offset: int, size: int) -> memoryview:
        """A range that lies within the file."""

    @abstractmethod
    def _artifact(self, record: Mapping[str, Any], payload: Extent) -> KernelCallArtifact: ...

    def damaged(self, part: str) -> Corrupt:
        return Corrupt(f"{self.name} is damaged: {part} fails its check")

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        start = start_of(prefix, after)
        lines = (line for text in self._parts(KEYS, self._page_of(start)) for line in _lines(text))
        following = dropwhile(lambda key: key <= start, map(self._parse, lines))
        return takewhile(lambda key: key.target.startswith(prefix), following)

    def search(self, words: list[str], after: Key | None = None) -> Iterator[Key]:
        for text in self._parts(KEYS, self._page_of(after) if after else 0):
            # A rough spelling of the names, which rules out most pages and lines without parsing them.
            folded = str(text, "latin-1").lower().replace("/", ".v")
            if all(word in folded for word in words):
                lines = zip(_lines(text), folded.split("\n"), strict=True)
                keys = (self._parse(line) for line, rough in lines if not words or words[0] in rough)
                yield from (key for key in matching(keys, words) if key > (after or ()))

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        start = start_of(prefix, after)
        blocks = (each for part in self._parts(BLOCKS, self._page_of(start)) for each in self._blocks(part))
        following = dropwhile(lambda kernel: kernel[0].key[:2] <= start[:2], blocks)
        return takewhile(lambda kernel: kernel[0].target.startswith(prefix), following)

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        """Probe with every slot checked, so that "absent" is never the work of damage."""
        hashed, tag = layout.name_hash(target, version)
        for found, size, offset, check in self._slots(hashed % (1 << self.header.name_bits)):
            if not size:
                return []
            if found != tag:
                continue
            if not self.holds(offset, size, layout.MAX_BLOCK) or checksum(block := self._read(offset, size)) != check:
                raise self.damaged(f"the record of {target}")
            kernel = self._blocks(block)[0]
            if kernel[0].target == target and version in (None, kernel[0].version):
                return kernel
        raise self.damaged("the index")

    def holds(self, offset: int, size: int, most: int) -> bool:
        return offset >= 0 and 0 < size <= min(most, self.header.size - offset)

    def _slots(self, first: int) -> Iterator[tuple[int, int, int, int]]:
        for start in range(first, self._name_slots, _WINDOW):
            count = min(_WINDOW, self._name_slots - start)
            window = self._read(self.header.name_table + NAME_SLOT_SIZE * start, NAME_SLOT_SIZE * count)
            for index in range(start, start + count):
                slot, window = window[:NAME_SLOT_SIZE], window[NAME_SLOT_SIZE:]
                if not layout.is_sealed(slot, self.header.identity ^ index):
                    raise self.damaged(f"index slot {index}")
                yield NAME_SLOT.unpack_from(slot)

    def _blocks(self, data: memoryview) -> list[list[KernelCallArtifact]]:
        """They have passed a checksum, so only a forged one is refused here."""
        unpacker = msgpack.Unpacker(read_size=len(data), max_buffer_size=len(data))
        unpacker.feed(data)
        try:
            kernels = [[self._variant(*row) for row in block] for block in unpacker]
            if kernels and unpacker.tell() == len(data) and all(map(_is_one_kernel, kernels)):
                return kernels
        except (ValueError, TypeError):
            pass
        raise self.damaged("a block of records")

    def _variant(self, record: Any, offset: Any, size: Any, check: Any) -> KernelCallArtifact:
        if type(record) is not dict or not type(offset) is type(size) is type(check) is int:
            raise TypeError
        return self._artifact(record, (offset, size, check))

    @lazy
    def _directory(self) -> memoryview:
        if not self.header.pages:
            return memoryview(b"")
        return self._read(self.header.directory, PAGE_SIZE * self.header.pages)

    def _page_of(self, key: Key) -> int:
        """The last page that starts at or before `key`; else the first."""
        if not key.target:
            return 0

        def first_key(page: int) -> Key:
            return self._parse(_lines(next(self._parts(KEYS, page)), 1)[0])

        return bisect.bisect(range(self.header.pages), key, lo=1, key=first_key) - 1

    def _parts(self, column: int, page: int) -> Iterator[memoryview]:
        """The keys or the blocks of each page from this one on. Reads grow, since each may be a request."""
        ahead, start, reach = memoryview(b""), 0, 0
        for number in range(page, self.header.pages):
            offset, size, check = EXTENT.unpack_from(self._directory, PAGE_SIZE * number + EXTENT.size * column)
            if not self.holds(offset, size, _MAX_PART):
                raise self.damaged(f"page {number} of the key list")
            if not start <= offset <= start + len(ahead) - size:
                ahead, start = self._read(offset, min(max(size, reach), self.header.size - offset)), offset
                reach = min(2 * len(ahead), _LONGEST_READ)
            part = ahead[offset - start :][:size]
            if checksum(part) ^ self.header.identity ^ number != check:
                raise self.damaged(f"page {number} of the key list")
            yield part

    def _parse(self, text: str) -> Key:
        try:
            return Key.parse(text)
        except ArgumentMismatch:
            raise self.damaged("the key list") from None


def _lines(text: memoryview, splits: int = -1) -> list[str]:
    return str(text, "latin-1").split("\n", splits)


def _is_one_kernel(artifacts: list[KernelCallArtifact]) -> bool:
    return len({(each.record.get("target"), each.record.get("version")) for each in artifacts}) == 1
