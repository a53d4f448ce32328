"""The client's side of HTTP: one server's address and token, and its answers turned into errors."""

import http.client
import json
import os
import threading
from collections.abc import Mapping
from urllib.parse import urlsplit

from kerndex.formats.errors import ArgumentMismatch, Error, Unreachable

TIMEOUT = 60.0


class Endpoint:
    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            self._parts = urlsplit(url)
            self._port = self._parts.port
        except ValueError as error:
            raise ArgumentMismatch(f"{url!r} is not a URL: {error}") from None
        if self._parts.scheme not in ("http", "https") or not self._parts.hostname:
            raise ArgumentMismatch(f"{url!r} is not a server's URL, such as http://127.0.0.1:8470")
        self.url = url
        token = token or os.environ.get("KERNDEX_TOKEN", "").strip()
        if token and not (token.isascii() and token.isprintable()):
            raise ArgumentMismatch("a token must be printable ASCII")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._kept: dict[int, http.client.HTTPConnection] = {}
        """An idle connection, by process: a forked child must not share its parent's."""
        self._lock = threading.Lock()

    def get(self, path: str) -> bytes:
        """The body of a successful answer, as msgpack where the server has a choice."""
        with self._lock:
            kept = self._kept.pop(os.getpid(), None)
        try:
            connection, _, body = self.request(path, {"Accept": "application/msgpack"}, 200, kept)
        except Unreachable:
            if kept is None:
                raise
            return self.get(path)  # Servers close idle connections without notice.
        with self._lock:
            if self._kept.setdefault(os.getpid(), connection) is not connection:
                connection.close()
        return body

    def request(
        self,
        path: str,
        headers: Mapping[str, str],
        expected: int,
        connection: http.client.HTTPConnection | None = None,
    ) -> tuple[http.client.HTTPConnection, http.client.HTTPResponse, bytes]:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        try:
            connection = connection or kind(self._parts.hostname or "", self._port, timeout=TIMEOUT)
            connection.request("GET", self._parts.path.rstrip("/") + path, headers={**self._headers, **headers})
            response = connection.getresponse()
            body = response.read()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            if connection:
                connection.close()
            raise Unreachable(f"cannot reach {self.url}: {error}") from None
        if response.status == expected:
            return connection, response, body
        connection.close()
        try:
            raise Error.from_problem(json.loads(body))
        except (ValueError, KeyError, TypeError):
            raise Unreachable(
                f"{self.url} answered {response.status} {response.reason}, and not as a kerndex server does"
            ) from None

    def close(self) -> None:
        with self._lock:
            while self._kept:
                self._kept.popitem()[1].close()
