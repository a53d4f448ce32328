"""The commands that publish, copy, compare, pin and sign registries."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import kerndex
from kerndex import display
from kerndex.cli import options


@click.command()
@click.argument("registry", metavar="FILE", help="A .kdx file.")
@click.argument("url", help="A server that has the token in KERNDEX_PUBLISH_TOKEN.")
@click.option("--rebuilt", is_flag=True, help="Replace payloads whose contract is the same.")
@options.as_json
def push(registry: str, url: str, rebuilt: bool, as_json: bool) -> None:
    """Add a file's kernels to a running server, all or none."""
    with display.progress() as progress:
        report = kerndex.push(registry, url, rebuilt=rebuilt, progress=progress)._asdict()
    told = ", ".join(f"{number:,} {outcome}" for outcome, number in report.items() if number) or "nothing to do"
    print(json.dumps(report) if as_json else f"pushed {display.count(sum(report.values()), 'variant')}: {told}")


@click.command()
@options.source
@click.option("--output", "-o", required=True, type=options.PATH, help="The registry to write.")
@options.kernels
@options.prefixes
@options.arches
@options.trust
@options.lock
def pull(
    source: str,
    output: Path,
    kernels: Sequence[str],
    prefixes: Sequence[str],
    arches: Sequence[str],
    trust: list[Path] | None,
    lock: Path | None,
) -> None:
    """Copy a registry, or a part of it, into one file."""
    with display.progress() as progress:
        part: dict[str, Any] = {"kernels": kernels, "prefix": prefixes, "arch": arches}
        report = kerndex.pull(source, output, **part, trust=trust, lock=lock, progress=progress)
    display.tell_part(output, report)


@click.command()
@options.source
@options.kernels
@options.prefixes
@options.arches
@click.option("--output", "-o", type=options.NEW_FILE, default="kerndex.lock", help="The lock file to write.")
@options.trust
def lock(
    source: str,
    kernels: Sequence[str],
    prefixes: Sequence[str],
    arches: Sequence[str],
    output: Path,
    trust: list[Path] | None,
) -> None:
    """Pin kernels' versions and digests in a lock file."""
    report = kerndex.lock(source, output, kernels=kernels, prefix=prefixes, arch=arches, trust=trust)
    display.tell_part(output, report)


@click.command()
@click.argument("old", help="What was released: a file or a URL.")
@click.argument("new", help="What is to be released.")
@click.option("--rebuilt", is_flag=True, help="Let payloads change under the same contract.")
@options.as_json
def diff(old: str, new: str, rebuilt: bool, as_json: bool) -> None:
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


@click.command()
@click.argument("name", type=options.PATH, default="kerndex", help="Writes NAME.key and NAME.pub.")
def keygen(name: Path) -> None:
    """Make an Ed25519 key pair for signing."""
    from kerndex.registry.keyfiles import read_public

    private, public = kerndex.keygen(name)
    print(f"wrote {private}, which signs and must stay secret, and {public}, for those who are to trust it")
    print(f"`kerndex show` lists its signatures as {min(read_public([public]))}")


@click.command()
@click.argument("registry", metavar="FILE", help="A .kdx file.")
@click.option("--key", type=options.PATH, default="kerndex.key", help="A private key.")
@click.option("--output", "-o", type=options.NEW_FILE, help="By default, the file itself.")
def sign(registry: str, key: Path, output: Path | None) -> None:
    """Sign every variant's contract and payload digest."""
    with display.progress() as progress:
        signed = kerndex.sign(registry, key, output, progress=progress)
    print(f"{output or registry}: {display.count(signed, 'variant')} signed")
