"""A node's kernels: records from the server, and payloads by digest, which it checks and keeps for a while."""

import asyncio
from collections import OrderedDict

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.service.peer import Peer

_KEPT_BYTES = 128 << 20
"""So that a connection's new worker, or one that replaces a crashed one, need not wait for the network."""


class ServerSupply:
    def __init__(self, server: Peer) -> None:
        self._server = server
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    async def variants(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return [*map(FetchedArtifact, await self._server.call("variants", target, version))]

    async def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        return [*map(FetchedArtifact, await self._server.call("withheld", target, version))]

    async def stored(self, artifact: KernelCallArtifact) -> bytes:
        if (digest := artifact.sha256) in self._kept:
            self._kept.move_to_end(digest)
            return self._kept[digest]
        stored: bytes = await self._server.call("stored", *artifact.key, artifact.arch, digest)
        await asyncio.to_thread(artifact.verified, memoryview(stored))
        if digest not in self._kept and len(stored) <= _KEPT_BYTES:
            self._kept[digest] = stored
            self._size += len(stored)
        while self._size > _KEPT_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1])
        return stored
