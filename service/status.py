"""A page of memory on which a worker shows its supervisor what it is doing, at no cost to a launch."""

import mmap
import os

EXPIRES = 0
"""When the running launch or load is overdue, by `time.monotonic()`; 0 if none is running."""
LAUNCHED = 1
"""How many launches of the current request have finished."""
REPLYING = 2
"""1 while a reply is on its way out. No error can be put into the middle of one."""

_SIZE = 24


def create_page() -> int:
    descriptor = os.memfd_create("kerndex-status")
    os.ftruncate(descriptor, _SIZE)
    return descriptor


def map_page(descriptor: int) -> "memoryview[float]":
    return memoryview(mmap.mmap(descriptor, _SIZE)).cast("d")
