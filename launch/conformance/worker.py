"""The gate's handle on the process in which kernels run. A crash or a hang costs only that."""

import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.launch.conformance.cases import Case
from kerndex.launch.processes import explain_exit

_LOAD_SECONDS = 120.0
_SECONDS_PER_BYTE = 1e-7
_MANY = 10
"""The deadlines that the many small launches of an estimate get together."""

Program = list[tuple[Mapping[str, Any], bytes]]
"""A variant's record and payload, and then those of a pipeline's stages."""


def program(artifacts: Iterable[KernelCallArtifact]) -> Program:
    return [(each.record, bytes(each.payload)) for each in artifacts]


class Outcome(NamedTuple):
    kind: str = "ok"
    """"ok"; "refused", if the call was not launched; "error", if the variant does not load; else what went wrong."""
    detail: str = ""


class Worker:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: set[str] = set()
        self._subject: Mapping[str, Any] = {}
        self._programs: Mapping[str, tuple[str, Program]] = {}

    def begin(self, record: Mapping[str, Any], programs: Mapping[str, tuple[str, Program]]) -> None:
        """Turn to another kernel. `programs` are by label, with their backend. A new process is given them again."""
        self._subject, self._programs, self._loaded = record, programs, set()

    def ask(self, label: str, case: Case, *operands: Any, verb: str = "run") -> Outcome:
        """Have one of the bench's methods try a case on a program."""
        if not self._loaded:
            self._exchange(_LOAD_SECONDS, "begin", self._subject)
        if label not in self._loaded:
            if (outcome := self._exchange(_LOAD_SECONDS, "load", label, *self._programs[label])).kind != "ok":
                return outcome
            self._loaded.add(label)
        # Making and comparing the data is not the kernel's time.
        seconds = (self._deadline + case.size * _SECONDS_PER_BYTE) * (_MANY if verb == "estimate" else 1)
        outcome = self._exchange(seconds, verb, label, case, *operands)
        if outcome.kind in ("out_of_bounds", "crashed", "float_mode"):
            self.close()  # Nothing more that it says could be trusted.
        return outcome

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        process, self._process = self._process, None
        self._loaded.clear()
        if process:
            process.kill()
            process.wait()
            self._connection.close()

    def _exchange(self, seconds: float, *request: Any) -> Outcome:
        if not self._process:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", f"{__package__}.bench", str(theirs.fileno())]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[theirs.fileno()]
                )
            self._connection = Connection(ours.detach())
        try:
            self._connection.send(request)
            if self._connection.poll(seconds):
                return Outcome(*self._connection.recv())
        except (EOFError, OSError):
            code = self._process.wait()
            self.close()
            return Outcome("crashed", explain_exit(code, "its process"))
        self.close()
        return Outcome("deadline", f"it ran for more than {seconds:.3g} s")
