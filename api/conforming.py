"""`kerndex conform`: the run over a registry, and the certificate that says what passed where."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.deadlines import check_deadline
from kerndex.formats.devices import Device
from kerndex.formats.errors import ArgumentMismatch, Conflict, NotFound, Unavailable
from kerndex.formats.keys import Name, split_backend
from kerndex.formats.sizes import CONFORM_SIZE
from kerndex.launch import machine
from kerndex.launch.conformance.cases import Case
from kerndex.launch.conformance.gate import Examination, Result
from kerndex.launch.conformance.slopes import Slopes
from kerndex.launch.conformance.subjects import Subject, subject_of, unsized, with_inputs
from kerndex.launch.conformance.worker import Worker
from kerndex.launch.plugins import BUILT_IN
from kerndex.opening import open_source, vetted
from kerndex.registry.files import File, open_input
from kerndex.registry.selection import Selection
from kerndex.registry.source import Source
from kerndex.registry.vetting import Trust
from kerndex.sharing import Words, listed

VERSION = 1


def conform(
    source: File,
    backend: str,
    *,
    kernels: Words = (),
    prefix: Words = (),
    size: int = CONFORM_SIZE,
    seed: int = 0,
    deadline: float = 10.0,
    strict: bool = False,
    save: File | None = None,
    token: str | None = None,
    trust: Trust = None,
    report: Callable[[Result], None] = lambda result: None,
) -> dict[str, Any]:
    """Run every variant that the backend's device can against its reference. Returns the certificate.

    `size` is the most bytes of buffers in a launch, and `deadline` its seconds. `save` is a folder for failing inputs.
    """
    if not size > 0:
        raise ArgumentMismatch("size must be above 0")
    deadline = check_deadline(deadline)
    device = _device(backend)
    asked = {"kernels": [*listed(kernels)], "prefix": [*listed(prefix)]}
    subjects = _subjects(vetted(open_source(source, token), trust, None), asked, device)
    judges = _judged(each.kernel for each in subjects)
    results = []
    with closing(Worker(deadline)) as worker:
        for subject in subjects:
            for result, case in _examine(
                subject, subject.kernel[0].key[:2] in judges, backend, worker, size, seed, deadline
            ):
                if case and save is not None:
                    _save(Path(save), subject, result, case)
                results.append(result)
                report(result)
    statuses = {each.status for each in results}
    return {
        "kerndex_certificate": VERSION,
        "passed": "failed" not in statuses and not (strict and "unchecked" in statuses),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "backend": backend,
        "device": _describe(device),
        "settings": {**asked, "size": size, "seed": seed, "strict": strict},
        "results": [each._asdict() for each in results],
    }


def check_certificate(
    certificate: File | Mapping[str, Any], source: File, *, token: str | None = None, trust: Trust = None
) -> dict[str, Any]:
    """Returns a certificate if it has passed, and is for this device and these very kernels. Else: `conflict`."""
    try:
        if not isinstance(certificate, Mapping):
            with open_input(certificate) as file:
                certificate = dict(json.load(file))
        if certificate["kerndex_certificate"] > VERSION:
            raise Unavailable("the certificate needs a newer kerndex")
        asked = {name: [*map(str, certificate["settings"][name])] for name in ("kernels", "prefix")}
        then = {
            (each["kernel"], each["format"], each["arch"]): dict(each["digests"]) for each in certificate["results"]
        }
        backend, named, has_passed = certificate["backend"], certificate["device"], certificate["passed"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise ArgumentMismatch(f"that is not a certificate as `kerndex conform` writes it: {cause}") from None
    if has_passed is not True:
        raise Conflict("the certificate is of a run that did not pass")
    if named != (here := _describe(device := _device(backend))):
        raise Conflict(f"the certificate is void: it is for {json.dumps(named)}, and this is {json.dumps(here)}")
    opened = vetted(open_source(source, token), trust, None)  # Its absence says nothing of the certificate.
    try:
        subjects = _subjects(opened, asked, device)
    except NotFound as error:
        raise Conflict(f"the certificate is void: {error}") from None
    now = {
        (variant[0].key.name, variant[0].format, variant[0].arch): subject.digests(variant)
        for subject in subjects
        for variant in subject.variants
    }
    for place in (*now, *(place for place, digests in then.items() if digests)):
        if (before := then.get(place, {})) != (after := now.get(place, {})):
            part = next(label for label in {**before, **after} if before.get(label) != after.get(label))
            change = "is new" if part not in before else "is gone" if part not in after else "has changed"
            raise Conflict(f"the certificate is void: {part} {change}")
    return dict(certificate)


def _examine(
    subject: Subject, is_reference: bool, backend: str, worker: Worker, size: int, seed: int, deadline: float
) -> Iterator[tuple[Result, Case | None]]:
    name, variant = subject.kernel[0].key.name, (subject.variants or [subject.kernel])[0][0].variant
    if not subject.variants:
        yield from [(Result(name, None, None, "unchecked", subject.lack), None)] * (not is_reference)
    elif reason := unsized(variant):
        for each in subject.variants:
            yield Result(name, each[0].format, each[0].arch, "unchecked", reason, digests=subject.digests(each)), None
    else:
        results = Examination(subject, backend, worker, size, seed, deadline).results(is_reference)
        yield from Slopes(subject, backend, worker, size, seed).results(results) if variant.derivative else results


def _subjects(opened: Source, asked: Mapping[str, list[str]], device: Device) -> list[Subject]:
    cpu = machine.cpu()
    (selection := Selection(opened, asked["kernels"], asked["prefix"], ())).count()
    judged = _judged(kernels := [*selection.kernels()])

    def narrowed(artifact: KernelCallArtifact) -> KernelCallArtifact:
        """A reference is tried on the inputs of a kernel that it judges, unless it has its own."""
        other = judged.get(artifact.key[:2])
        if (
            not other
            or "inputs" in artifact.record
            or "inputs" not in other.record
            or other.record["args"] != artifact.record["args"]
        ):
            return artifact
        return with_inputs(artifact, other.record["inputs"], is_default=True)

    return [subject_of(opened, [*map(narrowed, kernel)], device, cpu) for kernel in kernels]


def _judged(kernels: Iterable[list[KernelCallArtifact]]) -> dict[Name, KernelCallArtifact]:
    """For each kernel that is another's reference, one of those others."""
    named = ((first.variant.reference, first) for first, *_ in kernels)
    return {each.kernel: first for each, first in named if each and each.kernel and each.kernel != first.key[:2]}


def _device(backend: str) -> Device:
    kind, index = split_backend(backend)
    if kind not in BUILT_IN:
        from kerndex.launch.runtime import runtime

        return runtime(backend).backend.device
    found, problem = machine.devices(with_gpus=kind == "cuda")
    if not (device := found.get(f"cuda:{index}" if kind == "cuda" else kind)):
        raise Unavailable(f"{backend} cannot be used: {problem or f'there are {len(found) - 1} GPUs'}")
    return device


def _describe(device: Device) -> dict[str, Any]:
    return {"name": device.name, "arch": device.arch, "driver": device.driver and str(device.driver)}


def _save(folder: Path, subject: Subject, result: Result, case: Case) -> None:
    import numpy as np

    from kerndex import running
    from kerndex.launch.conformance.data import arguments

    folder.mkdir(parents=True, exist_ok=True)
    given = arguments((subject.primal if case.is_of_primal else subject.variants[0])[0].variant, case)
    arrays = {name: np.asarray(value) for name, value in given.items() if not isinstance(value, tuple)}
    running.save(arrays, folder / f"{result.kernel[-150:]}.{result.format}.{result.arch}.npz")
