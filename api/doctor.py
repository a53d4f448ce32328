"""`kerndex doctor`: finds out what this machine can build and run, by building and running it."""

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import kerndex
from kerndex.formats.devices import Device
from kerndex.launch import machine
from kerndex.launch.outside import outside_devices
from kerndex.registry import starter, toolchain
from kerndex.registry.files import cache_folder

OK = "ok"


def examine() -> dict[str, Any]:
    devices, gpu_problem = machine.devices()
    outside, problems = outside_devices()
    gpus = [device for device in devices.values() if device.driver]
    cuda = {"cuda_ptx": toolchain.DEFAULT_ARCHES["cuda_ptx"], "cuda_cubin": gpus[0].arch if gpus else "sm_80"}
    report: dict[str, Any] = {
        "kerndex": kerndex.__version__,  # type: ignore[attr-defined]
        "python": platform.python_version(),
        "cache": str(cache_folder("")),
        "tools": _tools(),
        "devices": {backend: _describe(device) for backend, device in (devices | outside).items()},
        "gpu_problem": gpu_problem,
        "backend_problems": problems,
        "formats": {},
    }
    with tempfile.TemporaryDirectory() as name:
        os.environ["KERNDEX_CACHE"] = name  # An empty one, so that the compilers really run.
        folder = Path(name)
        for file, text in {**starter.SOURCES, "kernels.toml": starter.manifest(cuda, True)}.items():
            (folder / file).write_text(text)
        for format in ("cpu_object", *cuda):
            backends = [backend for backend, device in devices.items() if format in device.formats]
            report["formats"][format] = _try(folder, format, backends)
    return report


def lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"kerndex {report['kerndex']} on Python {report['python']}, with its cache in {report['cache']}"
    yield "\nTools"
    yield from (f"  {name:<13} {found or 'not found'}" for name, found in report["tools"].items())
    yield "\nDevices"
    for backend, device in report["devices"].items():
        yield f"  {backend:<13} {device['name']}: {device['arch']}, {device['units']} units"
        if device["driver"]:
            newest = device["newest_ptx"] or "an unknown version"
            yield f"  {'':<13} driver for CUDA {device['driver']}, PTX up to {newest}"
            yield from (f"  {'':<13} {need}: {' '.join(device[need])}" for need in ("dtypes", "features", "subgroup"))
    if report["gpu_problem"]:
        yield f"  {'cuda':<13} none: {report['gpu_problem']}"
    yield from (f"  {backend:<13} none: {problem}" for backend, problem in report["backend_problems"].items())
    yield "\nA small kernel"
    for format, trial in report["formats"].items():
        runs = [
            f"runs on {backend}" if how == OK else f"fails on {backend}: {how}" for backend, how in trial["run"].items()
        ]
        outcome = f"builds, {'; '.join(runs) or 'and has no device to run on'}"
        yield f"  {format:<13} {outcome if trial['build'] == OK else 'does not build: ' + trial['build']}"


def _try(folder: Path, format: str, backends: list[str]) -> dict[str, Any]:
    path = folder / f"{format}.kdx"
    try:
        kerndex.build(folder / "kernels.toml", path, formats=[format])
    except kerndex.Error as error:
        return {"build": str(error).partition(f"({format}): ")[2] or str(error), "run": {}}
    runs = {}
    for backend in backends:
        x = np.arange(1000, dtype=np.float32)
        try:
            y = kerndex.open(path).kernel(starter.KERNEL, backend=backend)(x=x, y=x.copy(), a=2)
            runs[backend] = OK if np.array_equal(y, 3 * x) else "the result is wrong"
        except kerndex.Error as error:
            runs[backend] = str(error).removeprefix(f"{starter.KERNEL}: ")
    return {"build": OK, "run": runs}


def _describe(device: Device) -> dict[str, Any]:
    return {
        "name": device.name,
        "arch": device.arch,
        "units": device.units,
        "driver": device.driver and str(device.driver),
        "newest_ptx": device.newest_ptx and str(device.newest_ptx),
        **{need: sorted(getattr(device, need)) for need in ("dtypes", "features", "subgroup")},
    }


def _tools() -> dict[str, str | None]:
    other = "aarch64" if toolchain.HOST_FAMILY == "x86-64" else "x86-64"
    tools: dict[str, str | None] = {}
    for name, family, is_cxx in (
        ("C", toolchain.HOST_FAMILY, False),
        ("C++", toolchain.HOST_FAMILY, True),
        (f"C, {other}", other, False),
    ):
        try:
            tools[name] = _version(toolchain.cpu_compiler(family, is_cxx))
        except kerndex.Unavailable:
            tools[name] = None
    nvcc = toolchain.find_nvcc()
    tools["nvcc"] = nvcc and _version([nvcc])
    for package in ("cuda-bindings", "triton"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        tools[package] = found.version if found else None
    return tools


def _version(command: list[str]) -> str:
    try:
        said = subprocess.run([*command, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    number = re.search(rb"\d+\.\d+\.\d+", said)
    return f"{command[0]}, {number[0].decode() if number else 'which tells no version'}"
