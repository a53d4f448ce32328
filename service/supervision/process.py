"""The server's handle on one worker process: starts it, answers its questions, and ends it when it must."""

import asyncio
import contextlib
import json
import math
import mmap
import os
import signal
import socket
import subprocess
import sys
from time import monotonic
from typing import Any, NamedTuple, Protocol

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import DeadlineExceeded, Error, KernelCrashed, Overloaded
from kerndex.formats.keys import split_backend
from kerndex.launch.processes import explain_exit
from kerndex.service import status, wire
from kerndex.service.framing import Frames
from kerndex.service.logs import note_damage
from kerndex.service.settings import Settings
from kerndex.service.supervision.output import Output
from kerndex.service.supervision.polling import Vigil
from kerndex.service.worker import confinement

_START_SECONDS = 120.0
_HANDLING_SECONDS = 30.0
"""What an HTTP launch may take beyond its deadline to be read and answered."""
_MAX_QUESTION = 1 << 20
_NONSENSE = "the worker sent nonsense, and was stopped"

_vigil = Vigil()


class Ending(NamedTuple):
    reason: str
    """One of a few words, for metrics: crash, deadline, memory, hang_up, idle, closed, shutdown."""
    error: Error
    """For the call that it cuts short."""


class Supply(Protocol):
    """Where workers' kernels come from."""

    async def variants(self, target: str, version: int | None) -> list[KernelCallArtifact]: ...

    async def withheld(self, target: str, version: int) -> list[KernelCallArtifact]: ...

    async def stored(self, artifact: KernelCallArtifact) -> bytes | memoryview: ...


class NotTaken(Exception):
    """The worker had died before it began on the request, so another may have it."""


class WorkerProcess:
    """Its `state` is "starting", "idle", "busy" (with an HTTP launch), "connected" or "ended"."""

    def __init__(self, backend: str, supply: Supply, settings: Settings) -> None:
        """Needs no event loop, so the process can be starting while the server still is."""
        (self.kind, self.index), self.device, self.state = split_backend(backend), "", "starting"
        self.transport = "http"
        """How its launches come: "http" or "connection"."""
        self._supply, self._limits = supply, settings.limits
        terms = {"limits": settings.limits.model_dump(), "readable": settings.readable if settings.confined else None}
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            (self._control, control), (self._door, door) = (_pair(ours, theirs) for _ in range(2))
            theirs.callback(os.close, page := status.create_page())
            output, printing = os.pipe()
            ours.callback(os.close, output)
            theirs.callback(os.close, printing)
            self.page = status.Page(page)
            descriptors = (control.fileno(), door.fileno(), page)
            module = [sys.executable, "-P", "-u", "-m", "kerndex.service.worker.main"]
            self._process = subprocess.Popen(
                [*module, backend, json.dumps(terms), *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=printing,
                stderr=printing,
                env=confinement.environment(settings.passed),
                process_group=0,  # Not a session, which Linux would schedule as the server's equal however nice it is.
            )
            ours.pop_all()
        self.pid = self._process.pid
        self._output = Output(output, self.pid)
        self._offered: list[KernelCallArtifact] = []
        """The kernel that it last asked for. Its payload must come from there, whatever is served by then."""
        self._frames = Frames(self._take_message, (_MAX_QUESTION, self._limits.body + wire.ENVELOPE))
        self._send = self._frames.send
        self._reply: asyncio.Future[tuple[Any, bytes]] | None = None
        self.devices = 1
        """How many of its kind the machine has. It may tell that even if it cannot use its own."""
        self._looking_up: asyncio.Task[None] | None = None
        self._ending: Ending | None = None
        self.was_killed = False
        """By someone else."""
        self._deadline, self._overdue = 0.0, monotonic() + _START_SECONDS

    async def start(self) -> None:
        """Wait until it can launch. From here on, `ended` is a task that gives its `Ending`."""
        self.ended = asyncio.create_task(self._listen())
        self._output.listen()
        try:
            self.device, _ = await self._answer()
        except Error as error:
            self.kill("crash", error)
            raise

    async def launch(self, deadline: float, request: list[Any], body: bytes | memoryview) -> bytes:
        self.state, self._deadline, self._overdue = "busy", deadline, monotonic() + deadline + _HANDLING_SECONDS
        self._output.forget()
        rested = self.page.slots[status.RESTING]
        self._send(["launch", deadline, *request, _vigil.is_quiet], body)
        _vigil.begin()
        try:
            return (await self._answer())[1]
        except KernelCrashed:
            if rested and self.page.slots[status.RESTING] == rested:
                raise NotTaken from None
            raise
        finally:
            _vigil.end()

    def hand_over(self, client: socket.socket, deadline: float) -> None:
        """From now on it serves this client alone, and it ends with the connection."""
        self.state, self.transport, self._deadline = "connected", "connection", deadline
        self.page.slots[status.RESTING] = monotonic()
        with contextlib.suppress(OSError):
            socket.send_fds(self._door, [b"."], [client.fileno()])
        self._send(["connect", deadline])

    def kill(self, reason: str, error: Error) -> None:
        if self.state != "ended":
            self._ending = Ending(reason, error)
            self._signal()

    def inspect(self, now: float, thoroughly: bool) -> float:
        """End it if it is overdue, too large or stopped. Returns when it would next be overdue."""
        expires = self.page.slots[status.EXPIRES]
        if not expires:
            self._offered = []  # It has loaded what it wanted, and these would keep a replaced file's copy on disk.
        if 0 < expires <= now:
            self.kill(
                "deadline",
                DeadlineExceeded(f"the launch ran past its deadline of {self._deadline:g} s, and was stopped"),
            )
        elif self._overdue <= now:
            self.kill("deadline", DeadlineExceeded("the worker took too long to answer, and was stopped"))
        elif thoroughly or not self.page.slots[status.RESTING]:
            self._inspect_process()
        return expires if expires > now else math.inf

    def _inspect_process(self) -> None:
        try:
            with open(f"/proc/{self.pid}/stat", "rb", buffering=0) as file:
                facts = file.read(2000).rpartition(b")")[2].split()
        except OSError:
            return
        if facts[0] == b"T":
            self.kill("crash", KernelCrashed("the worker was stopped by a signal"))
        elif (size := int(facts[21]) * mmap.PAGESIZE) > self._limits.memory:
            cause = (
                f"the worker was stopped for taking {size} bytes of memory; {wire.limit('memory', self._limits.memory)}"
            )
            self.kill("memory", KernelCrashed(cause))

    def _signal(self) -> None:
        # Until it is waited for, its id cannot go to another process, so this reaches only what it started.
        self.state = "ended"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    async def _answer(self) -> tuple[Any, bytes]:
        self._reply = asyncio.get_running_loop().create_future()
        try:
            return await self._reply
        except KernelCrashed as error:
            self.kill("crash", error)
            raise
        except asyncio.CancelledError:
            self.kill("hang_up", Overloaded("the launch was given up"))
            raise
        finally:
            self._overdue, self._reply = math.inf, None  # It would keep the answer.
            if self.state in ("starting", "busy"):
                self.state = "idle"

    async def _listen(self) -> Ending:
        await self._frames.open(self._control)
        if await self._frames.ended:  # A kernel can write anything to this socket.
            self.kill("crash", KernelCrashed(_NONSENSE))
        self._signal()
        self._door.close()
        code = await asyncio.to_thread(self._process.wait)
        said, self.was_killed = self._output.close(), code == -signal.SIGKILL and not self._ending
        self.page.detach()
        ending = self._ending or Ending(
            "crash", KernelCrashed(explain_exit(code, "the worker") + f", after: {said}" * bool(said))
        )
        if self._reply and not self._reply.done():
            self._reply.set_exception(ending.error)
        return ending

    def _take_message(self, header: Any, body: bytes) -> None:
        verb, *operands = header
        if verb == "leaving":
            reason, problem = operands
            self.kill("crash" if reason == "crash" else "closed", Error.from_problem(problem))
        elif verb == "devices" and self.state == "starting":
            (self.devices,) = operands
        elif verb != "done":
            # It asks one thing at a time and reads each answer, so answers cannot pile up here.
            if self._looking_up or self._frames.transport.get_write_buffer_size():
                raise ValueError("it asks again")
            self._overdue += wire.LOAD_DEADLINE
            self._looking_up = asyncio.create_task(self._look_up(verb, operands))
        elif self._reply and not self._reply.done():
            problem, result = operands
            if problem:
                self._reply.set_exception(Error.from_problem(problem))
            else:
                self._reply.set_result((result, body))

    async def _look_up(self, verb: str, operands: list[Any]) -> None:
        try:
            if verb == "payload":
                (index,) = operands
                self._send([None, None], await self._supply.stored(self._offered[index]))
            elif verb == "withheld":
                self._send([None, [artifact.record for artifact in await self._supply.withheld(*operands)]])
            else:
                self._offered = await self._supply.variants(*operands)
                self._send([None, [artifact.record for artifact in self._offered]])
        except Error as error:
            note_damage(error)
            self._send([error.to_problem(), None])
        except Exception:
            self.kill("crash", KernelCrashed(_NONSENSE))
        finally:
            self._looking_up = None


def _pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket.socketpair()
    return ours.enter_context(near), theirs.enter_context(far)
