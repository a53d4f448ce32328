"""A payload as it is stored and sent: itself, or one zstd frame if that is shorter. Its length tells which."""

from collections.abc import Iterator
from contextlib import suppress

from kerndex.formats.errors import Corrupt

MAX_COMPRESSED = 1 << 31
"""The largest payload that may be a frame, which bounds what a forged one can make a reader allocate."""
MAX_WINDOW = 8 << 20
"""What RFC 9659 lets an HTTP client insist on. This level takes half of it."""
_LEVEL = 9


def compress(payload: bytes) -> bytes:
    import zstandard

    frame = zstandard.ZstdCompressor(_LEVEL).compress(payload) if len(payload) <= MAX_COMPRESSED else payload
    return frame if len(frame) < len(payload) else payload


def expand(stored: memoryview, size: int) -> memoryview:
    if len(stored) == size:
        return stored
    import zstandard

    try:
        if len(stored) < size <= MAX_COMPRESSED and zstandard.frame_content_size(stored) == size:
            return memoryview(zstandard.ZstdDecompressor().decompress(stored, allow_extra_data=False))
    except zstandard.ZstdError:
        pass
    raise Corrupt(f"its {len(stored)} bytes do not give a payload of {size}")


class Expansion:
    """A range of a compressed payload, which takes no memory until it is read, and little then."""

    def __init__(self, frame: memoryview, part: range) -> None:
        self._frame, self._part = frame, part

    def __len__(self) -> int:
        return len(self._part)

    @property
    def work(self) -> int:
        """The bytes that must be expanded to read it."""
        return self._part.stop

    def __getitem__(self, part: slice) -> "Expansion":
        return Expansion(self._frame, self._part[part])

    def pieces(self, most: int) -> Iterator[bytes]:
        """While it is still on the way to the range's start, they are empty."""
        import zstandard

        reader = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).stream_reader(self._frame)
        position, start, end = 0, self._part.start, self._part.stop
        with suppress(zstandard.ZstdError):
            while position < end and (piece := reader.read(min(most, end - position))):
                yield piece[max(start - position, 0) :]
                position += len(piece)
        if position < end:
            raise Corrupt(f"a compressed payload ends after {position} bytes, short of {end}")
