"""Threads that help the caller with one job, and are done with it when the caller is."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="kerndex")


os.register_at_fork(after_in_child=_pool.cache_clear)


def share_out(work: Callable[[Piece], Result], pieces: Sequence[Piece], threads: int) -> list[Result]:
    """Do every piece, on this thread and up to `threads - 1` others. Results come in no set order."""
    left = iter(list(pieces))

    def take_pieces() -> list[Result]:
        return [work(piece) for piece in left]

    helpers = [_pool().submit(take_pieces) for _ in range(threads - 1)]
    try:
        results = take_pieces()
    finally:
        # Even after Ctrl-C, no thread may be left writing to arrays that the caller will drop.
        list(left)
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    return results + [result for helper in started for result in helper.result()]
