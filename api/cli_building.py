"""The commands that make registries."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import kerndex
from kerndex import display

if TYPE_CHECKING:
    from kerndex.registry.builder import BuildReport

app = typer.Typer()

Formats = Annotated[list[str] | None, typer.Option("--format", help="Only this format; repeatable.")]
Compress = Annotated[bool, typer.Option("--compress", help="Store the payloads with zstd.")]


@app.command()
def init(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="A .c, .cpp, .cu or .ptx file with kernels.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The manifest, or - to print a draft.")] = Path(
        "kernels.toml"
    ),
    arch: Annotated[str | None, typer.Option(help="The GPU to compile a .cu file for; by default sm_75.")] = None,
    flags: Annotated[
        list[str] | None, typer.Option("--flag", help="For the compiler, with paths from the manifest; repeatable.")
    ] = None,
) -> None:
    """Draft a manifest for these files. With none, make a small project that builds and runs."""
    from kerndex import starting
    from kerndex.registry import drafting, starter

    if not files and (arch or flags or str(output) == "-"):
        raise kerndex.ArgumentMismatch("--arch, --flag and -o - go with a FILE")
    if not output.parent.is_dir() and files:
        raise kerndex.NotFound(f"there is no folder {output.parent}")
    made = (
        {output: drafting.draft(files, output.parent, arch, (*(flags or ()),))} if files else starting.project(output)
    )
    if str(output) == "-":
        print(made[output], end="")
        return
    starting.write_new(made)
    print(f"wrote {', '.join(map(str, made))}. {'Check the lines that it marks, then' if files else 'Next'}:")
    print(f"  kerndex build {shlex.quote(str(output))}")
    if not files:
        registry = shlex.quote(f"{output.stem}.kdx")
        print(f"  kerndex run {registry} {starter.KERNEL} --backend cpu 'x=[1,2]' 'y=[10,10]' a=2")


@app.command()
def build(
    manifests: Annotated[
        list[str],
        typer.Argument(metavar="MANIFEST...", help="A TOML file of kernels, or std for the standard library."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The registry; by default the last manifest's name, as .kdx.")
    ] = None,
    formats: Formats = None,
    compress: Compress = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Compilers at once; by default one a core.")
    ] = None,
) -> None:
    """Compile a manifest's kernels into a registry file."""
    output = output or Path(f"{Path(manifests[-1]).stem}.kdx")
    from kerndex.registry.toolchain import find_nvcc

    if manifests == ["std"] and not formats and not find_nvcc():
        print("nvcc was not found, so the library is built for the CPU alone", file=sys.stderr)
        formats = ["cpu_object"]
    with display.progress() as progress:
        report = kerndex.build(
            manifests, output, formats=formats or (), compress=compress, jobs=jobs, progress=progress
        )
    print(f"{output}: {_summary(report)} ({report.compiled} compiled, {report.reused} up to date)")
    if report.unchecked:
        print(
            f"the parameters of {display.count(len(report.unchecked), 'variant')}, such as {report.unchecked[0]}, "
            "are taken on trust; compile the entry with -g to have them checked",
            file=sys.stderr,
        )


@app.command("import")
def import_(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="An eagle bundle's folder or manifest.json.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The registry; by default the first folder's name, as .kdx.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="What the host libraries were compiled for; by default this machine's level.")
    ] = None,
    shapes: Annotated[
        list[str] | None, typer.Option("--shape", metavar="NAME=SHAPE", help="A table's, such as t=4,3; repeatable.")
    ] = None,
    prefix: Annotated[str, typer.Option(help="What stands before each plugin's id.")] = "eagle.",
    version: Annotated[int, typer.Option(min=1, max=2**32 - 1, help="The kernels' version.")] = 1,
    formats: Formats = None,
    compress: Compress = False,
) -> None:
    """Turn eagle plugin bundles, as hawk writes them, into a registry file."""
    from kerndex.formats.expressions import split_list

    def warn(text: str) -> None:
        print(display.printable(text), file=sys.stderr)

    given = {
        name.strip(): split_list(text.strip("[] ")) for name, _, text in (each.partition("=") for each in shapes or ())
    }
    kernels = kerndex.from_eagle(
        bundles, arch=arch, formats=formats or (), shapes=given, prefix=prefix, version=version, warn=warn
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
