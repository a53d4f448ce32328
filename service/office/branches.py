"""The first process of `serve --processes`: it answers no HTTP itself, and keeps alive the ones that do."""

import asyncio
import contextlib
import json
import logging
import signal
import socket
import subprocess
import sys
from time import monotonic
from typing import cast

import msgpack
import uvloop

from kerndex.formats.errors import Error
from kerndex.launch.processes import explain_exit
from kerndex.registry.files import Draft
from kerndex.registry.layers import Layers
from kerndex.registry.snapshot import Snapshot
from kerndex.service.budget import Budget
from kerndex.service.logs import current_level, log
from kerndex.service.metrics import Ledger
from kerndex.service.office.board import Board
from kerndex.service.office.head import HeadOffice
from kerndex.service.office.keeper import Keeper, storing
from kerndex.service.peer import Peer
from kerndex.service.posts import Site
from kerndex.service.settings import Limits
from kerndex.service.tally import Row, Tally, rows

_PREPARING_SECONDS = 60.0
_RESTART_SECONDS = 1.0
"""The least time between two starts in one place."""
_LAST_WORDS = 3.0


def lead(listeners: list[socket.socket], keeper: Keeper, site: Site, limits: Limits) -> None:
    """A process for each listener, until SIGINT or SIGTERM."""
    uvloop.run(_Branches(listeners, keeper, site, limits).run())


class _Branches:
    def __init__(self, listeners: list[socket.socket], keeper: Keeper, site: Site, limits: Limits) -> None:
        self._listeners, self._keeper, self._limits, self._board = listeners, keeper, limits, Board(len(listeners))
        self._office = HeadOffice(keeper, site, limits, Tally(), Budget(limits.buffered, self._board.buffered))
        self._office.measured.append(self._measure)
        self._processes: dict[Peer, subprocess.Popen[bytes]] = {}
        self._joined: set[Peer] = set()
        self._ledger, self._exits, self._signals = Ledger(), 0, 0
        self._stopping = asyncio.Event()
        keeper.prepare, keeper.holdings.on_change = self._prepare_all, self._commit
        self._commit()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._on_signal, number)
        await self._office.start()
        alive = asyncio.gather(*map(self._keep_alive, range(len(self._listeners))))
        await self._stopping.wait()
        for listener in self._listeners:
            listener.close()
        self._signal_all(signal.SIGTERM)
        loop.call_later(self._limits.drain + _LAST_WORDS, self._signal_all, signal.SIGKILL)
        await self._office.stop(alive, lambda: self._signals > 1)

    def _on_signal(self, number: int) -> None:
        self._signals += number == signal.SIGINT or not self._signals
        self._stopping.set()
        if self._signals > 1:
            self._signal_all(signal.SIGINT)

    def _signal_all(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    async def _keep_alive(self, place: int) -> None:
        """Its listener stays open here, so requests wait for the next process instead of being refused."""
        while not self._stopping.is_set():
            started = monotonic()
            try:
                cause = explain_exit(await self._run_one(place), "it")
            except OSError as error:
                cause = f"it could not start: {error}"
            self._board.buffered[place] = 0
            if not self._stopping.is_set():
                self._exits += 1
                log(logging.ERROR, "process_ended", cause=cause)
                await asyncio.sleep(started + _RESTART_SECONDS - monotonic())

    async def _run_one(self, place: int) -> int:
        office, loop = self._office, asyncio.get_running_loop()
        verbs = {name: getattr(office, name) for name in ("launch", "refusal", "workers", "readiness", "metrics")}
        started = loop.create_future()
        peer: Peer = Peer(
            "an HTTP process", verbs | {"publish": self._publish, "join": lambda: self._join(peer, started)}
        )
        (calls, their_calls), (door, their_door) = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with door:
            with their_calls, their_door:
                await peer.open(calls)
                if self._stopping.is_set():
                    return 0
                process = self._processes[peer] = self._spawn(place, their_calls, their_door)
            loop.add_reader(door.fileno(), self._take_client, door)
            await asyncio.wait([peer.ended, started], timeout=_PREPARING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if await peer.watch():
                log(logging.ERROR, "process_behind", cause="it does not answer")
                process.kill()
            loop.remove_reader(door.fileno())
        self._joined.discard(peer)
        code = await asyncio.to_thread(process.wait)
        del self._processes[peer]
        return code

    def _spawn(self, place: int, calls: socket.socket, door: socket.socket) -> subprocess.Popen[bytes]:
        holdings = self._keeper.holdings
        descriptors = self._listeners[place].fileno(), calls.fileno(), door.fileno(), self._board.descriptor
        terms = {
            "path": str(holdings.path),
            "trusted": [*holdings.trusted],
            "limits": self._limits.model_dump(),
            "place": place,
            "processes": len(self._listeners),
            "level": current_level(),
        }
        command = [
            sys.executable,
            "-P",
            "-m",
            "kerndex.service.office.branch",
            json.dumps(terms),
            *map(str, descriptors),
        ]
        return subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL, process_group=0)

    def _take_client(self, door: socket.socket) -> None:
        with contextlib.suppress(OSError):
            message, descriptors, *_ = socket.recv_fds(door, 1 << 17, 1)
            for descriptor in descriptors:
                (client := socket.socket(fileno=descriptor)).setblocking(False)
                self._office.connect(client, *msgpack.unpackb(message))

    async def _publish(self, reference: list[str], rebuilt: bool) -> dict[str, int]:
        async def publish() -> dict[str, int]:
            with storing(), Draft.of(reference) as draft:
                return await self._office.publish(draft, rebuilt)

        # A thread would go on with it, so the loss of its process must not let another push begin.
        return await asyncio.shield(publish())

    async def _join(self, peer: Peer, started: asyncio.Future[None]) -> None:
        started.set_result(None)
        async with self._keeper.changing:
            await self._prepare(peer, self._keeper.holdings.layers, self._keeper.holdings.generation)
            self._joined.add(peer)

    async def _prepare_all(self, layers: Layers, generation: int) -> None:
        await asyncio.gather(*(self._prepare(peer, layers, generation) for peer in self._joined))

    async def _prepare(self, peer: Peer, layers: Layers, generation: int) -> None:
        """One that cannot follow is replaced, sooner than let it give old answers."""
        copies = [each and cast(Snapshot, each).copy_path for each in (layers.base, layers.former)]
        try:
            await asyncio.wait_for(peer.call("prepare", generation, *copies, layers.pushed.files), _PREPARING_SECONDS)
        except (Error, TimeoutError) as error:
            if process := self._processes.get(peer):
                log(logging.ERROR, "process_behind", cause=str(error) or "it does not answer")
                process.kill()

    def _commit(self) -> None:
        self._board.generation[0] = self._keeper.holdings.generation
        for peer in self._joined:
            peer.tell("commit")  # So that an idle one lets go of what it had.

    async def _measure(self) -> list[Row]:
        return [*await self._ledger.measure([*self._joined]), *rows(process_exits={(): self._exits})]
