"""The command line. Each command imports what it needs, so that the quick ones start quickly."""

import json
import signal
import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

import kerndex
from kerndex import display
from kerndex.opening import is_url

app = typer.Typer(
    help="Keep prebuilt compute kernels in one indexed file, serve them, and launch them by name.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(metavar="SOURCE", help="A .kdx file, or a server's URL.")]
Name = Annotated[str, typer.Argument(metavar="KERNEL", help="demo.saxpy.v1, or demo.saxpy for the latest.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def main() -> None:
    try:
        app(prog_name="kerndex")
    except kerndex.Error as error:
        sys.exit(display.printable(f"error ({error.code}): {error}"))
    except OSError as error:
        sys.exit(
            display.printable(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}")
        )


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kerndex {version('kerndex')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def build(
    manifest: Annotated[Path, typer.Argument(help="A TOML file that lists the kernels.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The registry; by default the manifest's name, as .kdx.")
    ] = None,
    formats: Annotated[list[str] | None, typer.Option("--format", help="Build only this format; repeatable.")] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Compilers at once; by default one a core.")
    ] = None,
) -> None:
    """Compile a manifest's kernels into a registry file."""
    output = output or Path(f"{manifest.stem}.kdx")
    with display.progress() as progress:
        report = kerndex.build(manifest, output, formats=formats or (), jobs=jobs, progress=progress)
    print(
        f"{output}: {display.count(report.variants, 'variant')}, {display.size(report.size)} "
        f"({report.compiled} compiled, {report.reused} up to date)"
    )


@app.command()
def ls(
    source: Source,
    prefix: Annotated[str, typer.Option(help="Only targets that start with this.")] = "",
    as_json: AsJson = False,
) -> None:
    """List the kernels and their formats."""
    keys = kerndex.open(source).keys(prefix)
    if as_json:
        print(json.dumps({"kernels": [key._asdict() for key in keys]}))
        return
    for name, group in groupby(keys, key=lambda key: key.name):
        print(display.printable(f"{name:<32} {' '.join(key.format for key in group)}"))


@app.command()
def show(source: Source, kernel: Name, as_json: AsJson = False) -> None:
    """Show a kernel's contract and variants."""
    artifacts = kerndex.open(source).artifacts(kernel)
    if as_json:
        print(json.dumps({"artifacts": [artifact.record for artifact in artifacts]}))
    else:
        print(display.printable("\n".join(display.describe(artifacts))))


@app.command()
def verify(source: Source, as_json: AsJson = False) -> None:
    """Check every checksum, digest and contract."""
    sizes = [artifact.size for artifact in kerndex.open(source).verify()]
    summary = f"{source}: intact, {display.count(len(sizes), 'variant')}, {display.size(sum(sizes))} of payloads"
    print(json.dumps({"variants": len(sizes), "payload_bytes": sum(sizes)}) if as_json else summary)


@app.command()
def get(
    source: Source,
    kernel: Name,
    format: Annotated[str, typer.Option(help="A format, or a backend for its default format.")] = "cpu_object",
    arch: Annotated[str | None, typer.Option(help="By default, the most portable.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
) -> None:
    """Write out a payload."""
    from kerndex.registry.files import replacing

    artifact = kerndex.open(source).get(kernel, None, format, arch)
    if output and str(output) != "-":
        _spare_source(source, output)
        with replacing(output) as file:
            file.write(artifact.payload)
    elif sys.stdout.isatty() and b"\0" in bytes(artifact.payload[:1024]):
        raise kerndex.ArgumentMismatch(f"{artifact.format} is binary: name a file with -o, or redirect the output")
    else:
        sys.stdout.buffer.write(artifact.payload)


@app.command()
def run(
    source: Source,
    kernel: Name,
    backend: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="A .npy file, a JSON list or a scalar.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz or .npy file; by default the outputs are printed.")
    ] = None,
    here: Annotated[bool, typer.Option("--here", help="With a URL, fetch the kernel and run it here.")] = False,
    deadline: Annotated[
        float | None, typer.Option(help="Seconds that a launch on a server may take; by default 30.")
    ] = None,
) -> None:
    """Launch a kernel once: in this process from a file, on the server from a URL."""
    from kerndex import running
    from kerndex.service.wire import DEFAULT_DEADLINE

    if output:
        _spare_source(source, output)
    session: kerndex.Session
    if is_url(source) and not here:
        session = kerndex.connect(source, backend, deadline=DEFAULT_DEADLINE if deadline is None else deadline)
    elif deadline is not None:
        raise kerndex.ArgumentMismatch("--deadline is for a launch on a server, where a kernel can be stopped")
    else:
        session = kerndex.open(source).on(backend)
    # Python would hold Ctrl-C back until the kernel returns, which it may never do.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with session:
        outputs = running.run(session.kernel(kernel), arguments or ())
    if output:
        running.save(outputs, output)
    else:
        print("\n".join(f"{name} = {array}" for name, array in outputs.items()))


@app.command()
def serve(
    registry: Annotated[Path, typer.Argument(help="A .kdx file.")],
    host: Annotated[str, typer.Option(help="Beyond loopback, KERNDEX_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Workers for HTTP launches; by default one a core, and one a GPU.")
    ] = None,
) -> None:
    """Serve a registry, and launch its kernels on worker processes."""
    from kerndex.service import server

    def announce(url: str, keys: int) -> None:
        print(f"serving {registry} ({display.count(keys, 'key')}) at {url}", flush=True)

    server.serve(registry, host, port, workers, announce)


def _spare_source(source: str, output: Path) -> None:
    if output.exists() and Path(source).exists() and output.samefile(source):
        raise kerndex.ArgumentMismatch(f"the output, {output}, is the registry itself")
