"""The client's side of HTTP: one URL and its token; redirects, retries, and answers turned into errors."""

import contextlib
import http.client
import json
import os
import random
import socket
import ssl
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import NamedTuple
from urllib.parse import urljoin

from kerndex.formats.errors import ArgumentMismatch, Corrupt, Error, NotFound, Unauthorized, Unreachable
from kerndex.registry.remote.routes import Address, Route, check_token

TIMEOUT = 60.0
MAX_ANSWER = 64 << 20
WAITS = (0.1, 0.2, 0.4, 0.8)
"""Seconds before each further try, give or take a quarter, so that a fleet does not come back as one."""
_PATIENCE = 30.0
"""No try starts later than this after the first."""
_MAX_REDIRECTS = 10
_MAX_PROBLEM = 1 << 16
_PASSING = (408, 429, 500, 502, 503, 504)
_REDIRECTS = (301, 302, 303, 307, 308)


class Request(NamedTuple):
    address: Address
    headers: Mapping[str, str]
    body: Callable[[], bytes | Iterable[bytes]] | None = None
    """Makes it a POST. Every request here is safe to repeat, so this may be asked more than once."""
    expected: Collection[int] = (200,)
    most: int = MAX_ANSWER
    timeout: float = TIMEOUT


class Reply(NamedTuple):
    status: int
    reason: str
    headers: http.client.HTTPMessage
    body: bytes
    address: Address
    """Where redirects ended."""
    socket: socket.socket | None
    """After a 101."""


class Endpoint:
    def __init__(self, url: str, token: str | None, variable: str = "KERNDEX_TOKEN", is_shy: bool = False) -> None:
        """A shy one keeps the token of `variable` to itself until it is asked for one."""
        self.address = Address.parse(url)
        self.url = str(self.address).rstrip("/")
        self._is_shy = is_shy and not token and not self.address.credentials
        token = token or ("" if self.address.credentials else os.environ.get(variable, "").strip())
        check_token(token, "a token")
        self._authorization = f"Bearer {token}" if token else self.address.credentials
        self._tls = cache(ssl.create_default_context)
        self._idle: dict[tuple[object, ...], list[Route]] = defaultdict(list)
        """By process, since a forked child must not share its parent's, and by origin."""
        weakref.finalize(self, _close, self._idle)

    def at(self, path: str) -> Address:
        """A server's route."""
        path, _, query = path.partition("?")
        return self.address._replace(path=self.address.path.rstrip("/") + path, query=query)

    def ask(self, request: Request, waits: Iterable[float] = WAITS) -> Reply:
        """An expected answer. What may pass is tried again after each of `waits`."""
        give_up, pauses = time.monotonic() + _PATIENCE, iter(waits)
        while True:
            try:
                reply = self._follow(request)
            except _Passing as passing:
                error, asked = passing.error, 0
            else:
                if reply.status in request.expected:
                    return reply
                error, asked = self._refusal(request, reply), _number(reply.headers.get("Retry-After", ""))
                if reply.status not in _PASSING or isinstance(error, Corrupt):
                    raise error
            pause = next(pauses, None)
            if pause is None or time.monotonic() + max(pause, asked) > give_up:
                raise error
            time.sleep(max(pause * random.uniform(0.75, 1.25), asked))

    def _follow(self, request: Request) -> Reply:
        for _ in range(_MAX_REDIRECTS + 1):
            is_ours = self.address.shares_secrets_with(request.address) and bool(self._authorization)
            has_token = is_ours and not self._is_shy
            reply = self._exchange(request, {"Authorization": self._authorization} if has_token else {})
            if reply.status == 401 and is_ours and not has_token:
                self._is_shy = False
                continue
            if reply.status not in _REDIRECTS or not (location := reply.headers.get("Location")):
                return reply
            try:
                address = Address.parse(urljoin(str(request.address), location), is_typed=False)
            except (ArgumentMismatch, ValueError):
                raise Unreachable(f"{self.url} redirects to what is not an HTTP URL") from None
            if (request.address.scheme, address.scheme) == ("https", "http"):
                raise Unreachable(f"{self.url} redirects to {address}, which has no TLS")
            request = request._replace(address=address)
        raise Unreachable(f"{self.url} redirects more than {_MAX_REDIRECTS} times")

    def _exchange(self, request: Request, authorization: Mapping[str, str]) -> Reply:
        address, is_upgrade = request.address, 101 in request.expected
        idle, route = self._idle[os.getpid(), *address[:3]], None
        with contextlib.suppress(IndexError):
            route = None if is_upgrade else idle.pop()
        was_idle, route = bool(route), route or Route(address, self._tls, is_upgrade)
        connection, response = route.connection, None
        try:
            if not connection.sock:
                connection.connect()
            connection.sock.settimeout(request.timeout)
            method, body = ("POST", request.body()) if request.body else ("GET", None)
            headers = {"User-Agent": "kerndex", **route.headers, **authorization, **request.headers}
            connection.request(method, route.prefix + address.target, body, headers)
            response = connection.getresponse()
            content = self._content(response, request)
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError | ValueError | http.client.HTTPException):
                raise
            if was_idle and response is None and not isinstance(error, TimeoutError):
                return self._exchange(request, authorization)  # Servers close idle connections without notice.
            failure = Unreachable(f"cannot reach {self.url}{route.via}: {str(error) or type(error).__name__}")
            is_lasting = (
                isinstance(error, ssl.SSLCertVerificationError) or getattr(error, "errno", 0) == socket.EAI_NONAME
            )
            raise failure if is_lasting else _Passing(failure) from None
        sock = None
        if response.status == 101:
            sock, connection.sock = connection.sock, None
        elif response.isclosed() and not is_upgrade:
            idle.append(route)
        else:
            connection.close()
        response.close()
        return Reply(response.status, response.reason, response.headers, content, address, sock)

    def _content(self, response: http.client.HTTPResponse, request: Request) -> bytes:
        """Never more than was asked for: a host that ignores Range would send gigabytes."""
        if response.status not in request.expected:
            return response.read(_MAX_PROBLEM)
        if (response.length or 0) > request.most or len(content := response.read(request.most + 1)) > request.most:
            raise Corrupt(f"{self.url} sends more than the {request.most} bytes that were expected")
        if response.length:
            raise ConnectionResetError("the answer was cut short")
        return content

    def _refusal(self, request: Request, reply: Reply) -> Error:
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            return Error.from_problem(json.loads(reply.body))
        is_elsewhere = not self.address.shares_secrets_with(reply.address)
        onward = f" leads to {reply.address._replace(path='')}, which" * is_elsewhere
        answered = (
            f"{'the proxy for ' * (reply.status == 407)}{self.url}{onward} answered {reply.status} {reply.reason}"
        )
        if reply.status in (401, 403):
            was_kept = bool(self._authorization) and (is_elsewhere or self._is_shy)
            return Unauthorized(answered + ", and was not sent the token" * was_kept)
        if reply.status in _PASSING or reply.status in (407, 413):
            return Unreachable(answered)
        if "Range" not in request.headers:
            return Unreachable(f"{answered}, and not as a kerndex server does; a static file's URL ends in .kdx")
        if reply.status == 200:
            cause = "is empty" if not reply.body else "is on a host that ignores Range requests, or compresses it"
            return Unreachable(f"{self.url} {cause}")
        return NotFound(answered) if reply.status in (404, 410) else Unreachable(answered)


class _Passing(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


def _number(text: str) -> int:
    return int(text[:9]) if text.isascii() and text.isdigit() else 0


def _close(idle: Mapping[tuple[object, ...], list[Route]]) -> None:
    for route in (route for routes in idle.values() for route in routes):
        route.connection.close()
