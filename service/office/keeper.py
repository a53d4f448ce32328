"""Decides when the served registry changes: it takes pushes in, and watches for a rebuilt file."""

import asyncio
import errno
import logging
import math
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

from kerndex.formats.errors import Conflict, Corrupt, Error, LimitExceeded, Overloaded, Unavailable
from kerndex.registry.files import Draft
from kerndex.registry.layers import Layers
from kerndex.registry.reader import Reader
from kerndex.registry.segments import OUTCOMES, check_base
from kerndex.registry.snapshot import open_snapshot
from kerndex.registry.vetting import Trusting
from kerndex.service import wire
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log

_ROUND = 0.25
"""Seconds between looks at the file. It must stand still for one, so that a copy under way is not taken for damage."""
_RETRY = 30.0
_FORMER = 300.0
"""How long the payloads of a replaced file can still be had by digest: as long as caches may keep its records."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Keeper:
    def __init__(self, path: Path, trusted: frozenset[str], is_shared: bool) -> None:
        """If it `is_shared`, other processes will map its copy of the file, so that is made at once."""
        holdings = self.holdings = Holdings(path, trusted)
        self._path, self._segments = path, holdings.segments
        self._tried, self._folder_seen = _stamp(path), _stamp(self._segments.folder)
        layers = Layers(open_snapshot(path, at_once=is_shared), self._segments.read())
        check_base(layers.base, layers.pushed)
        holdings.serve(layers, 1)
        self.changing = asyncio.Lock()
        self.prepare: Callable[[Layers, int], Awaitable[None]] | None = None
        """Gets the next layers and their generation, before any process may serve them."""
        self.refusal: str | None = None
        """Why the file that is now at `path` is not the one being served."""
        self.reloads = Counter({"ok": 0, "refused": 0})
        self._waiting: Reader | None = None
        """A sound file that conflicts with a pushed kernel. A later push may settle that."""
        self._retry_at = self._former_until = math.inf
        self._is_closed = False

    async def publish(self, draft: Draft, rebuilt: bool) -> dict[str, int]:
        """Returns how many variants had each outcome."""
        aside = self.holdings.aside
        with storing():
            try:
                upload = await aside(self._verified, Reader(draft.file, "the upload"))
            except Corrupt as error:
                raise error.with_status(422) from None
            async with self.changing:
                outcomes, files = await aside(self._segments.publish, self.holdings.layers.base, draft, upload, rebuilt)
                try:
                    await self._take_segments()
                except OSError as error:
                    raise Unavailable(f"the push is stored, but cannot be served yet: {error.strerror}") from None
        report = {name: outcomes[name] for name in OUTCOMES}
        log(logging.INFO, "pushed", **report, files=files)
        return report

    async def keep_watch(self) -> None:
        seen = self._tried
        while True:
            await asyncio.sleep(_ROUND)
            now, stamp, folder = monotonic(), _stamp(self._path), _stamp(self._segments.folder)
            if folder != self._folder_seen:  # Another server has been pushed to, or an operator has taken one out.
                self._folder_seen = folder
                try:
                    async with self.changing:
                        await self._take_segments()
                except (Error, OSError) as error:
                    log(logging.ERROR, "registry_damaged", cause=str(error))
            if stamp == seen and (stamp != self._tried or now > self._retry_at):
                await self._reload(stamp)
            if now > self._former_until:
                async with self.changing:
                    self._former_until = math.inf
                    await self._serve(Layers(self.holdings.layers.base, self.holdings.layers.pushed))
            seen = stamp

    def close(self) -> None:
        self._is_closed = True

    async def _take_segments(self) -> None:
        pushed, layers = await self.holdings.aside(self._segments.read), self.holdings.layers
        if pushed is not layers.pushed:
            await self._serve(Layers(layers.base, pushed, layers.former))
            removed, self._segments.removed = self._segments.removed, []
            if removed:
                log(logging.WARNING, "push_removed", files=removed)
            # What a removed push had replaced may now conflict, and then the server would not start again.
            if self._waiting or removed:
                await self._take_base(self._waiting or layers.base)

    async def _reload(self, stamp: object) -> None:
        self._tried, self._retry_at, self._waiting = stamp, math.inf, None
        try:
            base = await self.holdings.aside(lambda: self._verified(open_snapshot(self._path, at_once=True)))
        except (Error, OSError) as error:
            if _stamp(self._path) == stamp and not self._is_closed:
                self._retry_at = monotonic() + _RETRY if isinstance(error, LimitExceeded | OSError) else math.inf
                self._refuse(error)
            return
        async with self.changing:
            await self._take_base(base)

    async def _take_base(self, base: Reader) -> None:
        layers = self.holdings.layers
        try:
            overridden = await self.holdings.aside(check_base, base, layers.pushed)
        except (Error, OSError) as error:
            self._waiting = base if isinstance(error, Conflict) else None
            self._refuse(error)
            return
        if base is layers.base and not self._waiting:
            return
        await self._serve(Layers(base, layers.pushed, layers.base))
        self._waiting, self.refusal, self._former_until = None, None, monotonic() + _FORMER
        self.reloads["ok"] += 1
        log(logging.INFO, "reloaded", registry=self._path, keys=base.header.keys, overridden_by_pushes=overridden[:20])

    def _refuse(self, error: Exception) -> None:
        self.refusal = str(error)
        self.reloads["refused"] += 1
        log(logging.ERROR, "reload_refused", registry=self._path, cause=self.refusal)

    def _verified(self, reader: Reader) -> Reader:
        trusted = self.holdings.trusted
        for _ in (Trusting(reader, trusted) if trusted else reader).verify():
            if self._is_closed:
                raise Overloaded(wire.STOPPING)
        return reader

    async def _serve(self, layers: Layers) -> None:
        generation = self.holdings.generation + 1
        if self.prepare:
            await self.prepare(layers, generation)
        self.holdings.serve(layers, generation)


@contextmanager
def storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"the server cannot store the push, and has kept none of it: {error.strerror}"
        raise LimitExceeded(cause).with_status(507) if error.errno in _NO_ROOM else Unavailable(cause) from None


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
