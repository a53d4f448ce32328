"""Memory that a client and its worker both map, where they share a machine and a user. Large arrays travel in it.

The worker makes it, since a confined one can open nothing of the client's. The client opens it through /proc.
"""

import fcntl
import mmap
import os
import re

import numpy as np

from kerndex.formats.contract import Shape
from kerndex.formats.errors import ArgumentMismatch
from kerndex.formats.variant import MAX_ALIGNMENT
from kerndex.launch.arrays import HostArray
from kerndex.launch.helpers import share_out
from kerndex.service.memory import SEALS, sealed_memory

_PIECE = 1 << 18
"""It fits a core's own cache, and the C library copies such a one a third quicker than a longer one."""
_SHARED_OUT_FROM = 2 << 20
_THREADS = min(4, len(os.sched_getaffinity(0)))


class Area:
    """Both ends take a request's arrays from its start, in the same order."""

    def __init__(self, descriptor: int, size: int) -> None:
        # Mapping every page at once takes a fraction of the time that a fault for each does.
        self._bytes = np.frombuffer(mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)
        self.size, self._taken = size, 0

    def rewind(self) -> None:
        self._taken = 0

    def take(self, dtype: np.dtype[np.generic], shape: Shape, size: int) -> HostArray:
        if (start := self._taken) + size > self.size:
            raise ArgumentMismatch("the request's arrays do not fit its shared memory")
        self._taken += room_for(size)
        return self._bytes[start : start + size].view(dtype).reshape(shape)


def room_for(size: int) -> int:
    return -(-size // MAX_ALIGNMENT) * MAX_ALIGNMENT


def create(secret: str, size: int) -> int:
    if not re.fullmatch("[0-9a-f]{32}", secret):
        raise ValueError("a secret is 32 hexadecimal digits")
    return sealed_memory(secret, size)


def find(secret: str, size: int, pid: int, number: int) -> Area | None:
    """A server could name any file of this machine, so only what bears the client's own secret is opened."""
    descriptors: list[int] = []
    try:
        descriptors.append(os.open(f"/proc/{pid:d}/fd/{number:d}", os.O_PATH))
        if os.readlink(held := f"/proc/self/fd/{descriptors[0]}") != f"/memfd:kerndex-{secret} (deleted)":
            return None
        descriptors.append(os.open(held, os.O_RDWR))
        return Area(descriptors[1], size) if fcntl.fcntl(descriptors[1], fcntl.F_GET_SEALS) & SEALS == SEALS else None
    except (OSError, ValueError, TypeError):
        return None
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def copy(pairs: list[tuple[HostArray, HostArray]]) -> None:
    """To the first of each from the second. One core cannot keep the memory busy."""
    pieces = []
    for pair in pairs:
        if pair[0].nbytes < _SHARED_OUT_FROM or not all(each.flags.c_contiguous for each in pair):
            np.copyto(*pair)
            continue
        to, source = (each.reshape(-1).view(np.uint8) for each in pair)
        pieces += [(to[start : start + _PIECE], source[start : start + _PIECE]) for start in range(0, len(to), _PIECE)]
    if pieces:
        share_out(lambda number: np.copyto(*pieces[number]), range(len(pieces)), _THREADS)
