"""What the routes may ask of the parts that a server has only once."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from kerndex.registry.files import Draft


class Office(Protocol):
    """As the routes see it, from the same process or from another."""

    def launch(
        self, backend: str, deadline: float, request: list[Any], body: bytes | memoryview
    ) -> Awaitable[bytes]: ...

    def connect(self, client: socket.socket, backend: str, deadline: float, key: bytes) -> None:
        """Take over the socket of an upgrade, which is still to be answered."""

    async def publish(self, draft: Draft, rebuilt: bool) -> dict[str, int]: ...

    async def refusal(self) -> str | None:
        """Why the file on disk is not the one being served."""

    async def workers(self) -> dict[str, Any]: ...

    async def readiness(self) -> dict[str, str]:
        """Raises `overloaded` if it is not ready."""

    async def metrics(self) -> bytes: ...

    async def start(self) -> None: ...

    async def stop(self, requests: asyncio.Future[Any], is_forced: Callable[[], bool]) -> None:
        """Drain. `requests` is done once every HTTP request has been answered."""
