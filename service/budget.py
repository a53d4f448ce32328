"""The memory that a server spends on bodies."""

from collections.abc import Iterator
from contextlib import contextmanager

from kerndex.formats.errors import Overloaded
from kerndex.service import wire

_SMALL = 1 << 16
"""A body up to this size is always let in: the number of sockets bounds those."""


class Budget:
    """The bytes of all the bodies that the server holds, on their way in or out."""

    def __init__(self, most: int) -> None:
        self.held, self._most = 0, most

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
            self.held -= share.size


class Share:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.size = budget, 0

    def check(self, size: int) -> None:
        if size > _SMALL:
            self._budget.check(size - self.size)

    def resize(self, size: int) -> None:
        self._budget.held += size - self.size
        self.size = size
