"""Keeps released memory for the next launch, since allocating it anew costs more than the launch."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from kerndex.formats.errors import LimitExceeded
from kerndex.launch.backend import Allocator

_SMALLEST = 256
ANYWHERE = object()


class PoolStats(NamedTuple):
    hits: int
    misses: int
    used_bytes: int
    idle_bytes: int


class Block:
    """Goes back to its pool when it is released or dropped. Its contents start out as anything."""

    def __init__(self, pool: "BufferPool", address: int, size: int) -> None:
        self.address, self.size = address, size
        self._pools = [pool]

    def release(self, queue: Hashable = ANYWHERE) -> None:
        """`queue` is where the device may still be working on the block; None if it is not."""
        try:
            pool = self._pools.pop()
        except IndexError:
            return
        pool.give_back(self.address, self.size, queue)

    def __del__(self) -> None:
        self.release()


class BufferPool:
    def __init__(self, allocator: Allocator, synchronize: Callable[[], None]) -> None:
        self.max_idle_bytes = 1 << 30
        """Released memory past this goes back to the system."""
        self.max_used_bytes: int | None = None
        """A request that would pass this raises `limit_exceeded`."""
        self.is_shared = False
        """Whether callers who must not see each other's data take turns with it."""
        self._allocator, self._synchronize = allocator, synchronize
        self._idle: dict[int, list[int]] = {}
        self._returned: deque[tuple[int, int, Hashable]] = deque()
        self._busy: dict[int, Hashable] = {}
        self._hits = self._misses = self._used_bytes = self._idle_bytes = 0
        self._lock = threading.Lock()

    def take(self, wanted: int, queue: Hashable = None) -> Block:
        """A block for use on one `queue` alone is had without ever waiting for the device."""
        size = _size_class(wanted)
        with self._lock:
            self._settle(self.max_idle_bytes)
            if self.max_used_bytes is not None and self._used_bytes + size > self.max_used_bytes:
                raise LimitExceeded(
                    f"{size} bytes more than {self._used_bytes} would pass the pool's limit of {self.max_used_bytes}"
                )
            address = self._reuse(size, queue) or self._allocate(size)
            self._used_bytes += size
        return Block(self, address, size)

    def give_back(self, address: int, size: int, queue: Hashable) -> None:
        # The garbage collector may call this while its own thread holds the lock, so it must never wait.
        self._returned.append((address, size, queue))
        if self._lock.acquire(blocking=False):
            try:
                self._settle(self.max_idle_bytes)
            finally:
                self._lock.release()

    def stats(self) -> PoolStats:
        with self._lock:
            self._settle(self.max_idle_bytes)
            return PoolStats(self._hits, self._misses, self._used_bytes, self._idle_bytes)

    def clear(self) -> None:
        """Return all idle memory to the system."""
        with self._lock:
            self._settle(0)

    def _reuse(self, size: int, queue: Hashable) -> int | None:
        idle = self._idle.get(size, [])
        if queue is not None:
            usable = (index for index in reversed(range(len(idle))) if self._busy.get(idle[index], queue) == queue)
            if (index := next(usable, None)) is None:
                return None
            idle.append(idle.pop(index))
        elif not idle:
            return None
        elif idle[-1] in self._busy:
            self._synchronize()
            self._busy.clear()
        self._hits += 1
        return self._pop(size)

    def _allocate(self, size: int) -> int:
        self._misses += 1
        if size >= 2**63:
            raise LimitExceeded(f"there is no memory for {size} bytes")
        try:
            return self._allocator.allocate(size)
        except LimitExceeded:
            self._settle(0)
            return self._allocator.allocate(size)

    def _settle(self, keep: int) -> None:
        """Take in the returned blocks, then release idle ones, the longest unwanted size first."""
        while self._returned:
            address, size, queue = self._returned.popleft()
            self._used_bytes -= size
            if size > keep:
                self._allocator.release(address, size)
                continue
            self._idle[size] = self._idle.pop(size, [])
            self._idle[size].append(address)
            self._idle_bytes += size
            if queue is not None:
                self._busy[address] = queue
        while self._idle_bytes > keep:
            size = next(iter(self._idle))
            self._allocator.release(self._pop(size), size)

    def _pop(self, size: int) -> int:
        address = self._idle[size].pop()
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        self._busy.pop(address, None)
        return address


def _size_class(size: int) -> int:
    """Eight classes to a doubling: near sizes share blocks, and at most an eighth is wasted."""
    step = max(_SMALLEST, 1 << max(size.bit_length() - 4, 0))
    return max(size + -size % step, _SMALLEST)
