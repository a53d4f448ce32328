"""The worker process of the gate: loads variants, and tries cases on them."""

import os
import sys
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, cast

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.derivatives import Derivative, Pairing
from kerndex.formats.errors import ArgumentMismatch, Error, KernelCrashed, LimitExceeded
from kerndex.formats.keys import Key
from kerndex.formats.trials import Reference
from kerndex.formats.variant import Variant
from kerndex.launch.binder import Kernel
from kerndex.launch.conformance import data, judging, trial
from kerndex.launch.conformance.cases import Case
from kerndex.launch.conformance.probing import Point
from kerndex.launch.conformance.worker import Outcome, Program
from kerndex.launch.local import LocalSession
from kerndex.launch.processes import end_with_parent
from kerndex.registry.source import Source


class _Programs(Source):
    def __init__(self, program: Program) -> None:
        self.all: list[KernelCallArtifact] = [
            FetchedArtifact(record, lambda _, payload=payload: memoryview(payload))  # type: ignore[misc]
            for record, payload in program
        ]

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        return (each.key for each in self.all)

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return [each for each in self.all if each.key[:2] == (target, version)]


class _Bench:
    def __init__(self) -> None:
        self._kernels: dict[str, tuple[LocalSession, Kernel]] = {}
        self._case: Case | None = None
        self._given: dict[str, Any] = {}
        self._expected: dict[str, Any] = {}

    def begin(self, record: Mapping[str, Any]) -> Outcome:
        """Of the kernel that is tested, whose `inputs` hold for its reference too."""
        self._subject, self._kernels, self._case = Variant(record), {}, None
        return Outcome()

    def load(self, label: str, backend: str, program: Program) -> Outcome:
        session = LocalSession(source := _Programs(program), backend)
        self._kernels[label] = session, session.load(source.all[0])
        return Outcome()

    def run(self, label: str, case: Case, is_reference: bool, within: Reference | None) -> Outcome:
        """A reference's outputs are kept; another's are held against those, `within` a tolerance."""
        session, kernel = self._kernels[label]
        if self._case != case:
            self._given, self._expected = {}, {}
            self._given, self._case = data.arguments(self._subject, case), case
        # A reference need not work in place itself.
        is_apart = frozenset(case.in_place) not in kernel.contract.in_place
        outputs = trial.run_guarded(session, kernel, case._replace(in_place=()) if is_apart else case, self._given)
        if is_reference:
            self._expected = outputs
        for name, arg in kernel.contract.buffers.items():
            if (
                within
                and name in outputs
                and (detail := judging.mismatch(name, arg.dtype, outputs[name], self._expected[name], within))
            ):
                return Outcome("mismatch", detail)
        return Outcome()

    def estimate(self, label: str, case: Case, record: Mapping[str, Any]) -> Outcome:
        """The slopes of a primal that the derivative with this record is to give."""
        primal, derivative = self._kernels[label][1], Variant(record)
        self._pairing = Pairing(cast(Derivative, derivative.derivative), primal.contract, derivative.contract)
        self._point = Point(primal, self._subject, case, self._pairing)
        return Outcome()

    def differentiate(self, label: str, case: Case) -> Outcome:
        return Outcome(detail=" ".join(self._point.check(self._kernels[label][1])))


def _serve(connection: Connection) -> None:
    end_with_parent()
    bench = _Bench()
    while True:
        verb, *operands = connection.recv()
        try:
            outcome = getattr(bench, verb)(*operands)
        except trial.Fault as fault:
            outcome = Outcome(fault.kind, fault.detail)
        except Error as error:
            is_refusal = verb != "load" and isinstance(error, ArgumentMismatch | LimitExceeded)
            kind = "refused" if is_refusal else "crashed" if isinstance(error, KernelCrashed) else "error"
            outcome = Outcome(kind, str(error))
        connection.send((*outcome,))


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, OSError):
        os._exit(0)
