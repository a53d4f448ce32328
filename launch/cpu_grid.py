"""Runs the blocks of a "grid" or "range" entry: on the calling thread if they are quick, over all cores if not."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from kerndex.formats.geometry import Geometry
from kerndex.launch.helpers import share_out

_GRID = struct.Struct("<3I3IQQ")
"""kdx_grid, in kerndex.h."""
_WORTH_A_THREAD = 150e-6
"""Seconds of work. Waking a thread and waiting for it takes about a third of this."""
_RANGES_PER_THREAD = 4


Span = Callable[[int, int], tuple[Any, ...]]
"""The last parameters of a call that runs the blocks from the first up to the second."""


def grid_span(geometry: Geometry) -> Span:
    extents = (*geometry.grid, *geometry.block)
    return lambda first, last: (_GRID.pack(*extents, first, last),)


def range_span(geometry: Geometry, count: int) -> Span:
    def span(first: int, last: int) -> tuple[Any, ...]:
        start, end = (min(block * geometry.block[0], max(count, 0)) for block in (first, last))
        return (*map(ctypes.c_int64.from_param, (start, end - start, count)),)

    return span


class GridRunner:
    """A grid's size says little about its cost, so each launch is timed, and the next one split by that."""

    def __init__(self, geometry: Geometry, span: Span, units: int) -> None:
        self._blocks, self._span, self._units = math.prod(geometry.grid), span, units
        self._most_threads = min(units, self._blocks)
        self._whole = span(0, self._blocks)
        self._seconds = math.inf

    def run(self, entry: Callable[..., object], values: Sequence[Any]) -> None:
        if self._most_threads == 1:
            entry(*values, *self._whole)
            return
        if self._seconds < 2 * _WORTH_A_THREAD:
            started = perf_counter()
            entry(*values, *self._whole)
            self._seconds = perf_counter() - started
            return
        first = 0
        if self._seconds == math.inf:
            first = max(1, self._blocks // (8 * self._units))
            self._seconds = self._timed(entry, values, 0, first) * self._blocks / first
        self._seconds = self._split(entry, values, first) * self._blocks / (self._blocks - first)

    def _split(self, entry: Callable[..., object], values: Sequence[Any], first: int) -> float:
        """Run the blocks from `first`. Returns the seconds of work, over all threads."""
        threads = min(self._most_threads, self._blocks - first, int(self._seconds / _WORTH_A_THREAD))
        if threads < 2:
            return self._timed(entry, values, first, self._blocks)
        step = -(-(self._blocks - first) // (threads * _RANGES_PER_THREAD))

        def work(start: int) -> float:
            return self._timed(entry, values, start, min(start + step, self._blocks))

        return sum(share_out(work, range(first, self._blocks, step), threads))

    def _timed(self, entry: Callable[..., object], values: Sequence[Any], first: int, last: int) -> float:
        started = perf_counter()
        entry(*values, *self._span(first, last))
        return perf_counter() - started
