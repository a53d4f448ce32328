"""Counts the calls in each thread's open batch, so that an error can say which one failed."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident


class Batches:
    def __init__(self) -> None:
        self.open: dict[int, int] = {}
        """By thread. A launch outside any batch pays only for finding this empty."""

    def position(self) -> int | None:
        return self.open.get(get_ident())

    def count(self) -> None:
        if (thread := get_ident()) in self.open:
            self.open[thread] += 1

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.open[get_ident()] = 0
        try:
            yield
        finally:
            del self.open[get_ident()]
