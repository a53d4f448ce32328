"""One of several HTTP processes. It answers look-ups itself, and passes the rest on to the head office."""

import asyncio
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import msgpack

from kerndex.formats.errors import Overloaded
from kerndex.launch.processes import end_with_parent
from kerndex.registry.files import Draft
from kerndex.registry.layers import Layers
from kerndex.registry.reader import Reader
from kerndex.service.budget import Budget
from kerndex.service.holdings import Holdings
from kerndex.service.logs import logging_to_stderr
from kerndex.service.office.board import Board
from kerndex.service.peer import Peer
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import lifetime


class _Following(Holdings):
    """All processes change to a new registry at the same moment, so no client sees it and then the old one."""

    def __init__(self, path: Path, trusted: frozenset[str], board: Board) -> None:
        super().__init__(path, trusted)
        self._current = board.generation
        self._next: dict[int, Layers] = {}
        self._readers: dict[int, Reader] = {}

    def catch_up(self) -> None:
        if (generation := self._current[0]) != self.generation and generation in self._next:
            self.serve(self._next.pop(generation), generation)

    async def commit(self) -> None:
        self.catch_up()

    async def prepare(self, generation: int, base: str, former: str | None, files: list[Any]) -> None:
        self.catch_up()
        earlier, self._readers = self._readers, {}

        def mapped(path: str) -> Reader:
            with open(path, "rb") as file:
                inode = os.fstat(file.fileno()).st_ino
                return self._readers.setdefault(inode, earlier.get(inode) or Reader(file, str(self.path)))

        pushed = await self.aside(self.segments.read, [(*each,) for each in files])
        self._next = {generation: Layers(mapped(base), pushed, mapped(former) if former else None)}


class _BranchOffice:
    def __init__(self, holdings: _Following, tally: Tally, calls: socket.socket, door: socket.socket) -> None:
        verbs = {"prepare": holdings.prepare, "commit": holdings.commit, "measure": tally.measure}
        self._head, self._calls, self._door = Peer("the server's first process", verbs), calls, door
        door.setblocking(False)

    async def launch(self, backend: str, deadline: float, request: list[Any], body: bytes | memoryview) -> bytes:
        return cast(bytes, await self._head.call("launch", backend, deadline, request, body))

    def connect(self, client: socket.socket, backend: str, deadline: float, key: bytes) -> None:
        try:
            socket.send_fds(self._door, [msgpack.packb([backend, deadline, key])], [client.fileno()])
        except OSError:
            raise Overloaded("connections come quicker than the server can take them") from None
        client.close()

    async def publish(self, draft: Draft, rebuilt: bool) -> dict[str, int]:
        return cast(dict[str, int], await self._head.call("publish", draft.reference, rebuilt))

    async def refusal(self) -> str | None:
        return cast(str | None, await self._head.call("refusal"))

    async def workers(self) -> dict[str, Any]:
        return cast(dict[str, Any], await self._head.call("workers"))

    async def readiness(self) -> dict[str, str]:
        return cast(dict[str, str], await self._head.call("readiness"))

    async def metrics(self) -> bytes:
        return cast(bytes, await self._head.call("metrics"))

    async def start(self) -> None:
        await self._head.open(self._calls)
        self._head.ended.add_done_callback(lambda ended: ended.cancelled() or os._exit(1))
        await self._head.call("join")

    async def stop(self, requests: asyncio.Future[Any], is_forced: Callable[[], bool]) -> None:
        await requests


def main(terms: dict[str, Any], listener_fd: int, calls_fd: int, door_fd: int, board_fd: int) -> None:
    end_with_parent()
    listener, calls, door = (socket.socket(fileno=each) for each in (listener_fd, calls_fd, door_fd))
    limits, board, tally = Limits(**terms["limits"]), Board(terms["processes"], board_fd), Tally()
    holdings = _Following(Path(terms["path"]), frozenset(terms["trusted"]), board)
    budget = Budget(limits.buffered, board.buffered, terms["place"])
    with logging_to_stderr(terms["level"]):
        lifetime.run(listener, holdings, _BranchOffice(holdings, tally, calls, door), limits, tally, budget)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), *map(int, sys.argv[2:]))
