"""What the command line shows people."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from kerndex.formats.artifact import KernelCallArtifact

if TYPE_CHECKING:
    from kerndex.registry.progress import Progress


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1024 or unit == "GiB":
            break
        number /= 1024
    return f"{number:.{unit != 'B':d}f} {unit}"


def printable(text: str) -> str:
    """Text from a registry or a server must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def describe(artifacts: Sequence[KernelCallArtifact]) -> Iterator[str]:
    first = artifacts[0].variant
    yield first.key.name
    yield from (f"  {line}" for line in first.doc.splitlines())
    yield from _fields(first.contract.to_data(), "args", "bounds", "where", "in_place")
    for artifact in artifacts:
        yield f"\n{artifact.format} {artifact.arch}, {size(artifact.size)}"
        record = {**artifact.variant.to_data(), "sha256": artifact.sha256}
        yield from _fields(record, "entry", "abi", "count", "params", "static", "grid", "block", "cluster")
        yield from _fields(record, "shared", "align", "requires", "push_constants", "sha256")


def _fields(record: dict[str, Any], *names: str) -> Iterator[str]:
    for name in names:
        if value := record.get(name):
            lines = value if name in ("args", "where", "static") else [_plain(value)]
            yield from (f"  {name if index == 0 else '':<9} {line}" for index, line in enumerate(lines))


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
