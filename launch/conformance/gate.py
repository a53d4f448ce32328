"""Tries one kernel's variants, from the smallest case up, and narrows each failure down."""

from collections.abc import Iterator
from time import monotonic
from typing import Any, NamedTuple

from kerndex.formats.trials import Reference
from kerndex.launch.conformance.cases import Case, Cases
from kerndex.launch.conformance.subjects import Subject
from kerndex.launch.conformance.worker import Outcome, Worker, program

ONLY_MEMORY = "only its use of memory was checked"
_REFERENCE = "reference"
_NARROWING_TRIES = 200
_QUICK_BYTES = 1 << 20
"""A reference that is too slow for a case up to this size is at fault. Past it, the case is merely left out."""


class Result(NamedTuple):
    kernel: str
    format: str | None
    arch: str | None
    status: str
    """"passed", "failed", "unchecked"; or "reference", for one that judges others and has kept the rules of memory."""
    reason: str = ""
    fault: str | None = None
    failing_input: dict[str, Any] | None = None
    cases: int = 0
    left_out: int = 0
    """Cases that the variant refused, or for which the reference would take too long."""
    largest_bytes: int = 0
    sha256: str | None = None
    digests: dict[str, str] = {}  # noqa: RUF012


class Examination:
    def __init__(self, subject: Subject, backend: str, worker: Worker, size: int, seed: int, deadline: float) -> None:
        self._subject, self._worker, self._deadline = subject, worker, deadline
        self._variants = {str(variant[0]): variant for variant in subject.variants}
        first = subject.variants[0][0]
        self._cases = Cases([variant[0].variant for variant in subject.variants], size, seed)
        self._ran: dict[str, list[int]] = {label: [] for label in self._variants}
        self._failures: dict[str, tuple[Case, Outcome]] = {}
        self._refusals: dict[str, str] = {}
        self._unjudged: dict[str, str] = {}
        self._lack, self._total = subject.lack, 0
        judging = [*map(str, subject.reference)]
        self._itself = next((label for label, each in self._variants.items() if [*map(str, each)] == judging), None)
        """The variant that is the reference."""
        programs = {label: (backend, program(variant)) for label, variant in self._variants.items()}
        worker.begin(first.record, programs | {_REFERENCE: ("cpu", program(subject.reference))})

    def results(self, is_reference: bool) -> Iterator[tuple[Result, Case | None]]:
        """`is_reference` tells that some kernel names this one as its judge."""
        cases = self._cases.all()
        self._total, slowest = len(cases), (1, 0.0)
        for case in cases:
            # Work may grow faster than data: for a product of square matrices, by a power of 1.5.
            if case.size > _QUICK_BYTES and slowest[1] * (case.size / slowest[0]) ** 1.5 > 4 * self._deadline:
                continue
            if labels := [label for label in self._variants if label not in self._failures]:
                seconds = self._try(case, labels)
                slowest = (case.size, seconds) if case.size > _QUICK_BYTES // 4 and seconds else slowest
        for label in self._variants:
            yield self._result(label, is_reference)

    def _try(self, case: Case, labels: list[str]) -> float:
        """Returns the seconds that the reference took."""
        started, seconds, judged = monotonic(), 0.0, None
        for label in sorted(labels, key=lambda label: label != self._itself):
            if not self._lack and (judged is None or (judged.kind == "ok" and not self._worker.is_running)):
                judged = self._worker.ask(_REFERENCE, case, True, None)
                seconds = seconds or monotonic() - started
            if judged and judged.kind == "deadline" and case.size > _QUICK_BYTES:
                continue
            if judged and judged.kind == "refused":
                self._try_unjudged(label, case, judged.detail)
                continue
            if judged and judged.kind != "ok":
                self._lack = f"its reference fails with {case}: {judged.detail}"
            outcome = judged if judged and label == self._itself else self._ask(label, case)
            if outcome.kind == "ok":
                self._ran[label].append(case.size)
            elif outcome.kind == "refused":
                self._refusals.setdefault(label, outcome.detail)
            else:
                self._failures[label] = case, outcome
        return seconds

    def _try_unjudged(self, label: str, case: Case, refusal: str) -> None:
        """The reference has refused this case. If the variant takes it, something is left that nothing has checked."""
        outcome = self._worker.ask(label, case, False, None)
        if outcome.kind == "refused":
            self._refusals.setdefault(label, outcome.detail)
        elif outcome.kind != "ok":
            self._failures[label] = case, outcome
        elif all(case.sizes.values()):
            self._unjudged.setdefault(label, f"its reference refuses what it takes, such as {case}: {refusal}")

    def _ask(self, label: str, case: Case) -> Outcome:
        declared = self._variants[label][0].variant.reference or Reference()
        return self._worker.ask(label, case, False, None if self._lack or label == self._itself else declared)

    def _narrowed(self, label: str, case: Case, outcome: Outcome) -> tuple[Case, Outcome]:
        """A case that fails in the same way, in which no size can be halved or stepped down."""
        tries, give_up = iter(range(_NARROWING_TRIES)), monotonic() + 3 * self._deadline

        def fails(smaller: Case | None) -> bool:
            nonlocal case, outcome
            if not smaller or next(tries, None) is None or monotonic() > give_up:
                return False
            if outcome.kind == "mismatch" and self._worker.ask(_REFERENCE, smaller, True, None).kind != "ok":
                return False
            found = (
                self._ask(label, smaller)
                if outcome.kind == "mismatch"
                else self._worker.ask(label, smaller, False, None)
            )
            if found.kind == outcome.kind:
                case, outcome = smaller, found
            return found.kind == outcome.kind

        for plainer in ({"is_special": False}, {"is_loose": False}, {"in_place": ()}, {"omitted": ()}):
            if (simpler := case._replace(**plainer)) != case:
                fails(simpler)
        before = None
        while before != case.sizes:
            before = case.sizes
            for name in before:
                step = case.sizes[name]
                while step > 0:
                    if step > case.sizes[name] or not fails(self._cases.resized(case, name, case.sizes[name] - step)):
                        step //= 2
        return case, outcome

    def _result(self, label: str, is_reference: bool) -> tuple[Result, Case | None]:
        artifact, ran = self._variants[label][0], self._ran[label]
        result = Result(artifact.key.name, artifact.format, artifact.arch, "passed", sha256=artifact.sha256)
        result = result._replace(
            cases=len(ran), largest_bytes=max(ran, default=0), digests=self._subject.digests(self._variants[label])
        )
        if label in self._failures:
            case, outcome = self._failures[label]
            if outcome.kind == "error":
                return result._replace(status="unchecked", reason=outcome.detail), None
            case, outcome = self._narrowed(label, case, outcome)
            reason = f"{outcome.detail}, with {case}"
            if " ulp away" in reason and not artifact.variant.reference:
                reason += "; `reference = { ulp = ..., atol = ... }` declares a tolerance"
            return result._replace(
                status="failed", reason=reason, fault=outcome.kind, failing_input=case._asdict()
            ), case
        result = result._replace(left_out=self._total - len(ran))
        if not any(ran) and (not ran or artifact.contract.buffers):
            cause = self._refusals.get(
                label, "no sizes were found that meet its contract, its `inputs` and the size limit"
            )
            return result._replace(status="unchecked", reason=f"no case could run: {cause}"), None
        if self._lack:
            return result._replace(status="unchecked", reason=f"{ONLY_MEMORY}; {self._lack}"), None
        if label in self._unjudged:
            return result._replace(status="unchecked", reason=self._unjudged[label]), None
        if label != self._itself:
            return result, None
        if is_reference or len(self._subject.kernel) > 1 or artifact.variant.stages:
            return result._replace(status="reference"), None
        return result._replace(
            status="unchecked", reason=f"{ONLY_MEMORY}; it has no other build, and names no reference"
        ), None
