"""What a process of the server has counted of requests. Every label is a word from a short, fixed list."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from kerndex.service.logs import is_logged, log
from kerndex.service.settings import Limits

Row = tuple[str, Sequence[str], Sequence[float]]
"""A metric's name, its labels' values, and its value; or a histogram's count for each bucket, and then its sum.

The rows of all of a server's processes add up.
"""

_CAUSES = (
    "token",
    "publish",
    "host",
    "origin",
    "malformed",
    *(name for name in Limits.model_fields if name not in ("memory", "idle", "drain")),
)


class Tally:
    def __init__(self) -> None:
        self.lookups: dict[tuple[str, str], int] = defaultdict(int)
        """By route and outcome."""
        self.pushes: dict[str, int] = defaultdict(int, ok=0)
        self.sockets: Sized = ()
        self._launches: dict[tuple[str, str, str], int] = defaultdict(int)
        self._refusals = dict.fromkeys(_CAUSES, 0)

    def refused(self, cause: str | None, **fields: object) -> None:
        if cause in self._refusals:
            self._refusals[cause] += 1
            log(logging.INFO, "refused", cause=cause, **fields)

    def launched(self, kernel: str | None, backend: str, outcome: str) -> None:
        """Over HTTP."""
        self._launches[backend, "http", outcome] += 1
        if is_logged(logging.DEBUG):
            log(logging.DEBUG, "launch", kernel=kernel, backend=backend, outcome=outcome)

    async def measure(self) -> list[Row]:
        sockets = {(): len(self.sockets)}
        return rows(
            lookups=self.lookups, launches=self._launches, refusals=self._refusals, pushes=self.pushes, sockets=sockets
        )


def rows(**metrics: Mapping[Any, float | list[float]]) -> list[Row]:
    """Each by its one label, or by a tuple of them."""
    return [
        (name, (labels,) if isinstance(labels, str) else labels, value if isinstance(value, list) else [value])
        for name, values in metrics.items()
        for labels, value in values.items()
    ]
