"""Keeps an event loop from sleeping while an answer is about to come, since waking it would take longer."""

import asyncio
from os import sched_yield
from time import perf_counter

from kerndex.service import wire

_LATELY = 16
_SHORT = 3
"""A wait of this many times the polling time would have fitted it, had nobody slept."""


class Vigil:
    """The loop goes on serving meanwhile. Only a lone wait that follows a short one is worth it."""

    def __init__(self) -> None:
        self._waits, self._began, self._was_short, self._is_polling = 0, 0.0, False, False
        self._were_alone = _LATELY

    @property
    def is_quiet(self) -> bool:
        """Whether launches come one at a time."""
        return not self._waits and self._were_alone > _LATELY

    def begin(self) -> None:
        self._waits, self._began = self._waits + 1, perf_counter()
        self._were_alone = self._were_alone + 1 if self._waits == 1 else 0
        if self._was_short and self._were_alone > _LATELY and not self._is_polling:
            self._is_polling = True
            (loop := asyncio.get_running_loop()).call_soon(self._poll, loop)

    def end(self) -> None:
        self._waits -= 1
        self._was_short = not self._waits and perf_counter() - self._began < _SHORT * wire.POLL_SECONDS

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_polling = self._waits == 1 and perf_counter() - self._began < wire.POLL_SECONDS
        if self._is_polling:
            sched_yield()
            loop.call_soon(self._poll, loop)
