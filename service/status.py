"""A page of memory on which a worker shows its supervisor what it is doing and has done, at little cost to a launch."""

import mmap
from itertools import count

from kerndex.formats.errors import Error
from kerndex.service.memory import sealed_memory

_slots = count()

EXPIRES = next(_slots)
"""When the running launch or load is overdue, by `time.monotonic()`; 0 if none is running."""
LAUNCHED = next(_slots)
"""How many launches of the current request have finished."""
RESTING = next(_slots)
"""Since when the worker has had no request; 0 while it has one."""
REPLYING = next(_slots)
"""1 while a long reply is on its way out. No error can be put into the middle of one."""
DRAINING = next(_slots)
"""Set by the supervisor: a connection's next request is refused, unless it goes on with a batch."""
RESIDENT_BYTES, POOL_BYTES, MODULE_BYTES = next(_slots), next(_slots), next(_slots)

# From here on, totals since the worker started.
KERNEL_SECONDS, TRANSFER_SECONDS, BYTES_IN, BYTES_OUT = (next(_slots) for _ in range(4))
MODULE_HITS, MODULE_MISSES, MODULE_EVICTIONS, POOL_HITS, POOL_MISSES = (next(_slots) for _ in range(5))
FAILURES = {code: next(_slots) for code in (Error.code, *(kind.code for kind in Error.__subclasses__()))}
"""A connection's launches, by their error's code."""
REFUSALS = {name: next(_slots) for name in ("allocation", "resident", "gpu_resident", "slow")}
"""On a connection, by the limit."""
BOUNDS = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
BUCKETS = next(_slots)
"""The first of the counts of finished launches that took up to each bound, and then longer."""
SLOTS = BUCKETS + len(BOUNDS) + 1

_NAME_SIZE = 272
_SIZE = 8 * SLOTS + _NAME_SIZE


def create_page() -> int:
    return sealed_memory("status", _SIZE)


class Page:
    def __init__(self, descriptor: int) -> None:
        self._map: mmap.mmap | bytearray = mmap.mmap(descriptor, _SIZE)
        self.slots = memoryview(self._map)[: 8 * SLOTS].cast("d")

    def detach(self) -> None:
        """Keep a copy, and give up the mapping and its descriptor now."""
        self._map = bytearray(self._map)
        self.slots = memoryview(self._map)[: 8 * SLOTS].cast("d")

    @property
    def kernel(self) -> str:
        """The one last launched or loaded."""
        return self._map[-_NAME_SIZE:].partition(b"\0")[0].decode(errors="replace")

    @kernel.setter
    def kernel(self, name: str) -> None:
        self._map[-_NAME_SIZE:] = name.encode(errors="replace")[:_NAME_SIZE].ljust(_NAME_SIZE, b"\0")

    def read(self) -> list[float]:
        """A kernel gone wild may have written anything here."""
        return [value if 0 <= value < 2**63 else 0.0 for value in self.slots.tolist()]
