"""The commands that launch kernels: once, or for clients."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

import click

import kerndex
from kerndex import display
from kerndex.cli import options
from kerndex.formats.deadlines import DEFAULT_DEADLINE
from kerndex.opening import is_static, spare_source
from kerndex.registry.files import is_url


@click.command()
@options.source
@options.kernel
@click.option("--backend", required=True, help="cpu, cuda, cuda:N, or one that is installed.")
@click.argument("arguments", nargs=-1, metavar="[NAME=VALUE]...", help="A .npy file, a JSON list or a scalar.")
@click.option("--output", "-o", type=options.NEW_FILE, help="A .npz or .npy file; by default the outputs are printed.")
@click.option("--here", is_flag=True, help="With a URL, fetch the kernel and run it here.")
@click.option("--deadline", type=float, help="Seconds that a launch on a server may take; by default 30.")
@options.trust
@options.lock
def run(
    source: str,
    kernel: str,
    backend: str,
    arguments: Sequence[str],
    output: Path | None,
    here: bool,
    deadline: float | None,
    trust: list[Path] | None,
    lock: Path | None,
) -> None:
    """Launch a kernel once. From a server's URL it runs there, and from a file in this process."""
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
        outputs = running.run(session.kernel(kernel), arguments)
    if output:
        running.save(outputs, output)
    else:
        print(running.spell(outputs))


@click.command()
@click.argument("registry", type=options.PATH, help="A .kdx file.")
@click.option("--host", default="127.0.0.1", help="Beyond loopback, KERNDEX_TOKEN must be set.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, help="0 takes any free port.")
@click.option(
    "--workers",
    type=click.IntRange(1),
    help="A device's workers for HTTP launches; by default one a core, or one a GPU. On Ray, the most actors.",
)
@click.option(
    "--spares", type=click.IntRange(1), help="Fresh workers kept ready; by default two for the CPU, one for a GPU."
)
@click.option("--processes", type=click.IntRange(1, 256), default=1, help="Processes that answer HTTP on the one port.")
@click.option("--ray", metavar="ADDRESS", help="Put the workers on this Ray cluster.")
@click.option("--ray-direct", "is_direct", is_flag=True, help="Send connections straight to their nodes, without TLS.")
@click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME=VALUE",
    help="Such as body=1GiB or queue=100; repeatable. See docs/limits.md.",
)
@click.option(
    "--allow-read",
    "readable",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Let kernels read this too; repeatable.",
)
@click.option("--pass-env", "passed", multiple=True, metavar="NAME", help="Give workers this variable; repeatable.")
@click.option("--unconfined", is_flag=True, help="Let kernels use the network and all your files.")
@options.trust
@click.option("--create", is_flag=True, help="Start an empty registry, if there is none.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="debug adds each HTTP launch and each worker's end.",
)
def serve(
    registry: Path,
    host: str,
    port: int,
    workers: int | None,
    spares: int | None,
    processes: int,
    ray: str | None,
    is_direct: bool,
    limits: Sequence[str],
    readable: Sequence[Path],
    passed: Sequence[str],
    unconfined: bool,
    trust: list[Path] | None,
    create: bool,
    log_level: str,
) -> None:
    """Serve a registry, and launch its kernels on worker processes."""
    from kerndex.registry.vetting import trusted_keys
    from kerndex.registry.writer import write_registry
    from kerndex.service import logs, server
    from kerndex.service.settings import Settings, parse_limits

    chosen = parse_limits([os.environ.get("KERNDEX_LIMITS", ""), *limits])
    allowed = (*map(str, readable),), (*passed,)
    settings = Settings(
        chosen, workers, spares, not unconfined, *allowed, trusted_keys(trust), processes, ray, is_direct
    )
    if create and not os.path.lexists(registry):
        write_registry(registry, [])

    def announce(url: str, keys: int) -> None:
        print(f"serving {registry} ({display.count(keys, 'key')}) at {url}", flush=True)

    with logs.logging_to_stderr(log_level):
        server.serve(registry, host, port, settings, announce)
