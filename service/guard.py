"""Who may come in. Plain requests and upgrades pass the same check."""

import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from urllib.parse import urlsplit

from kerndex.formats.errors import Unauthorized
from kerndex.service.tally import Tally

_OPEN_PATHS = ("/healthz", "/readyz")
_REFUSALS = {
    "token": "this server needs its token: set KERNDEX_TOKEN, or send Authorization: Bearer",
    "host": "without a token, this server answers only to localhost and loopback addresses",
    "origin": "without a token, this server does not answer other sites' pages",
}


class Guard:
    def __init__(self, token: str | None, tally: Tally) -> None:
        # Digests are compared, so that the time shows neither the token's bytes nor its length.
        self._digest, self._tally = sha256(token.encode()).digest() if token else None, tally

    def refusal(self, path: str, headers: Mapping[bytes, bytes]) -> Unauthorized | None:
        if not (cause := self._objection(path, headers)):
            return None
        self._tally.refused(cause)
        return Unauthorized(_REFUSALS[cause])

    def _objection(self, path: str, headers: Mapping[bytes, bytes]) -> str | None:
        if self._digest:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            is_right = hmac.compare_digest(sha256(given.strip()).digest(), self._digest) and scheme.lower() == b"bearer"
            return None if is_right or path in _OPEN_PATHS else "token"
        # Without a token the server is on loopback, where a web page in the user's browser could still reach
        # it: under a name that it has pointed here, from its own origin, or as an image or a script, which name none.
        host = headers.get(b"host", b"localhost")
        if not _names_this_machine(host):
            return "host"
        if b"origin" in headers and headers[b"origin"].partition(b"://")[2] != host:
            return "origin"
        is_foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        return "origin" if is_foreign and headers.get(b"sec-fetch-dest") != b"document" else None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _names_this_machine(host: bytes) -> bool:
    try:
        return b"@" not in host and is_loopback(urlsplit(f"//{host.decode('latin-1')}").hostname or "")
    except ValueError:
        return False
