"""`remote.map`: runs independent calls on further connections, a thread for each, and gives the results in order."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any

from kerndex.formats.errors import BufferLost, Conflict, Error, Overloaded, Unreachable
from kerndex.formats.keys import PIPELINE
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer
from kerndex.launch.session import Arguments, outcome_of
from kerndex.service import wire
from kerndex.service.client.independence import Contents, Intake, Taken

if TYPE_CHECKING:
    from kerndex.service.client.remote import Remote

_AHEAD = 4
"""Calls that are taken for each worker before the oldest one's result has been given."""
_BYTES_AHEAD = 256 << 20
"""Past these, only one for each worker."""
_FIRST_PAUSE, _LAST_PAUSE = 0.25, 4.0
_PATIENCE = 10.0
"""Seconds without any worker before calls fail, so that a server's restart does not use them all up."""


class _Job:
    def __init__(self, index: int, call: Taken | None) -> None:
        self.index, self.call, self.size = index, call, call.size if call else 0
        self.ending: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        """Its outcome, or what to raise in its place."""


class Spread:
    """One call of `map`."""

    def __init__(self, remote: "Remote", kernel: Kernel, workers: int) -> None:
        self._remote, self._kernel, self._most = remote, kernel, workers
        self._pending: deque[_Job] = deque()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lanes: list[_Lane] = []
        self._lock, self._over = threading.Lock(), threading.Event()
        self._resting, self._size, self._lacking_since = 0, 0, math.inf

    def results(self, calls: Iterable[Arguments]) -> Iterator[Any]:
        pending, intake = self._pending, Intake(self._remote, self._kernel, _AHEAD * self._most)
        try:
            try:
                for index, call in enumerate(calls):
                    self._submit(index, outcome_of(partial(intake.take, index), index, call))
                    while pending and (self._is_full() or not pending[0].ending.empty()):
                        yield self._oldest()
            except Exception:
                # `calls` has raised, and those before it have their results coming.
                while pending and not self._over.is_set():
                    yield self._oldest()
                raise
            while pending:
                yield self._oldest()
        finally:
            self.end()

    def end(self) -> None:
        """From any thread. Nothing writes to the caller's arrays afterwards."""
        self._over.set()
        for lane in self._lanes:
            self._jobs.put(None)
            while not lane.busy.acquire(timeout=0.01):
                lane.interrupt()
            lane.busy.release()
        for job in self._pending.copy():
            job.ending.put((None, None))

    def _is_full(self) -> bool:
        return len(self._pending) >= self._most * (_AHEAD if self._size < _BYTES_AHEAD else 1)

    def _submit(self, index: int, taken: Taken | Error) -> None:
        self._check_open()
        self._pending.append(job := _Job(index, None if isinstance(taken, Error) else taken))
        if not job.call:
            job.ending.put((taken, None))
            return
        self._size += job.size
        self._jobs.put(job)
        if len(self._lanes) < self._most:
            self._lanes.append(lane := _Lane(self._remote, self._kernel))
            threading.Thread(target=self._work, args=(lane,), daemon=True, name="kerndex.map").start()

    def _oldest(self) -> Any:
        self._check_open()
        outcome, bug = self._pending[0].ending.get()
        self._check_open()
        self._size -= self._pending.popleft().size
        if bug:
            self.end()
            raise bug
        return outcome

    def _check_open(self) -> None:
        if self._over.is_set():
            raise Unreachable("the session was closed during its map")

    def _work(self, lane: "_Lane") -> None:
        try:
            while self._stays(lane) and (job := self._jobs.get()):
                with lane.busy:
                    if self._over.is_set():
                        break
                    try:
                        job.ending.put((outcome_of(lane.run, job.index, job.call), None))
                    except BaseException as error:
                        job.ending.put((None, error))
                del job
        finally:
            lane.retire(self._most)

    def _stays(self, lane: "_Lane") -> bool:
        """One that cannot get a worker rests, unless none has one for long: then it takes calls, to fail each."""
        pause = _FIRST_PAUSE
        while not self._over.is_set():
            try:
                lane.open()
                self._lacking_since = math.inf
                return True
            except Exception as error:
                may_pass = isinstance(error, Unreachable | Overloaded)
            with self._lock:
                if self._resting == len(self._lanes) - 1:
                    self._lacking_since = min(self._lacking_since, monotonic())
                    if not may_pass or monotonic() > self._lacking_since + _PATIENCE:
                        return True
                self._resting += 1
            self._over.wait(pause)
            with self._lock:
                self._resting -= 1
            pause = min(2 * pause, _LAST_PAUSE)
        return False


class _Lane:
    """A connection of its own, so that a crash costs neither another call nor the session's buffers."""

    def __init__(self, remote: "Remote", kernel: Kernel) -> None:
        self.busy = threading.Lock()
        self._remote, self._theirs = remote, kernel
        self._session: Remote | None = None
        self._kernel: Kernel | None = None
        self._copies: weakref.WeakKeyDictionary[Contents, Buffer] = weakref.WeakKeyDictionary()

    def open(self) -> tuple["Remote", Kernel]:
        session = self._session = self._session or self._remote.borrow()
        session.link.ensure()
        if not self._kernel:
            variant = self._theirs.variant
            kernel = session.compose(variant) if variant.key.format == PIPELINE else session.kernel(variant.key.name)
            if wire.stamped(kernel.variant) != wire.stamped(variant):
                raise Conflict(f"{kernel.name} has another contract on the server now; ask the session for it again")
            self._kernel = kernel
        return session, self._kernel

    def run(self, call: Taken) -> Any:
        session, kernel = self.open()
        if Contents not in map(type, (*call.args, *call.kwargs.values())):
            return kernel(*call.args, **call.kwargs)
        try:
            return self._run_on_copies(session, kernel, call)
        except BufferLost:  # They went with an earlier worker, and nothing has run.
            self._copies.clear()
            return self._run_on_copies(session, kernel, call)

    def interrupt(self) -> None:
        if self._session:
            self._session.link.interrupt()

    def retire(self, most: int) -> None:
        self._copies.clear()
        self._kernel = None
        if self._session:
            self._remote.give_back(self._session, most)

    def _run_on_copies(self, session: "Remote", kernel: Kernel, call: Taken) -> Any:
        def own(value: Any) -> Any:
            if not isinstance(value, Contents):
                return value
            if value not in self._copies:
                self._copies[value] = session.put(value.array)
            return self._copies[value]

        result = kernel(*map(own, call.args), **{name: own(each) for name, each in call.kwargs.items()})
        return (*map(_on_host, result),) if isinstance(result, tuple) else _on_host(result)


def _on_host(output: Any) -> Any:
    return output.numpy() if isinstance(output, Buffer) else output
