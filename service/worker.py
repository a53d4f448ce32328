"""A worker process: the only place where a server's kernels run.

It learns of kernels from its supervisor alone, over the control socket, and needs no file or network.
"""

import ctypes
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.errors import Error, KernelCrashed, Unavailable
from kerndex.formats.keys import Key
from kerndex.launch.local import LocalSession
from kerndex.registry.source import Source
from kerndex.service import bodies, status, values
from kerndex.service.attendant import Attendant
from kerndex.service.channel import Channel
from kerndex.service.wire import MSGPACK
from kerndex.service.workbench import Workbench

_PR_SET_PDEATHSIG = 1


class _Supervisor(Source):
    def __init__(self, control: Channel) -> None:
        self._control = control

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        raise Unavailable("a worker cannot list kernels")

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return [FetchedArtifact(record, self._payload) for record in self._ask("artifacts", target, version)]

    def _payload(self, artifact: KernelCallArtifact) -> memoryview:
        self._ask("payload", *artifact.key, artifact.arch)
        return memoryview(_body(self._control))

    def _ask(self, *question: Any) -> Any:
        self._control.send(question)
        problem, answer = self._control.receive()
        if problem:
            raise Error.from_problem(problem)
        return answer


def main(backend: str, control_fd: int, door_fd: int, status_fd: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Writing a core would hold up the news of a crash.
    for descriptor in (control_fd, door_fd, status_fd):
        os.set_inheritable(descriptor, False)
    control = Channel(socket.socket(fileno=control_fd))
    try:
        session = LocalSession(_Supervisor(control), backend)
    except Error as error:
        control.send(("done", error.to_problem(), None))
        return
    bench = Workbench(session, status.map_page(status_fd))
    control.send(("done", None, str(session.device)))
    with session.runtime.backend.current():
        while True:
            verb, bench.deadline, *request = control.receive()
            if verb == "connect":
                with socket.socket(fileno=door_fd) as door:
                    client = socket.socket(fileno=socket.recv_fds(door, 1, 1, socket.MSG_CMSG_CLOEXEC)[1][0])
                Attendant(bench, Channel(client)).serve()
                return
            try:
                control.send(("done", None, None), [memoryview(_launch(bench, _body(control), *request))])
            except Error as error:
                control.send(("done", error.to_problem(), None))
                if isinstance(error, KernelCrashed):
                    return


def _launch(bench: Workbench, body: bytearray, name: str, given: str, wanted: str, queued: float) -> bytes:
    """Answer a plain HTTP launch. Its arrays are made here, so that the server needs no numpy."""
    started = perf_counter()
    kernel = bench.kernel(name)
    loaded = perf_counter()
    sent = bodies.decode(body, given).get("args", {})
    arguments = {key: values.read_argument(kernel.contract, key, value, given) for key, value in sent.items()}
    values.restore_axes(kernel.contract, arguments, [key for key, value in sent.items() if type(value) is list])
    call = kernel.bind(**arguments)
    produced = kernel.contract.name_outputs(call.outputs)
    values.check_answer_size([array for array in produced.values() if array is not None], wanted)
    bound = perf_counter()
    bench.launch(name, call)
    timings = {"queue": queued, "load": loaded - started, "bind": bound - loaded, "run": perf_counter() - bound}

    convert = values.to_bytes if wanted == MSGPACK else values.to_lists
    outputs = {
        key: None if array is None else convert(kernel.contract.buffers[key].dtype, array)
        for key, array in produced.items()
    }
    grid, block = call.geometry[:2] if call.geometry else ((0, 0, 0), (0, 0, 0))
    return bodies.encode({"outputs": outputs, "grid": grid, "block": block, "timings": timings}, wanted)


def _body(channel: Channel) -> bytearray:
    body = bytearray(channel.unread)
    channel.read_into(memoryview(body))
    return body


if __name__ == "__main__":
    with suppress(OSError):  # The client or the server has hung up.
        main(sys.argv[1], *map(int, sys.argv[2:]))
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
