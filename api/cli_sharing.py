"""The commands that publish, copy, compare, pin and sign registries."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import kerndex
from kerndex import display
from kerndex.cli_options import Arches, AsJson, Lock, Names, Prefixes, Source, Trusted

app = typer.Typer()


@app.command()
def push(
    registry: Annotated[str, typer.Argument(metavar="FILE", help="A .kdx file.")],
    url: Annotated[str, typer.Argument(help="A server that has the token in KERNDEX_PUBLISH_TOKEN.")],
    rebuilt: Annotated[bool, typer.Option("--rebuilt", help="Replace payloads whose contract is the same.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add a file's kernels to a running server, all or none."""
    with display.progress() as progress:
        report = kerndex.push(registry, url, rebuilt=rebuilt, progress=progress)._asdict()
    told = ", ".join(f"{number:,} {outcome}" for outcome, number in report.items() if number) or "nothing to do"
    print(json.dumps(report) if as_json else f"pushed {display.count(sum(report.values()), 'variant')}: {told}")


@app.command()
def pull(
    source: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="The registry to write.")],
    kernels: Names = None,
    prefixes: Prefixes = None,
    arches: Arches = None,
    trust: Trusted = None,
    lock: Lock = None,
) -> None:
    """Copy a registry, or a part of it, into one file."""
    with display.progress() as progress:
        part: dict[str, Any] = {"kernels": kernels or (), "prefix": prefixes or (), "arch": arches or ()}
        report = kerndex.pull(source, output, **part, trust=trust, lock=lock, progress=progress)
    display.tell_part(output, report)


@app.command()
def lock(
    source: Source,
    kernels: Names = None,
    prefixes: Prefixes = None,
    arches: Arches = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The lock file to write.")] = Path("kerndex.lock"),
    trust: Trusted = None,
) -> None:
    """Pin kernels' versions and digests in a lock file."""
    if str(output) == "-":
        raise kerndex.ArgumentMismatch("-o needs a file's name")
    report = kerndex.lock(source, output, kernels=kernels or (), prefix=prefixes or (), arch=arches or (), trust=trust)
    display.tell_part(output, report)


@app.command()
def diff(
    old: Annotated[str, typer.Argument(help="What was released: a file or a URL.")],
    new: Annotated[str, typer.Argument(help="What is to be released.")],
    rebuilt: Annotated[bool, typer.Option("--rebuilt", help="Let payloads change under the same contract.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what changed. Exits with 1 if a contract or a payload did so without a new version."""
    changes = kerndex.diff(old, new)
    breaking = sum(change.breaks(rebuilt) for change in changes)
    if as_json:
        print(json.dumps({"changes": [{**each._asdict(), "breaks": each.breaks(rebuilt)} for each in changes]}))
    else:
        lines = [f"{change.kind:<9} {change}" for change in changes]
        print("\n".join(map(display.printable, lines)) or "no differences")
    if breaking:
        sys.stdout.flush()
        raise kerndex.Conflict(f"{display.count(breaking, 'variant')} changed without a new version")


@app.command()
def keygen(name: Annotated[Path, typer.Argument(help="Writes NAME.key and NAME.pub.")] = Path("kerndex")) -> None:
    """Make an Ed25519 key pair for signing."""
    from kerndex.registry.keyfiles import read_public

    private, public = kerndex.keygen(name)
    print(f"wrote {private}, which signs and must stay secret, and {public}, for those who are to trust it")
    print(f"`kerndex show` lists its signatures as {min(read_public([public]))}")


@app.command()
def sign(
    registry: Annotated[str, typer.Argument(metavar="FILE", help="A .kdx file.")],
    key: Annotated[Path, typer.Option(help="A private key.")] = Path("kerndex.key"),
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, the file itself.")] = None,
) -> None:
    """Sign every variant's contract and payload digest."""
    with display.progress() as progress:
        signed = kerndex.sign(registry, key, output, progress=progress)
    print(f"{output or registry}: {display.count(signed, 'variant')} signed")
