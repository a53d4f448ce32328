"""`remote.map`: runs independent calls on further connections, a thread for each, and gives the results in order."""

import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from kerndex.formats.errors import ArgumentMismatch, BufferLost, Conflict
from kerndex.formats.keys import PIPELINE
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer
from kerndex.launch.session import Arguments, outcome_of, split_arguments
from kerndex.service import wire

if TYPE_CHECKING:
    from kerndex.service.client.remote import Remote

_AHEAD = 4
"""Calls that are taken for each worker before the oldest one's result has been given."""
_MAX_COPIES = 256
_FIRST_PAUSE, _LAST_PAUSE = 0.5, 30.0


class _Job:
    def __init__(self, index: int, call: Arguments) -> None:
        self.index, self.call = index, call
        self.outcome: Any = None
        self.bug: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def result(self) -> Any:
        with self.done:
            if self.bug:
                raise self.bug
            return self.outcome


class Spread:
    """One call of `map`."""

    def __init__(self, remote: "Remote", kernel: Kernel, workers: int) -> None:
        self._remote, self._kernel, self._most = remote, kernel, workers
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._lanes: list[_Lane] = []
        self._resting = 0
        self._over = threading.Event()

    def results(self, calls: Iterable[Arguments]) -> Iterator[Any]:
        pending: deque[_Job] = deque()
        try:
            try:
                for index, call in enumerate(calls):
                    pending.append(job := _Job(index, call))
                    self._submit(job)
                    while len(pending) >= _AHEAD * self._most or (pending and not pending[0].done.locked()):
                        yield pending.popleft().result()
            except Exception:
                # `calls` has raised, and those before it have their results coming.
                while pending:
                    yield pending.popleft().result()
                raise
            while pending:
                yield pending.popleft().result()
        finally:
            self._end()

    def _submit(self, job: _Job) -> None:
        self._jobs.put(job)
        if len(self._lanes) < self._most:
            self._lanes.append(lane := _Lane(self._remote, self._kernel))
            threading.Thread(target=self._work, args=(lane,), daemon=True, name="kerndex.map").start()

    def _work(self, lane: "_Lane") -> None:
        try:
            while self._stays(lane) and (job := self._jobs.get()):
                with lane.busy:
                    if self._over.is_set():
                        break
                    try:
                        job.outcome = outcome_of(lane.run, job.index, job.call)
                    except BaseException as error:
                        job.bug = error
                job.done.release()
                del job
        finally:
            lane.retire()

    def _stays(self, lane: "_Lane") -> bool:
        """One that cannot get a worker rests, unless all others do: then it takes calls, and each gets its error."""
        pause = _FIRST_PAUSE
        while not self._over.is_set():
            with contextlib.suppress(Exception):
                lane.open()
                return True
            with self._lock:
                if self._resting == len(self._lanes) - 1:
                    return True
                self._resting += 1
            self._over.wait(pause)
            with self._lock:
                self._resting -= 1
            pause = min(2 * pause, _LAST_PAUSE)
        return False

    def _end(self) -> None:
        """Nothing may write to the caller's arrays afterwards."""
        self._over.set()
        for lane in self._lanes:
            self._jobs.put(None)
            while not lane.busy.acquire(timeout=0.01):
                lane.interrupt()
            lane.busy.release()


class _Lane:
    """A connection of its own, so that a crash costs neither another call nor the session's buffers."""

    def __init__(self, remote: "Remote", kernel: Kernel) -> None:
        self.busy = threading.Lock()
        self._remote, self._theirs = remote, kernel
        self._session: Remote | None = None
        self._kernel: Kernel | None = None
        self._copies: OrderedDict[tuple[Any, ...], Buffer] = OrderedDict()
        self._names = [arg.name for arg in kernel.contract.args]
        self._written = {arg.name for arg in kernel.contract.outputs}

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

    def run(self, call: Arguments) -> Any:
        (session, kernel), (args, kwargs) = self.open(), split_arguments(call)
        if not any(isinstance(each, Buffer) for each in (*args, *kwargs.values())):
            return kernel(*args, **kwargs)
        try:
            return self._run_on_copies(session, kernel, args, kwargs)
        except BufferLost:  # They went with an earlier worker, and nothing has run.
            self._copies.clear()
            return self._run_on_copies(session, kernel, args, kwargs)

    def interrupt(self) -> None:
        if self._session:
            self._session.link.interrupt()

    def retire(self) -> None:
        self._copies.clear()
        self._kernel = None
        if self._session:
            self._remote.give_back(self._session)

    def _run_on_copies(self, session: "Remote", kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        named = zip_longest(self._names[: len(args)], args, fillvalue="")
        result = kernel(
            *(self._own(session, *each) for each in named),
            **{name: self._own(session, name, each) for name, each in kwargs.items()},
        )
        return (*map(_on_host, result),) if isinstance(result, tuple) else _on_host(result)

    def _own(self, session: "Remote", name: str, value: Any) -> Any:
        """This worker's copy of a buffer."""
        if not isinstance(value, Buffer) or value.memory.place != self._remote.place:
            return value
        if name in self._written:
            raise ArgumentMismatch(f"{self._theirs.name}: map runs on other workers, so {name} must be a host array")
        value.library.read(value)
        if (key := value.facts) not in self._copies:
            self._copies[key] = session.put(value.numpy())
            if len(self._copies) > _MAX_COPIES:
                self._copies.popitem(last=False)
        self._copies.move_to_end(key)
        return self._copies[key]


def _on_host(output: Any) -> Any:
    return output.numpy() if isinstance(output, Buffer) else output
