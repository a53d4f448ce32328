"""What the dispatcher knows of where workers are: on this machine, or on a cluster's nodes."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from kerndex.formats.errors import Error, Unavailable
from kerndex.formats.keys import split_backend
from kerndex.service.tally import Row


class Post(ABC):
    """The workers of one device."""

    def __init__(self, backend: str, turns: int) -> None:
        self.backend, self.turns = backend, turns
        """`turns` is how many HTTP launches it runs at once."""
        self.kind = split_backend(backend)[0]
        self.has_started = False
        self.failure: Error | None = None
        """Why workers cannot start."""
        self.running = self.connections = self.last_chosen = 0
        """The dispatcher keeps these."""

    @property
    def is_absent(self) -> bool:
        """Whether the machine lacks this backend, rather than has it out of order."""
        return isinstance(self.failure, Unavailable) and not self.has_started

    @property
    def leaving(self) -> int:
        """The connections that have lost their worker, and are only being told so."""
        return 0

    @abstractmethod
    async def launch(self, deadline: float, request: list[Any], waited: float, body: bytes | memoryview) -> bytes: ...

    @abstractmethod
    async def attend(self, client: socket.socket, deadline: float, key: bytes) -> None:
        """Answer an upgrade with that Sec-WebSocket-Key, or raise before answering. Returns when it has ended."""


class Site(Protocol):
    on_change: Callable[[], None]
    """For when posts come, go, fail or recover."""

    def posts(self, kind: str, index: int | None) -> Sequence[Post]:
        """At least one, or it raises why there is none. No index means any device."""

    def backends(self) -> Mapping[str, Sequence[Post]]:
        """By kind, those that the site is expected to have or has had."""

    async def workers(self) -> list[dict[str, Any]]:
        """As /v1/workers has them."""

    async def measure(self) -> list[Row]: ...

    async def keep_watch(self) -> None: ...

    def drain(self) -> None:
        """Let each connection finish what it is doing, and no more."""

    async def close(self) -> None: ...
