"""Who may come in. Plain requests and upgrades pass the same check."""

import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from kerndex.formats.errors import Unauthorized

_OPEN_PATHS = ("/healthz", "/readyz")


class Guard:
    def __init__(self, token: str | None) -> None:
        self._token = token.encode() if token else None

    def check(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        if self._token:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if (
                not (scheme.lower() == b"bearer" and hmac.compare_digest(given, self._token))
                and path not in _OPEN_PATHS
            ):
                raise Unauthorized("this server needs its token: set KERNDEX_TOKEN, or send Authorization: Bearer")
            return
        # Without a token the server is on loopback, where a web page in the user's browser could still reach
        # it: from its own origin, or under a name that it has pointed here.
        host = headers.get(b"host", b"localhost")
        if not _names_this_machine(host):
            raise Unauthorized("without a token, this server answers only to localhost and loopback addresses")
        if b"origin" in headers and headers[b"origin"].partition(b"://")[2] != host:
            raise Unauthorized("without a token, this server does not answer other sites' pages")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _names_this_machine(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode('latin-1')}").hostname or "")
    except ValueError:
        return False
