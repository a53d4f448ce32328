"""The commands that make registries."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import kerndex
from kerndex import display
from kerndex.cli import options

if TYPE_CHECKING:
    from kerndex.registry.builder import BuildReport


@click.command()
@click.argument(
    "files", nargs=-1, type=options.PATH, metavar="[FILE]...", help="A .c, .cpp, .cu or .ptx file with kernels."
)
@click.option("--output", "-o", type=options.PATH, default="kernels.toml", help="The manifest, or - to print a draft.")
@click.option("--arch", help="The GPU to compile a .cu file for; by default sm_75.")
@click.option("--flag", "flags", multiple=True, help="For the compiler, with paths from the manifest; repeatable.")
def init(files: Sequence[Path], output: Path, arch: str | None, flags: Sequence[str]) -> None:
    """Draft a manifest for these files. With none, make a small project that builds and runs."""
    from kerndex import starting
    from kerndex.registry import drafting, starter

    if not files and (arch or flags or str(output) == "-"):
        raise kerndex.ArgumentMismatch("--arch, --flag and -o - go with a FILE")
    if not output.parent.is_dir() and files:
        raise kerndex.NotFound(f"there is no folder {output.parent}")
    made = {output: drafting.draft(files, output.parent, arch, (*flags,))} if files else starting.project(output)
    if str(output) == "-":
        print(made[output], end="")
        return
    starting.write_new(made)
    print(f"wrote {', '.join(map(str, made))}. {'Check the lines that it marks, then' if files else 'Next'}:")
    print(f"  kerndex build {shlex.quote(str(output))}")
    if not files:
        registry = shlex.quote(f"{output.stem}.kdx")
        print(f"  kerndex run {registry} {starter.KERNEL} --backend cpu 'x=[1,2]' 'y=[10,10]' a=2")


@click.command()
@click.argument(
    "manifests",
    nargs=-1,
    required=True,
    metavar="MANIFEST...",
    help="A TOML file of kernels, or std for the standard library.",
)
@click.option(
    "--output", "-o", type=options.NEW_FILE, help="The registry; by default the last manifest's name, as .kdx."
)
@options.formats
@options.compress
@click.option("--jobs", "-j", type=click.IntRange(1), help="Compilers at once; by default one a core.")
def build(
    manifests: Sequence[str], output: Path | None, formats: Sequence[str], compress: bool, jobs: int | None
) -> None:
    """Compile a manifest's kernels into a registry file."""
    output = output or Path(f"{Path(manifests[-1]).stem}.kdx")
    from kerndex.registry.toolchain import find_nvcc

    if [*manifests] == ["std"] and not formats and not find_nvcc():
        print("nvcc was not found, so the library is built for the CPU alone", file=sys.stderr)
        formats = ["cpu_object"]
    with display.progress() as progress:
        report = kerndex.build(manifests, output, formats=formats, compress=compress, jobs=jobs, progress=progress)
    print(f"{output}: {_summary(report)} ({report.compiled} compiled, {report.reused} up to date)")
    if report.unchecked:
        print(
            f"the parameters of {display.count(len(report.unchecked), 'variant')}, such as {report.unchecked[0]}, "
            "are taken on trust; compile the entry with -g to have them checked",
            file=sys.stderr,
        )


@click.command("import")
@click.argument(
    "bundles",
    nargs=-1,
    required=True,
    type=options.PATH,
    metavar="PATH...",
    help="An eagle bundle's folder or manifest.json.",
)
@click.option(
    "--output", "-o", type=options.NEW_FILE, help="The registry; by default the first folder's name, as .kdx."
)
@click.option("--arch", help="What the host libraries were compiled for; by default this machine's level.")
@click.option("--shape", "shapes", multiple=True, metavar="NAME=SHAPE", help="A table's, such as t=4,3; repeatable.")
@click.option("--prefix", default="eagle.", help="What stands before each plugin's id.")
@click.option("--version", type=click.IntRange(1, 2**32 - 1), default=1, help="The kernels' version.")
@options.formats
@options.compress
def import_(
    bundles: Sequence[Path],
    output: Path | None,
    arch: str | None,
    shapes: Sequence[str],
    prefix: str,
    version: int,
    formats: Sequence[str],
    compress: bool,
) -> None:
    """Turn hawk's eagle plugin bundles into a registry file."""
    from kerndex.formats.expressions import split_list

    def warn(text: str) -> None:
        print(display.printable(text), file=sys.stderr)

    given = {name.strip(): split_list(text.strip("[] ")) for name, _, text in (each.partition("=") for each in shapes)}
    kernels = kerndex.from_eagle(
        bundles, arch=arch, formats=formats, shapes=given, prefix=prefix, version=version, warn=warn
    )
    folder = (bundles[0] if bundles[0].is_dir() else bundles[0].parent).resolve()
    output = output or Path(f"{folder.name or 'eagle'}.kdx")
    for bundle in bundles:
        if output.suffix == ".json" and output.parent.resolve() in (bundle.resolve(), bundle.resolve().parent):
            raise kerndex.ArgumentMismatch(f"the output, {output}, could be one of the bundle's own files")
    report = kerndex.build(kernels, output, compress=compress)
    print(f"{output}: {display.count(len(kernels), 'kernel')}, {_summary(report)}")


def _summary(report: "BuildReport") -> str:
    return f"{display.count(report.variants, 'variant')}, {display.size(report.size)}"
