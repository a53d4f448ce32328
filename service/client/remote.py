"""`kerndex.connect`: a session whose device is a worker on a server."""

import itertools
import json
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from kerndex.formats.contract import Shape
from kerndex.formats.deadlines import check_deadline
from kerndex.formats.dtypes import DType
from kerndex.formats.errors import Error, Unreachable
from kerndex.formats.keys import Version, split_backend, split_name
from kerndex.formats.variant import Variant
from kerndex.launch import arrays
from kerndex.launch.arrays import HOST, HostArray
from kerndex.launch.binder import Kernel
from kerndex.launch.buffer import Buffer, Memory
from kerndex.launch.call import Call
from kerndex.launch.plan import Operand, Plan
from kerndex.launch.session import Arguments, Session
from kerndex.registry.remote.endpoint import Endpoint, Request
from kerndex.registry.remote.served import ServedSource
from kerndex.registry.source import untrusted
from kerndex.registry.vetting import Trust, Trusting, trusted_keys
from kerndex.service import wire
from kerndex.service.client.link import Link

if TYPE_CHECKING:
    from kerndex.service.client.mapping import Spread

_connections = itertools.count(1)


class Remote(Session):
    """A worker of this connection's own. After a crash or a deadline, the next call gets a new one."""

    def __init__(
        self, url: str, backend: str, token: str | None, deadline: float, trust: Trust, shared_memory: bool
    ) -> None:
        super().__init__()
        self._kind = split_backend(backend)[0]
        keys = trusted_keys(trust)
        self._trusted = Trusting(ServedSource(url, token), keys) if keys else None
        self._endpoint = Endpoint(url, token)
        self.link = Link(self._endpoint, backend, check_deadline(deadline), shared_memory)
        self._another = partial(Remote, url, backend, token, deadline, trust, shared_memory)
        self._spreads: weakref.WeakSet[Spread] = weakref.WeakSet()
        self._spares: list[Remote] | None = []
        """The connections that `map` has opened and is not using. None once the session is closed."""
        self.place = f"{backend} at {url} (connection {next(_connections)})"
        self._handles = itertools.count(1)

    def synchronize(self) -> None:
        self.link.synchronize()

    def close(self) -> None:
        spares, self._spares = self._spares, None
        for spread in [*self._spreads]:
            spread.end()
        for spare in spares or ():
            spare.link.drop()
        self.link.close()

    def borrow(self) -> "Remote":
        if self._spares is None:
            raise Unreachable(f"the connection to {self._endpoint.url} was closed")
        with suppress(IndexError):
            return self._spares.pop()
        return self._another()

    def give_back(self, spare: "Remote", most: int) -> None:
        with suppress(Error):
            spare.synchronize()
        is_kept = (spares := self._spares) is not None and len(spares) < most
        if spares is not None and is_kept:
            spares.append(spare)
        if not is_kept or self._spares is None:
            spare.link.drop()

    @contextmanager
    def _batching(self) -> Iterator[None]:
        link = self.link
        with link.lock:
            link.batching, link.launched = True, 0
            try:
                yield
            except BaseException as error:
                if not isinstance(error, Exception):
                    link.drop()  # Interrupted, with calls unsent and replies unread.
                raise
            finally:
                link.batching = False

    def _map(self, kernel: Kernel, calls: Iterator[Arguments], workers: int | None) -> Iterator[Any]:
        from kerndex.service.client.mapping import Spread

        if workers is None:
            listed = json.loads(self._endpoint.ask(Request(self._endpoint.at("/v1/workers"), {})).body)
            workers = listed["capacity"].get(self._kind) or listed["capacity"].get("cpu") or 1
        self._spreads.add(spread := Spread(self, kernel, workers))
        return spread.results(calls)

    def _executor(self, target: str, version: Version) -> "_RemoteExecutor":
        target, number = split_name(target, version)
        if self._trusted:
            number = _insist(self._trusted, target, number)
        variant, units = self.link.load(target.encode(errors="replace").decode(), number)
        return _RemoteExecutor(self, variant, units, wire.stamped(variant))

    def _composed(self, variant: Variant) -> "_RemoteExecutor":
        for stage in variant.needs if self._trusted else ():
            _insist(cast(Trusting, self._trusted), *stage)
        name = f"{variant.key.name}@composed{next(self._handles)}"
        executor = _RemoteExecutor(self, variant, self.link.compose(name, variant.to_data()), name)
        weakref.finalize(executor, self.link.forget, name)
        return executor

    def _create(self, dtype: DType, shape: Shape, contents: HostArray | None) -> Buffer:
        memory = _WorkerMemory(self, next(self._handles))
        operation = ("zeros" if contents is None else "put", memory.handle, dtype.name, shape)
        self.link.transfer(operation, [] if contents is None else [(contents, True, False)])
        return _RemoteBuffer(memory, dtype, shape)


def _insist(source: Trusting, target: str, version: int | None) -> int:
    """The server may load any variant, so all must be signed. That it runs what it shows is taken on trust."""
    kernel = source.artifacts(target, version)
    for each in (kernel, *source.parts(kernel)):
        if withheld := source.withheld(*each[0].key[:2]):
            raise untrusted(withheld[0])
    return kernel[0].version


class _WorkerMemory(Memory):
    def __init__(self, remote: Remote, handle: int) -> None:
        self._remote, self.handle = remote, handle
        # Addresses are made up, but overlap and align as the real ones do, so the binder can check them here.
        self.place, self.address = remote.place, handle << 48

    def read(self, buffer: Buffer, into: HostArray) -> None:
        self._remote.link.transfer(("read", buffer), [(into, False, True)])

    def write(self, buffer: Buffer, array: HostArray) -> None:
        self._remote.link.transfer(("write", buffer), [(array, True, False)])

    def sibling(self, dtype: DType, shape: Shape) -> Buffer:
        return self._remote.zeros(shape, dtype.name)

    def release(self) -> None:
        self._remote.link.free(self.handle)

    def __del__(self) -> None:
        if not self.freed:
            self._remote.link.freed.append(self.handle)


class _RemoteBuffer(Buffer):
    def __init__(self, memory: _WorkerMemory, element: DType, shape: Shape, offset: int | None = None) -> None:
        super().__init__(memory, element, shape, offset or 0)
        self.reference = memory.handle if offset is None else (memory.handle, offset, shape[0])
        """How the wire names it."""


class _RemoteExecutor:
    def __init__(self, remote: Remote, variant: Variant, units: int, name: str) -> None:
        self._remote, self.variant, self.units = remote, variant, units
        self._name = name
        self.place: Hashable = remote.place
        self.operands: Sequence[Operand] = [Operand("value", i) for i in range(len(variant.contract.args))]

    def prepare(self, call: Call) -> Plan:
        return _RemotePlan(self._remote, self._name, call)


class _RemotePlan(Plan):
    def __init__(self, remote: Remote, name: str, call: Call) -> None:
        super().__init__(call)
        self._remote, self._name = remote, name
        self.launch = partial(remote.link.launch, name)
        self._travelling = [
            (slot.position, {"shape": slot.layout.shape}, slot.arg.is_read, slot.arg.is_written)
            for slot in call.slots
            if slot.layout.place == HOST
        ]

    def run(self, values: Sequence[Any], addresses: Sequence[int]) -> None:
        if not self._travelling:
            self._remote.link.launch(self._name, *values)
            return
        sent, moves = list(values), []
        for position, description, is_read, is_written in self._travelling:
            moves.append((arrays.as_host(values[position]), is_read, is_written))
            sent[position] = description
        self._remote.link.transfer(("launch", self._name, sent), moves)
