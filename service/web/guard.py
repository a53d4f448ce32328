"""Who may come in. Plain requests and upgrades pass the same check."""

import hmac
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256
from urllib.parse import urlsplit

from kerndex.formats.errors import Unauthorized
from kerndex.registry.remote.routes import is_loopback
from kerndex.service.settings import tokens
from kerndex.service.tally import Tally

_OPEN_PATHS = ("/healthz", "/readyz", "/")
"""The catalogue's page holds no data. It asks for the token."""
_REFUSALS = {
    "token": "this server needs its token: set KERNDEX_TOKEN, or send Authorization: Bearer",
    "publish": "the publish token is missing or wrong: KERNDEX_PUBLISH_TOKEN must be the same as the server's",
    "host": "without a token, this server answers only to localhost and loopback addresses",
    "origin": "without a token, this server does not answer other sites' pages",
}
_OFF = "publishing is off: this server was started with no value in KERNDEX_PUBLISH_TOKEN"


class Guard:
    def __init__(self, tally: Tally) -> None:
        token, publish_token = tokens()
        self.needs_token = bool(token)
        # Digests are compared, so that the time shows neither a token's bytes nor its length.
        self._digest, self._publishers = (sha256(t.encode()).digest() if t else b"" for t in (token, publish_token))
        self._tally = tally

    def refusal(self, path: str, headers: Mapping[bytes, bytes]) -> Unauthorized | None:
        if not (cause := self._objection(path, headers)):
            return None
        self._tally.refused(cause)
        return Unauthorized(_OFF if cause == "publish" and not self._publishers else _REFUSALS[cause])

    def _objection(self, path: str, headers: Mapping[bytes, bytes]) -> str | None:
        if path.startswith("/v1/push"):
            return None if self._publishers and _has_token(headers, self._publishers) else "publish"
        if self._digest:
            return None if _has_token(headers, self._digest) or path in _OPEN_PATHS else "token"
        # Without a token the server is on loopback, where a web page in the user's browser could still reach
        # it: under a name that it has pointed here, from its own origin, or as an image or a script, which name none.
        host = headers.get(b"host", b"localhost")
        if not _names_this_machine(host):
            return "host"
        if b"origin" in headers and headers[b"origin"].partition(b"://")[2] != host:
            return "origin"
        is_foreign = headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site")
        return "origin" if is_foreign and headers.get(b"sec-fetch-dest") != b"document" else None


def _has_token(headers: Mapping[bytes, bytes], digest: bytes) -> bool:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    return hmac.compare_digest(sha256(given.strip()).digest(), digest) and scheme.lower() == b"bearer"


@lru_cache(maxsize=64)
def _names_this_machine(host: bytes) -> bool:
    try:
        return b"@" not in host and is_loopback(urlsplit(f"//{host.decode('latin-1')}").hostname or "")
    except ValueError:
        return False
