"""The registry that a server serves now. A push or a rebuilt file makes a new one; a request sees one or the other."""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Conflict, Corrupt, Error, LimitExceeded, Overloaded
from kerndex.registry.files import Draft
from kerndex.registry.layers import Layers
from kerndex.registry.reader import Reader
from kerndex.registry.segments import Segments, check_base, judge
from kerndex.registry.snapshot import open_snapshot
from kerndex.registry.source import Source
from kerndex.registry.vetting import Trusting
from kerndex.service import wire
from kerndex.service.logs import log

T = TypeVar("T")

_ROUND = 0.25
"""Seconds between looks at the file. It must stand still for one, so that a copy under way is not taken for damage."""
_RETRY = 30.0
_FORMER = 300.0
"""How long the payloads of a replaced file can still be had by digest: as long as caches may keep its records."""


class Holdings:
    def __init__(self, path: Path, trusted: frozenset[str]) -> None:
        self.path, self._trusted, self._segments = path, trusted, Segments(path)
        self._tried, self._folder_seen = _stamp(path), _stamp(self._segments.folder)
        layers = Layers(open_snapshot(path), self._segments.read())
        check_base(layers.base, layers.pushed)
        self.generation = 0
        self.on_change: Callable[[], None] = lambda: None
        self.refusal: str | None = None
        """Why the file that is now at `path` is not the one being served."""
        self.reloads, self.pushes = Counter({"ok": 0, "refused": 0}), Counter({"ok": 0})
        self._waiting: Reader | None = None
        """A sound file that conflicts with a pushed kernel. A later push may settle that."""
        self._retry_at = self._former_until = math.inf
        self._changing, self._is_closed = asyncio.Lock(), False
        self._threads = ThreadPoolExecutor(8)
        self._serve(layers)

    def count_keys(self) -> int:
        base, pushed = self._layers.base, self._layers.pushed
        return base.header.keys + sum(base.find(*key) is None for key in pushed.keys)

    async def aside(self, work: Callable[..., T], *given: Any) -> T:
        """On threads of its own: the default ones must stay free to notice a worker's death."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *given)

    def draft(self) -> Draft:
        return self._segments.draft()

    def plan(self, kernels: list[list[KernelCallArtifact]], rebuilt: bool) -> list[bool]:
        layers = self._layers
        for kernel in kernels if self._trusted else ():
            Trusting(layers, self._trusted).insist(kernel)
        return [verdict.is_needed for kernel in kernels for verdict in judge(layers, kernel, rebuilt)]

    async def publish(self, draft: Draft, rebuilt: bool) -> tuple[Counter[str], list[str]]:
        try:
            upload = await self.aside(self._verified, Reader(draft.file, "the upload"))
        except Corrupt as error:
            raise error.with_status(422) from None
        async with self._changing:
            outcomes = await self.aside(self._segments.publish, self._layers.base, draft, upload, rebuilt)
            await self._take_segments()
        return outcomes

    async def keep_watch(self) -> None:
        seen = self._tried
        while True:
            await asyncio.sleep(_ROUND)
            now, stamp, folder = monotonic(), _stamp(self.path), _stamp(self._segments.folder)
            if folder != self._folder_seen:  # Another server has been pushed to, or an operator has taken one out.
                self._folder_seen = folder
                try:
                    async with self._changing:
                        await self._take_segments()
                except (Error, OSError) as error:
                    log(logging.ERROR, "registry_damaged", cause=str(error))
            if stamp == seen and (stamp != self._tried or now > self._retry_at):
                await self._reload(stamp)
            if now > self._former_until:
                self._former_until = math.inf
                self._serve(Layers(self._layers.base, self._layers.pushed))
            seen = stamp

    def close(self) -> None:
        self._is_closed = True

    async def _take_segments(self) -> None:
        pushed = await self.aside(self._segments.read)
        if pushed is not self._layers.pushed:
            self._serve(Layers(self._layers.base, pushed, self._layers.former))
            removed, self._segments.removed = self._segments.removed, []
            if removed:
                log(logging.WARNING, "push_removed", files=removed)
            # What a removed push had replaced may now conflict, and then the server would not start again.
            if self._waiting or removed:
                await self._take_base(self._waiting or self._layers.base)

    async def _reload(self, stamp: object) -> None:
        self._tried, self._retry_at, self._waiting = stamp, math.inf, None
        try:
            base = await self.aside(lambda: self._verified(open_snapshot(self.path, at_once=True)))
        except (Error, OSError) as error:
            if _stamp(self.path) == stamp and not self._is_closed:
                self._retry_at = monotonic() + _RETRY if isinstance(error, LimitExceeded | OSError) else math.inf
                self._refuse(error)
            return
        async with self._changing:
            await self._take_base(base)

    async def _take_base(self, base: Reader) -> None:
        try:
            overridden = await self.aside(check_base, base, self._layers.pushed)
        except Error as error:
            self._waiting = base if isinstance(error, Conflict) else None
            self._refuse(error)
            return
        if base is self._layers.base and not self._waiting:
            return
        self._serve(Layers(base, self._layers.pushed, self._layers.base))
        self._waiting, self.refusal, self._former_until = None, None, monotonic() + _FORMER
        self.reloads["ok"] += 1
        log(logging.INFO, "reloaded", registry=self.path, keys=base.header.keys, overridden_by_pushes=overridden[:20])

    def _refuse(self, error: Exception) -> None:
        self.refusal = str(error)
        self.reloads["refused"] += 1
        log(logging.ERROR, "reload_refused", registry=self.path, cause=self.refusal)

    def _verified(self, reader: Reader) -> Reader:
        for _ in (Trusting(reader, self._trusted) if self._trusted else reader).verify():
            if self._is_closed:
                raise Overloaded(wire.STOPPING)
        return reader

    def _serve(self, layers: Layers) -> None:
        self._layers = layers
        self.source: Source = Trusting(layers, self._trusted, skips=True) if self._trusted else layers
        self.generation += 1
        self.on_change()


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
