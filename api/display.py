"""What the command line shows people."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerndex.formats.architectures import LAUNCHED_FORMATS
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import NotFound, Unavailable
from kerndex.formats.keys import PIPELINE

if TYPE_CHECKING:
    from kerndex.formats.devices import Device
    from kerndex.opening import Registry
    from kerndex.registry.progress import Progress
    from kerndex.sharing import PullReport

Verdicts = dict[KernelCallArtifact, list[dict[str, Any]]]
"""For each variant, what each device that takes its format makes of it."""

_LABEL = 12
_ONE_A_LINE = ("args", "where", "static", "signed_by", "scratch", "stages", "derivatives")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1024 or unit == "GiB":
            break
        number /= 1024
    return f"{number:.{unit != 'B':d}f} {unit}"


def tell_part(output: Path, report: "PullReport") -> None:
    taken = f", {size(output.stat().st_size)}" if output.is_file() else ""
    print(f"{output}: {count(report.kernels, 'kernel')}, {count(report.variants, 'variant')}{taken}")
    if report.left_out:
        others = f" and {count(len(report.left_out) - 5, 'other')}" * (len(report.left_out) > 5)
        print(
            printable(f"left out, with no variant for that device: {', '.join(report.left_out[:5])}{others}"),
            file=sys.stderr,
        )


def printable(text: str) -> str:
    """Text from a registry or a server must not be able to steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def judge(
    registry: "Registry",
    artifacts: Sequence[KernelCallArtifact],
    devices: Mapping[str, "Device"],
    gpu_problem: str | None,
) -> Verdicts:
    from kerndex.formats.choice import rank

    verdicts: Verdicts = {artifact: [] for artifact in artifacts}
    for backend, device in devices.items():
        fitting, rejected = rank((each for each in artifacts if each.format in (*device.formats, PIPELINE)), device)
        if artifacts[0].format == PIPELINE:
            try:
                registry.choose(artifacts[0].key.name, device=device)
            except (NotFound, Unavailable) as error:
                fitting, rejected = [], {artifacts[0]: str(error).removeprefix(f"{artifacts[0].key.name}: ")}
        for artifact in (*fitting, *rejected):
            reason = rejected.get(artifact)
            if artifact in fitting[1:]:
                reason = f"fits, but {fitting[0].format} {fitting[0].arch} comes first"
            verdict = {"backend": backend, "device": str(device), "chosen": not reason, "fits": artifact in fitting}
            verdicts[artifact].append({**verdict, "reason": reason})
    for artifact, found in verdicts.items():
        if not found:
            launches = artifact.format in LAUNCHED_FORMATS
            reason = gpu_problem if launches and gpu_problem else "is for another backend"
            reason = reason if launches else "is stored and served; launching it needs a backend from another package"
            found.append({"backend": None, "device": None, "chosen": False, "fits": False, "reason": reason})
    return verdicts


def describe(artifacts: Sequence[KernelCallArtifact], verdicts: Verdicts) -> Iterator[str]:
    from kerndex.formats.signing import signers

    first = artifacts[0].variant
    yield first.key.name
    yield from (f"  {line}" for line in first.doc.splitlines())
    yield from _fields(first.contract.to_data(), "args", "bounds", "where", "in_place")
    links = [f"{each.kernel}, the {each.kind} for {', '.join(each.wrt)}" for each in first.derivatives]
    yield from _fields({**first.to_data(), "derivatives": links}, "derivative", "derivatives", "reference", "inputs")
    for artifact in artifacts:
        yield f"\n{artifact.format} {artifact.arch}, {size(artifact.size)}"
        for verdict in verdicts[artifact]:
            word = "chosen" if verdict["chosen"] else "not used" if verdict["fits"] else "rejected"
            device = verdict["device"] and f"on {verdict['device']}"
            yield f"  {word:<{_LABEL}} {': '.join(filter(None, [device, verdict['reason']]))}"
        record = {**artifact.variant.to_data(), "sha256": artifact.sha256, "signed_by": signers(artifact)}
        if artifact.format == PIPELINE:
            record["stages"] = [f"{stage['kernel']}({_plain(stage['args'])})" for stage in record["stages"]]
            yield from _fields(record, "scratch", "stages", "sha256", "signed_by")
            continue
        yield from _fields(
            record, "entry", "abi", "count", "params", "checked", "static", "grid", "block", "cluster", "shared"
        )
        yield from _fields(
            record, "align", "requires", "ptx_version", "cuda_version", "push_constants", "sha256", "signed_by"
        )


def _fields(record: dict[str, Any], *names: str) -> Iterator[str]:
    for name in names:
        if value := record.get(name):
            lines = filter(
                None,
                value if name in _ONE_A_LINE else [_plain(value)],
            )
            yield from (f"  {name if index == 0 else '':<{_LABEL}} {line}" for index, line in enumerate(lines))


def _plain(value: Any, nested: bool = False) -> str:
    if isinstance(value, dict):
        text = ", ".join(f"{name} = {_plain(each, True)}" for name, each in value.items() if each != [])
        return f"{{{text}}}" if nested else text
    if isinstance(value, list):
        text = ", ".join(_plain(each, True) for each in value)
        return f"[{text}]" if nested else text
    return str(value)


@contextmanager
def progress() -> Iterator["Progress"]:
    """On stderr: notes always, and a bar if it is a terminal."""
    from rich import progress as bars
    from rich.console import Console

    from kerndex.registry.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())

    class Shown(Progress):
        def stage(self, name: str, steps: int) -> None:
            bar.reset(task, description=name, total=steps)

        def step(self, note: str = "") -> None:
            if note:
                console.print(note)
            bar.advance(task)

    bar = bars.Progress(*columns, console=console, transient=True)
    task = bar.add_task("reading", total=None)
    with bar if sys.stderr.isatty() else nullcontext():
        yield Shown()
