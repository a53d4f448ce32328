"""Starts a server."""

import contextlib
import logging
import os
import resource
import socket
from collections.abc import Callable
from pathlib import Path

from kerndex.formats.errors import ArgumentMismatch, Unauthorized, Unavailable
from kerndex.registry.remote.routes import is_loopback
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.settings import Settings
from kerndex.service.supervisor import Supervisor

_PER_WORKER = 8
"""File descriptors."""


def serve(path: Path, host: str, port: int, settings: Settings, announce: Callable[[str, int], None]) -> None:
    """Run until SIGINT or SIGTERM. `announce` gets the URL and the number of keys once requests can queue."""
    token, publish_token = map(_token, ("KERNDEX_TOKEN", "KERNDEX_PUBLISH_TOKEN"))
    if not token and not is_loopback(host):
        raise Unauthorized(f"anyone who can reach {host} could run kernels here: set KERNDEX_TOKEN first")
    if not token and "KERNDEX_TOKEN" in os.environ:
        raise Unauthorized("KERNDEX_TOKEN is set but empty, which would let anyone in: give it a value, or unset it")
    if token and token == publish_token:
        raise ArgumentMismatch(
            "KERNDEX_PUBLISH_TOKEN is the same as KERNDEX_TOKEN, so whoever may launch could publish"
        )
    if any(name.startswith("KERNDEX_") for name in settings.passed):
        raise ArgumentMismatch("kerndex's own variables are never passed to workers")
    settings = _within_descriptors(settings)
    holdings = Holdings(path, settings.trusted)
    listener = _listen(host, port)
    supervisor = Supervisor(holdings, settings)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    announce(url, keys := holdings.count_keys())
    facts = {
        "url": url,
        "registry": path,
        "keys": keys,
        "needs_token": bool(token),
        "takes_pushes": bool(publish_token),
        "trusted_keys": len(settings.trusted),
        "confined": settings.confined,
    }
    log(logging.INFO, "started", **facts, limits=settings.limits.model_dump())

    # This import is most of the start-up, so it comes now, while the first workers start too.
    from kerndex.service.lifetime import run

    run(listener, holdings, supervisor, settings.limits, token, publish_token)
    log(logging.INFO, "stopped")


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ArgumentMismatch(f"{variable} must be printable ASCII")
    return token


def _within_descriptors(settings: Settings) -> Settings:
    """Take as many as the system allows, and let no more sockets in than leaves some for the workers."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    most, limits = resource.getrlimit(resource.RLIMIT_NOFILE)[0], settings.limits
    room = max(most - _PER_WORKER * (2 * limits.connections + (settings.workers or os.cpu_count() or 1)), most // 4)
    return settings._replace(limits=limits.model_copy(update={"sockets": min(limits.sockets, room)}))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {host} port {port}: {error.strerror.partition(' (')[0] if error.strerror else error}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
