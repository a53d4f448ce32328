"""Starts a server."""

import contextlib
import logging
import os
import resource
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kerndex.formats.errors import ArgumentMismatch, Unauthorized, Unavailable
from kerndex.registry.remote.routes import bracketed, family_of, is_loopback
from kerndex.service.budget import Budget
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.office.keeper import Keeper
from kerndex.service.posts import Site
from kerndex.service.settings import Limits, Settings, tokens
from kerndex.service.supervision.supervisor import Supervisor, machine_backends
from kerndex.service.tally import Tally

_PER_WORKER = 8
"""File descriptors."""


def serve(path: Path, host: str, port: int, settings: Settings, announce: Callable[[str, int], None]) -> None:
    """Run until SIGINT or SIGTERM. `announce` gets the URL and the number of keys once requests can queue."""
    token, publish_token = tokens()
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
    if settings.is_direct and settings.ray is None:
        raise ArgumentMismatch("--ray-direct goes with --ray")
    settings = _within_descriptors(settings)
    keeper = Keeper(path, settings.trusted, is_shared=settings.processes > 1)
    listeners, holdings = _listen(host, port, settings.processes), keeper.holdings
    site = _site(holdings, settings)
    url = f"http://{bracketed(host)}:{listeners[0].getsockname()[1]}"
    announce(url, keys := holdings.count_keys())
    facts = {
        "url": url,
        "registry": path,
        "keys": keys,
        "needs_token": bool(token),
        "takes_pushes": bool(publish_token),
        "trusted_keys": len(settings.trusted),
        "confined": settings.confined,
        "processes": settings.processes,
        "ray": settings.ray,
    }
    log(logging.INFO, "started", **facts, limits=settings.limits.model_dump())

    _run(listeners, keeper, site, settings.limits)
    log(logging.INFO, "stopped")


def _site(holdings: Holdings, settings: Settings) -> Site:
    if settings.ray is None:
        return Supervisor(holdings, settings, machine_backends())
    from kerndex.service.cluster.joining import join

    return join(settings.ray, holdings, settings)


def _run(listeners: list[socket.socket], keeper: Keeper, site: Site, limits: Limits) -> None:
    """These imports are most of the start-up, so they come now, while the first workers start too."""
    if len(listeners) > 1:
        from kerndex.service.office.branches import lead

        lead(listeners, keeper, site, limits)
        return
    from kerndex.service.office.head import HeadOffice
    from kerndex.service.web import lifetime

    tally, budget = Tally(), Budget(limits.buffered)
    lifetime.run(listeners[0], keeper.holdings, HeadOffice(keeper, site, limits, tally, budget), limits, tally, budget)


def _within_descriptors(settings: Settings) -> Settings:
    """Take as many as the system allows, and let no more sockets in than leaves some for the workers."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    most, limits = resource.getrlimit(resource.RLIMIT_NOFILE)[0], settings.limits
    room = max(most - _PER_WORKER * (2 * limits.connections + (settings.workers or os.cpu_count() or 1)), most // 4)
    return settings._replace(limits=limits.model_copy(update={"sockets": min(limits.sockets, room)}))


def _listen(host: str, port: int, count: int) -> list[socket.socket]:
    """Linux shares new connections evenly among the listeners on one port."""
    create = partial(socket.create_server, family=family_of(host), backlog=2048)
    try:
        # Alone at first, or else a second server would share the port of the first without a word.
        listeners = [create((host, port))]
        if count > 1:
            with listeners[0] as probe:
                port = probe.getsockname()[1]
            listeners = [create((host, port), reuse_port=True) for _ in range(count)]
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {host} port {port}: {error.strerror.partition(' (')[0] if error.strerror else error}"
        ) from None
    for listener in listeners:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listeners
