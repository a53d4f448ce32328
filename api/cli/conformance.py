"""The command that tests a registry's kernels on this machine."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import kerndex
from kerndex import display
from kerndex.cli import options
from kerndex.formats.sizes import CONFORM_SIZE, parse_size
from kerndex.opening import spare_source
from kerndex.registry.files import replacing

if TYPE_CHECKING:
    from kerndex.launch.conformance.gate import Result


@click.command()
@options.source
@options.kernels
@click.option("--backend", help="cpu, cuda, cuda:N, or one that is installed.")
@options.prefixes
@click.option("--size", default=f"{CONFORM_SIZE >> 20}MiB", help="The most that a launch's buffers take.")
@click.option("--seed", type=int, default=0, help="Another gives other data and sizes.")
@click.option("--deadline", type=float, default=10, help="Seconds for a launch.")
@click.option("--strict", is_flag=True, help="Fail if a kernel could not be checked.")
@click.option("--output", "-o", type=options.NEW_FILE, help="Write the certificate here.")
@click.option("--save", type=options.PATH, metavar="FOLDER", help="Write failing inputs here, as .npz.")
@click.option("--check", type=options.PATH, metavar="FILE", help="Only tell if this certificate holds.")
@options.trust
@options.as_json
def conform(
    source: str,
    kernels: Sequence[str],
    backend: str | None,
    prefixes: Sequence[str],
    size: str,
    seed: int,
    deadline: float,
    strict: bool,
    output: Path | None,
    save: Path | None,
    check: Path | None,
    trust: list[Path] | None,
    as_json: bool,
) -> None:
    """Run every variant that this machine can against its reference. Exits with 1 if one fails."""
    if check:
        if backend or kernels or prefixes or output or strict:
            raise kerndex.ArgumentMismatch("--check takes only SOURCE: the certificate says what was run, and where")
        held = kerndex.check_certificate(check, source, trust=trust)
        scope = ", ".join([*held["settings"]["kernels"], *(f"{each}*" for each in held["settings"]["prefix"])]) or "all"
        print(display.printable(f"{check} holds for {scope} of {source}, {_summary(held)}"))
        return
    if not backend:
        raise kerndex.ArgumentMismatch("--backend is missing: cpu, cuda or cuda:N")
    if output:
        spare_source(source, output)
        if not output.parent.is_dir():
            raise kerndex.NotFound(f"there is no folder {output.parent}")
    options: dict[str, Any] = {"kernels": kernels, "prefix": prefixes, "size": parse_size("--size", size)}
    options |= {"seed": seed, "deadline": deadline, "strict": strict, "save": save, "trust": trust}
    certificate = kerndex.conform(source, backend, **options, report=(lambda result: None) if as_json else _tell)
    if output:
        with replacing(output) as file:
            file.write(f"{json.dumps(certificate, indent=1)}\n".encode())
    print(json.dumps(certificate) if as_json else display.printable(_summary(certificate)))
    if not certificate["passed"]:
        sys.exit(1)


def _summary(certificate: dict[str, Any]) -> str:
    counts = Counter(each.get("status") for each in certificate["results"])
    told = ", ".join(f"{counts[status]:,} {status}" for status in ("passed", "failed", "unchecked", "reference"))
    return f"on {certificate['device']['name']}: {told}"


def _tell(result: "Result") -> None:
    subject = " ".join(filter(None, result[:3]))
    extent = f"{display.count(result.cases, 'case')}, up to {display.size(result.largest_bytes)}"
    extent += f"; {result.left_out:,} left out" * bool(result.left_out)
    print(display.printable(f"{result.status:<10} {subject}: {result.reason or extent}"), flush=True)
