"""Responses as plain values, for the parts of the server that answer without FastAPI."""

import contextlib
import socket
from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

from kerndex.formats.compression import Expansion
from kerndex.formats.errors import Error
from kerndex.formats.media import JSON, PROBLEM
from kerndex.service import bodies
from kerndex.service.logs import note_damage
from kerndex.service.tally import Tally
from kerndex.service.wire import limit_named

PIECE = 1 << 18


class Answer(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes | memoryview | Expansion = b""

    @property
    def work(self) -> int:
        """The bytes that are handled to send its body."""
        return self.body.work if isinstance(self.body, Expansion) else len(self.body)

    def whole(self, more: Sequence[tuple[bytes, bytes]] = ()) -> bytes:
        """As HTTP/1.1 has it, with `more` headers."""
        lines = b"\r\n".join(map(b": ".join, [*self.headers, *more]))
        body = b"".join(self.body.pieces(PIECE)) if isinstance(self.body, Expansion) else self.body
        return b"".join([_STATUS_LINES[self.status], lines, b"\r\n\r\n", body])


_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


def problem(error: Error, *headers: tuple[bytes, bytes]) -> Answer:
    note_damage(error)
    body = bodies.encode(error.to_problem(), JSON)
    advice = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}.get(error.status, [])
    described = [(b"content-type", PROBLEM.encode()), (b"content-length", b"%d" % len(body))]
    return Answer(error.status, [*described, *advice, *headers], body)


def say(client: socket.socket, answer: Answer) -> None:
    """It fits the buffer of a socket that has sent nothing yet. A client that has left is noticed later."""
    with contextlib.suppress(OSError):
        client.send(answer.whole())


def turn_away(client: socket.socket, error: Error, tally: Tally | None = None) -> None:
    if tally:
        tally.refused(limit_named(error))
    say(client, problem(error, (b"connection", b"close")))
