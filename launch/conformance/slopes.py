"""Tries a derivative's variants against finite differences of its primal, after the gate's other checks."""

from collections.abc import Iterable, Iterator
from typing import cast

from kerndex.formats.derivatives import Derivative
from kerndex.launch.conformance.cases import Case, Cases
from kerndex.launch.conformance.gate import ONLY_MEMORY, Result
from kerndex.launch.conformance.subjects import Artifacts, Subject
from kerndex.launch.conformance.worker import Worker, program

PRIMAL = "primal"
_CASES = 16
_SMALL = 1 << 16
"""Bytes. A case takes the primal some hundreds of launches."""


class Slopes:
    def __init__(self, subject: Subject, backend: str, worker: Worker, size: int, seed: int) -> None:
        self._subject, self._backend, self._worker, self._size, self._seed = subject, backend, worker, size, seed

    def results(self, earlier: Iterable[tuple[Result, Case | None]]) -> Iterator[tuple[Result, Case | None]]:
        """`earlier` has a result for each variant."""
        for variant, (result, case) in zip(self._subject.variants, [*earlier], strict=True):
            is_named = (declared := variant[0].variant.reference) and declared.kernel
            if result.status in ("passed", "reference") or (result.reason.startswith(ONLY_MEMORY) and not is_named):
                yield self._judged(variant, result._replace(reason=""))
            else:
                yield result, case

    def _judged(self, variant: Artifacts, result: Result) -> tuple[Result, Case | None]:
        primal, label, worker = self._subject.primal, str(variant[0]), self._worker
        if not primal:
            return result._replace(status="unchecked", reason=self._subject.primal_lack), None
        worker.begin(primal[0].record, {label: (self._backend, program(variant)), PRIMAL: ("cpu", program(primal))})
        left, cause = {*cast(Derivative, variant[0].variant.derivative).wrt}, "they were too rough, or had no value"
        for case in self._cases(variant):
            if (outcome := worker.ask(PRIMAL, case, variant[0].record, verb="estimate")).kind != "ok":
                cause = f"with {case}, its primal gave: {outcome.detail}"
                if outcome.kind == "refused":
                    continue
                return result._replace(status="unchecked", reason=cause), None
            if (outcome := worker.ask(label, case, verb="differentiate")).kind == "ok":
                left -= {*outcome.detail.split()}
            elif outcome.kind == "refused":
                cause = f"it refuses its primal's arguments: {outcome.detail}"
            else:
                failure = {
                    "fault": outcome.kind,
                    "failing_input": case._asdict(),
                    "reason": f"{outcome.detail}, with {case}",
                }
                return result._replace(status="failed", **failure), case  # type: ignore[arg-type]
        if left:
            reason = f"finite differences could not judge it for {', '.join(sorted(left))}: {cause}"
            return result._replace(status="unchecked", reason=reason), None
        return result._replace(status="passed"), None

    def _cases(self, variant: Artifacts) -> list[Case]:
        """The smallest, and others spread over the sizes, some of them around the derivative's own blocks."""
        every = Cases([self._subject.primal[0].variant, variant[0].variant], self._size, self._seed).all()
        plain = [
            Case(each.sizes, each.size, each.seed, is_of_primal=True) for each in every if all(each.sizes.values())
        ]
        small = [each for each in plain if each.size <= _SMALL] or plain[:2]
        chosen = small[: _CASES // 4] + small[_CASES // 4 :][:: -max(4 * len(small) // (3 * _CASES), 1)][::-1]
        buffers = self._subject.primal[0].contract.buffers.values()
        optional = [arg.name for arg in buffers if arg.optional and not arg.is_written]
        omissions = dict.fromkeys([*((name,) for name in optional), (*optional,)] if optional else [])
        # Each optional input is left out alone, and all of them together.
        return chosen + [case._replace(omitted=each) for each in omissions for case in chosen[:: _CASES // 4][:3]]
