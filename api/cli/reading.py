"""The commands that look into a registry, or at this machine."""

import json
import sys
from itertools import groupby
from pathlib import Path

import click

import kerndex
from kerndex import display
from kerndex.cli import options
from kerndex.formats.architectures import CUDA_FORMATS, LAUNCHED_FORMATS
from kerndex.opening import spare_source
from kerndex.registry.files import replacing


@click.command()
@options.source
@click.option("--prefix", default="", help="Only targets that start with this.")
@options.as_json
def ls(source: str, prefix: str, as_json: bool) -> None:
    """List the kernels and their formats."""
    keys = kerndex.open(source).keys(prefix)
    if as_json:
        print(json.dumps({"kernels": [key._asdict() for key in keys]}))
        return
    for name, group in groupby(keys, key=lambda key: key.name):
        print(display.printable(f"{name:<32} {' '.join(key.format for key in group)}"))


@click.command()
@options.source
@options.kernel
@click.option("--device", help="Judge the variants for this device, such as sm_86, not this machine's.")
@click.option("--driver", help="The CUDA version of that GPU's driver, such as 12.4.")
@options.as_json
def show(source: str, kernel: str, device: str | None, driver: str | None, as_json: bool) -> None:
    """Show a kernel's contract and variants. Each comes with whether it would run, or why not."""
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


@click.command()
@options.source
@options.trust
@options.lock
@options.as_json
def verify(source: str, trust: list[Path] | None, lock: Path | None, as_json: bool) -> None:
    """Check every checksum, digest, contract and signature."""
    sizes = [artifact.size for artifact in kerndex.open(source, trust=trust, lock=lock).verify()]
    summary = f"{source}: intact, {display.count(len(sizes), 'variant')}, {display.size(sum(sizes))} of payloads"
    print(json.dumps({"variants": len(sizes), "payload_bytes": sum(sizes)}) if as_json else summary)


@click.command()
@options.source
@options.kernel
@click.option("--format", default="cpu_object", help="A format, or a backend for its default format.")
@click.option("--arch", help="By default, the most portable.")
@click.option("--output", "-o", type=options.PATH, help="By default, standard output.")
@options.trust
@options.lock
def get(
    source: str,
    kernel: str,
    format: str,
    arch: str | None,
    output: Path | None,
    trust: list[Path] | None,
    lock: Path | None,
) -> None:
    """Write out a payload."""
    artifact = kerndex.open(source, trust=trust, lock=lock).get(kernel, None, format, arch)
    if output and str(output) != "-":
        spare_source(source, output)
        with replacing(output) as file:
            file.write(artifact.payload)
    elif sys.stdout.isatty() and b"\0" in bytes(artifact.payload[:1024]):
        raise kerndex.ArgumentMismatch(f"{artifact.format} is binary: name a file with -o, or redirect the output")
    else:
        sys.stdout.buffer.write(artifact.payload)


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """Show what this machine can build and run."""
    from kerndex.doctor import examine, lines

    report = examine()
    print(json.dumps(report) if as_json else display.printable("\n".join(lines(report))))
