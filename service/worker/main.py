"""Starts a worker, and serves its supervisor until that hands it a connection.

It learns of kernels from its supervisor alone, over the control socket, and needs no file or network.
"""

import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import zstandard  # noqa: F401  A confined worker could no longer read it.

import kerndex.launch.pipeline  # noqa: F401  Likewise.
from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.errors import Error, KernelCrashed, Unavailable
from kerndex.formats.keys import Key, split_backend
from kerndex.launch.local import LocalSession
from kerndex.launch.processes import end_with_parent
from kerndex.launch.runtime import count_devices, opener
from kerndex.registry.source import Source
from kerndex.service import status, wire
from kerndex.service.channel import Channel
from kerndex.service.worker.attendant import Attendant
from kerndex.service.worker.confinement import confining, settle_environment
from kerndex.service.worker.errand import answer_launch
from kerndex.service.worker.workbench import Workbench

_NICENESS = 5
"""So that busy kernels starve neither the server nor the workers that are starting."""
_HTTP_PATIENCE = 4
"""A client's next HTTP request takes this many times as long to come as its next frame would."""


class _Supervisor(Source):
    def __init__(self, control: Channel) -> None:
        self._control = control

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        raise Unavailable("a worker cannot list kernels")

    def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        return [FetchedArtifact(record) for record in self._ask("withheld", target, version)]

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        records = enumerate(self._ask("artifacts", target, version))
        return [FetchedArtifact(record, partial(self._payload, index)) for index, record in records]

    def _payload(self, index: int, artifact: KernelCallArtifact) -> memoryview:
        self._ask("payload", index)
        return memoryview(self._control.read_body())

    def _ask(self, *question: Any) -> Any:
        self._control.send(question)
        problem, answer = self._control.receive()
        if problem:
            raise Error.from_problem(problem)
        return answer


def main(backend: str, terms: dict[str, Any], control_fd: int, door_fd: int, status_fd: int) -> None:
    _make_expendable()
    settle_environment()
    for descriptor in (control_fd, door_fd, status_fd):
        os.set_inheritable(descriptor, False)
    control, page = Channel(socket.socket(fileno=control_fd)), status.Page(status_fd)
    try:
        opener(kind := split_backend(backend)[0])
        with nullcontext() if terms["readable"] is None else confining(kind, terms["readable"]):
            control.send(("devices", count_devices(kind)))
            session = LocalSession(_Supervisor(control), backend)
            os.nice(_NICENESS)
    except Error as error:
        control.send(("done", error.to_problem(), None))
        return
    bench = Workbench(session, page, terms["limits"], is_confined=terms["readable"] is not None)
    control.patience = bench.show_caches  # Before each sleep.
    answer: tuple[Any, ...] = (("done", None, str(session.device)),)
    with session.runtime.backend.current():
        while True:
            page.slots[status.RESTING] = monotonic()
            control.send(*answer)
            del answer
            bench.show_caches_at_times()
            verb, bench.deadline, *request = control.receive()
            if verb == "connect":
                break
            page.slots[status.RESTING] = 0
            # With many launches under way, polling would only take time from the server.
            control.poll_seconds = _HTTP_PATIENCE * wire.POLL_SECONDS if request.pop() else 0
            try:
                answer = ("done", None, None), answer_launch(bench, control, *request)
            except Error as error:
                answer = (("done", error.to_problem(), None),)
        with socket.socket(fileno=door_fd) as door:
            client = socket.socket(fileno=socket.recv_fds(door, 1, 1, socket.MSG_CMSG_CLOEXEC)[1][0])
        cause = Attendant(bench, Channel(client, max_header=wire.MAX_REQUEST_HEADER)).serve()
    control.send(("leaving", "crash" if isinstance(cause, KernelCrashed) else "closed", cause.to_problem()))


def _make_expendable() -> None:
    """It ends with the server, and gives way to it when memory is short."""
    end_with_parent()
    # systemd sends this to every process of a service, and the server is still draining then.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    with suppress(ConnectionError):  # The server has hung up.
        main(sys.argv[1], json.loads(sys.argv[2]), *map(int, sys.argv[3:]))
    os._exit(0)
