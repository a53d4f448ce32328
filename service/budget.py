"""The memory that a server spends on bodies."""

from collections.abc import Iterator
from contextlib import contextmanager

from kerndex.formats.errors import Overloaded
from kerndex.service import wire

SMALL = 1 << 16
"""A body up to this size is always let in: the number of sockets bounds those."""


class Budget:
    """The bytes of all the bodies that the server holds, on their way in or out."""

    def __init__(self, most: int, cells: memoryview | None = None, own: int = 0) -> None:
        """Several processes share `cells`, and each writes only its `own`."""
        self._most, self._cells, self._own = most, [0] if cells is None else cells, own

    @property
    def held(self) -> int:
        return sum(self._cells)

    def add(self, size: int) -> None:
        self._cells[self._own] += size

    @property
    def is_spent(self) -> bool:
        return self.held > self._most

    def check(self, more: int = 0) -> None:
        if self.held + more > self._most:
            raise Overloaded(f"the server holds {self.held} bytes of bodies; {wire.limit('buffered', self._most)}")

    @contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.add(-share.size)


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def check(self, size: int) -> None:
        if size > SMALL:
            self._budget.check(size - self.size)

    def resize(self, size: int) -> None:
        self._budget.add(size - self.size)
        self.size = size
