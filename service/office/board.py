"""The few numbers that all of a server's processes must see alike, in memory that they share."""

import mmap

from kerndex.service.memory import sealed_memory


class Board:
    def __init__(self, processes: int, descriptor: int | None = None) -> None:
        """Without `descriptor`, a new one."""
        size = 8 * (1 + processes)
        if descriptor is None:
            descriptor = sealed_memory("board", size)
        cells = memoryview(mmap.mmap(descriptor, size)).cast("q")
        self.descriptor = descriptor
        self.generation = cells[:1]
        """Of the registry that is served. Every process has it ready before it shows here."""
        self.buffered = cells[1:]
        """Each process's part of the `Budget`."""
