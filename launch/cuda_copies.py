"""Copies between host and GPU.

The bus moves pinned memory several times as fast as one core can copy into it. So a large pageable array is
shared out among a few threads, each with two pinned chunks: one is filled while the other crosses the bus.
"""

import os
import threading
from collections.abc import Callable

import numpy as np
from cuda.bindings import driver

from kerndex.launch import arrays
from kerndex.launch.arrays import HostArray
from kerndex.launch.cuda_driver import Context, check
from kerndex.launch.helpers import share_out

_CHUNK = 2 << 20
_STAGED_FROM = 4 * _CHUNK
"""Below this, the staging that the driver does itself is quicker."""
_LANES = 4


class PinnedMemory:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.addresses: set[int] = set()

    def allocate(self, size: int) -> int:
        with self._context:
            address = int(check(driver.cuMemHostAlloc(size, 0)))
        self.addresses.add(address)
        return address

    def release(self, address: int, size: int) -> None:
        self.addresses.discard(address)
        self._context.dispose(driver.cuMemFreeHost, address)


class _Chunk:
    def __init__(self, pinned: PinnedMemory) -> None:
        self._address = pinned.allocate(_CHUNK)
        self._data = arrays.view_memory(self._address, np.dtype(np.uint8), (_CHUNK,))
        self._done = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def idle(self, size: int) -> HostArray:
        """Its first bytes, once its last transfer is over."""
        check(driver.cuEventSynchronize(self._done))
        return self._data[:size]

    def send(self, address: int, size: int, stream: int) -> None:
        check(driver.cuMemcpyHtoDAsync(address, self._address, size, stream))
        check(driver.cuEventRecord(self._done, stream))

    def fetch(self, address: int, size: int, stream: int) -> None:
        self.idle(0)
        check(driver.cuMemcpyDtoHAsync(self._address, address, size, stream))
        check(driver.cuEventRecord(self._done, stream))


class Copier:
    def __init__(self, context: Context, pinned: PinnedMemory) -> None:
        self._context, self._pinned = context, pinned
        self._lanes: list[list[_Chunk]] = [[] for _ in range(min(_LANES, len(os.sched_getaffinity(0))))]
        self._lock = threading.Lock()

    def upload(self, address: int, array: HostArray, stream: int) -> None:
        dense = np.ascontiguousarray(array)
        if self._needs_staging(dense):
            self._stage(_up, dense, address, stream)
        elif dense.size:
            with self._context:
                # From pageable memory, the driver has taken its copy by the time that this returns.
                check(driver.cuMemcpyHtoDAsync(address, arrays.address_of(dense), dense.nbytes, stream))

    def download(self, array: HostArray, address: int, stream: int) -> None:
        dense = array if array.flags.c_contiguous else np.empty(array.shape, array.dtype)
        if self._needs_staging(dense):
            self._stage(_down, dense, address, stream)
        elif dense.size:
            with self._context:
                check(driver.cuMemcpyDtoHAsync(arrays.address_of(dense), address, dense.nbytes, stream))
                check(driver.cuStreamSynchronize(stream))
        if dense is not array:
            np.copyto(array, dense)

    def _needs_staging(self, dense: HostArray) -> bool:
        return dense.nbytes >= _STAGED_FROM and arrays.address_of(dense) not in self._pinned.addresses

    def _stage(
        self, move: Callable[[list[_Chunk], HostArray, int, int], None], dense: HostArray, address: int, stream: int
    ) -> None:
        data = dense.reshape(-1).view(np.uint8)
        share = -(-data.size // (len(self._lanes) * _CHUNK)) * _CHUNK

        def work(start: int) -> None:
            with self._context:
                chunks = self._lanes[start // share]
                chunks += [_Chunk(self._pinned) for _ in range(2 - len(chunks))]
                move(chunks, data[start : start + share], address + start, stream)

        with self._lock:
            share_out(work, range(0, data.size, share), len(self._lanes))


def _up(chunks: list[_Chunk], data: HostArray, address: int, stream: int) -> None:
    for turn, start in enumerate(range(0, data.size, _CHUNK)):
        piece, chunk = data[start : start + _CHUNK], chunks[turn % 2]
        np.copyto(chunk.idle(piece.size), piece)
        chunk.send(address + start, piece.size, stream)


def _down(chunks: list[_Chunk], data: HostArray, address: int, stream: int) -> None:
    for turn, start in enumerate(range(0, data.size + _CHUNK, _CHUNK)):
        if start < data.size:
            chunks[turn % 2].fetch(address + start, min(_CHUNK, data.size - start), stream)
        if turn:
            piece = data[start - _CHUNK : start]
            np.copyto(piece, chunks[(turn - 1) % 2].idle(piece.size))
