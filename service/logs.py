"""The server's log: a JSON object a line, on stderr. No header, query or argument of a request is ever in it."""

import contextlib
import json
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from time import monotonic
from typing import TYPE_CHECKING, Any

from kerndex.formats.errors import Corrupt, Error

if TYPE_CHECKING:
    import asyncio

_LINES_PER_SECOND = 200
"""For each event, so that neither a stranger nor a kernel can fill a disk at speed."""
_BACKLOG = 10_000

_logger = logging.getLogger("kerndex")
is_logged = _logger.isEnabledFor


def log(level: int, event: str, **fields: Any) -> None:
    _logger.log(level, event, extra={"fields": fields})


def current_level() -> str:
    return str(logging.getLevelName(_logger.getEffectiveLevel()))


def note_damage(error: Error) -> None:
    """Its client is told too, but only the operator can mend it."""
    if isinstance(error, Corrupt) and error.status == Corrupt.status and not error.is_remote:
        log(logging.ERROR, "registry_damaged", cause=str(error))


class _Handler(logging.Handler):
    """Writes from a thread, and drops lines sooner than wait: a full pipe must not stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[bytes | None] = queue.Queue(_BACKLOG)
        self._second, self._counts, self._dropped = 0, dict[str, int](), 0

    def emit(self, record: logging.LogRecord) -> None:
        event, fields = _event(self, record)
        if self._second != (second := int(monotonic())):
            self._second, self._counts = second, {}
        self._counts[event] = self._counts.get(event, 0) + 1
        if self.lines.full() or (self._counts[event] > _LINES_PER_SECOND and record.levelno > logging.DEBUG):
            self._dropped += 1
            return
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": event,
            **fields,
            **({"lines_dropped": self._dropped} if self._dropped else {}),
        }
        self._dropped = 0
        self.lines.put_nowait(json.dumps(line, default=str).encode() + b"\n")

    def write_all(self) -> None:
        while line := self.lines.get():
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(2, line) :]


@contextlib.contextmanager
def logging_to_stderr(level: str) -> Iterator[None]:
    handler = _Handler()
    logging.getLogger().addHandler(handler)
    _logger.setLevel(level.upper())
    writer = threading.Thread(target=handler.write_all, daemon=True)
    writer.start()
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with contextlib.suppress(queue.Full):
            handler.lines.put_nowait(None)
        writer.join(1)


@contextlib.contextmanager
def forwarding(level: str, send: Callable[[int, str, dict[str, Any]], None]) -> Iterator[None]:
    """On a cluster's node, whose events go to the server's log."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(record.levelno, *_event(self, record))

    _logger.addHandler(handler := Forwarder())
    _logger.setLevel(level)
    try:
        yield
    finally:
        _logger.removeHandler(handler)


def _event(handler: logging.Handler, record: logging.LogRecord) -> tuple[str, dict[str, Any]]:
    fields = getattr(record, "fields", None)
    return (record.name, {"message": handler.format(record)}) if fields is None else (str(record.msg), fields)


def report_failure(task: "asyncio.Future[Any]") -> None:
    """A callback for a task that is kept and never awaited, whose failure would otherwise go unseen."""
    if not task.cancelled() and (error := task.exception()):
        _logger.error("a task has failed", exc_info=error)
