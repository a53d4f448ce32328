"""GET /v1/connect: checks the request, and takes its socket away from uvicorn."""

import asyncio
import contextlib
import os
import socket
from typing import Any, cast
from urllib.parse import parse_qsl

import httptools

from kerndex.formats.deadlines import DEFAULT_DEADLINE, check_deadline
from kerndex.formats.errors import ArgumentMismatch, Error, NotFound
from kerndex.service import wire
from kerndex.service.office.protocol import Office
from kerndex.service.responses import turn_away
from kerndex.service.web.guard import Guard

_MAX_WORD = 100


class Upgrade(asyncio.Protocol):
    """Takes the place of uvicorn's WebSocket protocol. It gets every upgrade, on any path, unseen by the app."""

    def __init__(self, office: Office, guard: Guard, **from_uvicorn: Any) -> None:
        self._office, self._guard = office, guard
        self._url, self._headers = b"", dict[bytes, bytes]()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def data_received(self, data: bytes) -> None:
        """Called once, by uvicorn, with the whole request."""
        with contextlib.suppress(httptools.HttpParserUpgrade, httptools.HttpParserError):
            httptools.HttpRequestParser(self).feed_data(data)
        client = socket.socket(fileno=os.dup(self._transport.get_extra_info("socket").fileno()))
        client.setblocking(False)
        self._transport.abort()
        try:
            self._office.connect(client, *self._read_request())
        except Error as error:
            with client:
                turn_away(client, error)

    def _read_request(self) -> tuple[str, float, bytes]:
        path, _, query = self._url.decode("latin-1").partition("?")
        if refusal := self._guard.refusal(path, self._headers):
            raise refusal
        if path != "/v1/connect":
            raise NotFound("only /v1/connect upgrades")
        offered = [name.strip() for name in self._headers.get(b"sec-websocket-protocol", b"").split(b",")]
        key = self._headers.get(b"sec-websocket-key", b"")
        if wire.PROTOCOL.encode() not in offered or not 0 < len(key) <= _MAX_WORD:
            raise ArgumentMismatch(f"the upgrade needs a Sec-WebSocket-Key, and the protocol {wire.PROTOCOL}")
        options = dict(parse_qsl(query))
        deadline = check_deadline(options.get("deadline", DEFAULT_DEADLINE))
        return options.get("backend", "")[:_MAX_WORD], deadline, key
