"""Where a URL leads, and the way there: direct, or through the proxy that the environment names."""

import base64
import http.client
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from kerndex.formats.errors import ArgumentMismatch, about

_PORTS = {"http": 80, "https": 443}
_CONNECT_SECONDS = 10.0


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str
    query: str
    credentials: str
    """From `user:password@`, as the value of an Authorization header."""

    @classmethod
    def parse(cls, url: str, is_typed: bool = True) -> "Address":
        """Only what follows the last @ is ever shown, since a password that is not escaped can end up anywhere."""
        shown, cause = url.rpartition("@")[2].partition("?")[0], "expected one such as http://127.0.0.1:8470"
        try:
            parts = urlsplit(url.strip())
            if is_typed and url.count("@") > parts.netloc.count("@") and ":" in parts.netloc:
                cause = "a password needs percent-encoding, such as %2F for /, and an @ after the host is written %40"
                raise ValueError
            if parts.scheme not in _PORTS or not parts.hostname:
                raise ValueError
            host, port = parts.hostname.encode("idna").decode(), parts.port or _PORTS[parts.scheme]
            path, query = (quote(part, safe="/%:@!$&'()*+,;=?[]") for part in (parts.path, parts.query))
            secret = unquote(f"{parts.username}:{parts.password or ''}").encode() if parts.username else b""
        except ValueError:
            raise ArgumentMismatch(f"{shown!r:.200} is not an HTTP URL: {cause}") from None
        return cls(parts.scheme, host, port, path, query, f"Basic {base64.b64encode(secret).decode()}" * bool(secret))

    @property
    def authority(self) -> str:
        host = bracketed(self.host)
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def target(self) -> str:
        return f"{self.path or '/'}{'?' * bool(self.query)}{self.query}"

    @property
    def is_file(self) -> bool:
        """Whether it is a registry on a static host, and not a server."""
        return self.path.lower().endswith(".kdx")

    def shares_secrets_with(self, other: "Address") -> bool:
        """Another port may be another user's. Only the step up from plain HTTP to TLS stays with the same owner."""
        is_step_up = (self[:3], other[:3]) == (("http", self.host, 80), ("https", self.host, 443))
        return self[:3] == other[:3] or is_step_up

    def __str__(self) -> str:
        """Without the credentials and the query, either of which may be a secret."""
        return f"{self.scheme}://{self.authority}{self.path}"


class Route:
    """One connection to one origin."""

    def __init__(self, address: Address, tls: Callable[[], ssl.SSLContext], tunnel: bool = False) -> None:
        """Plain HTTP is handed to a proxy request by request, unless `tunnel` is set."""
        proxy = _proxy_for(address)
        self.via = f" through the proxy {proxy}" if proxy else ""
        self.prefix, self.headers = "", {}
        host, port = (proxy or address)[1:3]
        self.connection = (
            http.client.HTTPSConnection(host, port, timeout=_CONNECT_SECONDS, context=tls())
            if address.scheme == "https"
            else http.client.HTTPConnection(host, port, timeout=_CONNECT_SECONDS)
        )
        if proxy:
            headers = {"Proxy-Authorization": proxy.credentials} if proxy.credentials else {}
            if tunnel or address.scheme == "https":
                self.connection.set_tunnel(address.host, address.port, headers)
            else:
                self.prefix, self.headers = f"http://{address.authority}", headers


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _proxy_for(address: Address) -> Address | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    if not (url := proxies.get(address.scheme) or proxies.get("all")) or proxy_bypass(address.authority):
        return None
    if (scheme := url.partition("://")[0].lower() if "://" in url else "http") != "http":
        if is_loopback(address.host):
            return None
        raise ArgumentMismatch(f"the environment names a {scheme:.20}:// proxy, and only http:// ones are supported")
    with about("the proxy of the environment"):
        proxy = Address.parse(url if "://" in url else f"http://{url}")
    # Another machine's loopback is not this one's, and the token would have travelled for nothing.
    return None if is_loopback(address.host) and not is_loopback(proxy.host) else proxy


def check_token(token: object, name: str) -> None:
    if not (isinstance(token, str) and token.isascii() and token.isprintable()):
        raise ArgumentMismatch(f"{name} must be printable ASCII")


def bracketed(host: str) -> str:
    """As a URL has it."""
    return f"[{host}]" if ":" in host else host


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
