"""Starts and runs a server."""

import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

from kerndex.formats.errors import Unauthorized, Unavailable
from kerndex.registry.snapshot import open_snapshot
from kerndex.service.guard import Guard, is_loopback
from kerndex.service.supervisor import Supervisor

_DRAIN_SECONDS = 30


def serve(path: Path, host: str, port: int, workers: int | None, announce: Callable[[str, int], None]) -> None:
    """Run until SIGINT or SIGTERM. `announce` gets the URL and the number of keys once requests can queue."""
    token = os.environ.get("KERNDEX_TOKEN", "").strip()
    if not token and not is_loopback(host):
        raise Unauthorized(f"anyone who can reach {host} could run kernels here: set KERNDEX_TOKEN first")
    source = open_snapshot(path)
    listener = _listen(host, port)
    supervisor = Supervisor(source, workers)
    announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}", source.count)

    # These imports are most of the start-up, so they come now, while the first workers start too.
    import uvicorn

    from kerndex.service.app import create_app
    from kerndex.service.downloads import Downloads
    from kerndex.service.front import Front
    from kerndex.service.shortcut import Shortcut
    from kerndex.service.upgrade import Upgrade

    guard = Guard(token)
    front = Front(create_app(source, supervisor), guard, Downloads(source, private=bool(token)))
    config = uvicorn.Config(
        front,
        loop="uvloop",
        http=cast(Any, partial(Shortcut, front)),
        ws=cast(Any, partial(Upgrade, supervisor, guard)),
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    uvicorn.Server(config).run([listener])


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
