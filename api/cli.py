"""The command line. Each command imports what it needs, so that the quick ones start quickly."""

import json
import os
import signal
import sys
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

import kerndex
from kerndex import cli_building, cli_conform, cli_sharing, display
from kerndex.cli_options import AsJson, Lock, Name, Source, Trusted
from kerndex.formats.architectures import CUDA_FORMATS, LAUNCHED_FORMATS
from kerndex.formats.deadlines import DEFAULT_DEADLINE
from kerndex.opening import is_static, spare_source
from kerndex.registry.files import is_url

app = typer.Typer(
    help="Keep prebuilt compute kernels in one indexed file, serve them, and launch them by name.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def main() -> None:
    status: object = 1
    try:
        app(prog_name="kerndex")
    except kerndex.Error as error:
        print(display.printable(f"error ({error.code}): {error}"), file=sys.stderr)
    except OSError as error:
        about = f": {error.filename}" if error.filename else ""
        print(display.printable(f"error: {error.strerror or error}{about}"), file=sys.stderr)
    except SystemExit as ending:
        status = ending.code
    if "ray" in sys.modules:  # If its head is gone, its own way out waits for a minute, or crashes.
        sys.stderr.flush()
        os._exit(bool(status))
    raise SystemExit(status)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kerndex {kerndex.__version__}")  # type: ignore[attr-defined]
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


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
def show(
    source: Source,
    kernel: Name,
    device: Annotated[
        str | None, typer.Option(help="Judge the variants for this device, such as sm_86, not this machine's.")
    ] = None,
    driver: Annotated[str | None, typer.Option(help="The CUDA version of that GPU's driver, such as 12.4.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a kernel's contract and variants, which of them would run, and why the others would not."""
    from kerndex.launch import machine, plugins

    artifacts = (registry := kerndex.open(source)).artifacts(kernel)
    if device:
        devices, gpu_problem = {device: kerndex.Device.of(device, driver)}, None
    elif driver:
        raise kerndex.ArgumentMismatch("--driver goes with --device")
    else:
        devices, gpu_problem = machine.devices(
            any(artifact.format in (*CUDA_FORMATS, "pipeline") for artifact in artifacts)
        )
        if any(artifact.format not in LAUNCHED_FORMATS for artifact in artifacts) and plugins.outside_names():
            from kerndex.launch.outside import outside_devices

            devices |= outside_devices()[0]
    verdicts = display.judge(registry, artifacts, devices, gpu_problem)
    if as_json:
        print(json.dumps({"artifacts": [{**each.record, "verdicts": verdicts[each]} for each in artifacts]}))
    else:
        print(display.printable("\n".join(display.describe(artifacts, verdicts))))


@app.command()
def verify(source: Source, trust: Trusted = None, lock: Lock = None, as_json: AsJson = False) -> None:
    """Check every checksum, digest, contract and signature."""
    sizes = [artifact.size for artifact in kerndex.open(source, trust=trust, lock=lock).verify()]
    summary = f"{source}: intact, {display.count(len(sizes), 'variant')}, {display.size(sum(sizes))} of payloads"
    print(json.dumps({"variants": len(sizes), "payload_bytes": sum(sizes)}) if as_json else summary)


@app.command()
def get(
    source: Source,
    kernel: Name,
    format: Annotated[str, typer.Option(help="A format, or a backend for its default format.")] = "cpu_object",
    arch: Annotated[str | None, typer.Option(help="By default, the most portable.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
    trust: Trusted = None,
    lock: Lock = None,
) -> None:
    """Write out a payload."""
    from kerndex.registry.files import replacing

    artifact = kerndex.open(source, trust=trust, lock=lock).get(kernel, None, format, arch)
    if output and str(output) != "-":
        spare_source(source, output)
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
    backend: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or one that is installed.")],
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
    trust: Trusted = None,
    lock: Lock = None,
) -> None:
    """Launch a kernel once: in this process from a file, on the server from a server's URL."""
    from kerndex import running

    if output:
        spare_source(source, output)
    session: kerndex.Session
    if is_url(source) and not here and not is_static(source):
        if lock:
            raise kerndex.ArgumentMismatch("--lock goes with --here: a server runs the build that it has now")
        session = kerndex.connect(
            source, backend, deadline=DEFAULT_DEADLINE if deadline is None else deadline, trust=trust
        )
    elif deadline is not None:
        raise kerndex.ArgumentMismatch("--deadline is for a launch on a server, where a kernel can be stopped")
    else:
        session = kerndex.open(source, trust=trust, lock=lock).on(backend)
    # Python would hold Ctrl-C back until the kernel returns, which it may never do.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with session:
        outputs = running.run(session.kernel(kernel), arguments or ())
    if output:
        running.save(outputs, output)
    else:
        print(running.spell(outputs))


@app.command()
def serve(
    registry: Annotated[Path, typer.Argument(help="A .kdx file.")],
    host: Annotated[str, typer.Option(help="Beyond loopback, KERNDEX_TOKEN must be set.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8470,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="A device's workers for HTTP launches; by default one a core, or one a GPU. On Ray, the most actors.",
        ),
    ] = None,
    spares: Annotated[
        int | None, typer.Option(min=1, help="Fresh workers kept ready; by default two for the CPU, one for a GPU.")
    ] = None,
    processes: Annotated[int, typer.Option(min=1, max=256, help="Processes that answer HTTP on the one port.")] = 1,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Put the workers on this Ray cluster.")] = None,
    is_direct: Annotated[
        bool, typer.Option("--ray-direct", help="Send connections straight to their nodes, without TLS.")
    ] = False,
    limits: Annotated[
        list[str] | None,
        typer.Option(
            "--limit", metavar="NAME=VALUE", help="Such as body=1GiB or queue=100; repeatable. See docs/limits.md."
        ),
    ] = None,
    readable: Annotated[
        list[Path] | None, typer.Option("--allow-read", exists=True, help="Let kernels read this too; repeatable.")
    ] = None,
    passed: Annotated[
        list[str] | None, typer.Option("--pass-env", metavar="NAME", help="Give workers this variable; repeatable.")
    ] = None,
    unconfined: Annotated[
        bool, typer.Option("--unconfined", help="Let kernels use the network and all your files.")
    ] = False,
    trust: Trusted = None,
    create: Annotated[bool, typer.Option("--create", help="Start an empty registry, if there is none.")] = False,
    log_level: Annotated[Level, typer.Option(help="debug adds each HTTP launch and each worker's end.")] = Level.info,
) -> None:
    """Serve a registry, and launch its kernels on worker processes."""
    from kerndex.registry.vetting import trusted_keys
    from kerndex.registry.writer import write_registry
    from kerndex.service import logs, server
    from kerndex.service.settings import Settings, parse_limits

    chosen = parse_limits([os.environ.get("KERNDEX_LIMITS", ""), *(limits or ())])
    allowed = (*map(str, readable or ()),), (*(passed or ()),)
    settings = Settings(
        chosen, workers, spares, not unconfined, *allowed, trusted_keys(trust), processes, ray, is_direct
    )
    if create and not os.path.lexists(registry):
        write_registry(registry, [])

    def announce(url: str, keys: int) -> None:
        print(f"serving {registry} ({display.count(keys, 'key')}) at {url}", flush=True)

    with logs.logging_to_stderr(log_level):
        server.serve(registry, host, port, settings, announce)


app.add_typer(cli_building.app)
app.add_typer(cli_sharing.app)
app.add_typer(cli_conform.app)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show what this machine can build and run."""
    from kerndex.doctor import examine, lines

    report = examine()
    print(json.dumps(report) if as_json else display.printable("\n".join(lines(report))))
