"""The seconds that a launch may take, where it can be stopped."""

import math
from typing import Any

from kerndex.formats.errors import ArgumentMismatch

DEFAULT_DEADLINE = 30.0
MAX_DEADLINE = 86_400.0


def check_deadline(deadline: Any) -> float:
    try:
        seconds = float(deadline)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 < seconds <= MAX_DEADLINE:
        raise ArgumentMismatch(
            f"deadline is {deadline!r:.40}, but must be seconds, above 0 and up to {MAX_DEADLINE:.0f}"
        )
    return seconds
