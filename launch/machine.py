"""This machine's devices. Describing them takes neither numpy nor a CUDA context."""

import importlib
import os
import platform
from pathlib import Path
from types import ModuleType

from kerndex.formats.devices import Device, describe_cpu
from kerndex.formats.errors import Unavailable


def cpu() -> Device:
    return describe_cpu(Path("/proc/cpuinfo").read_text(), platform.machine(), len(os.sched_getaffinity(0)))


def may_have_gpu() -> bool:
    """Judged without touching CUDA."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def import_backend(kind: str, part: str = "") -> ModuleType:
    try:
        return importlib.import_module(f"kerndex.launch.{kind}{part}")
    except ImportError as error:
        raise Unavailable(
            f"the {kind} backend needs kerndex's {kind} extra, which installs cuda-python: {error}"
        ) from None


def devices(with_gpus: bool = True) -> tuple[dict[str, Device], str | None]:
    """By backend; and why there is no GPU among them, if GPUs were asked for."""
    found = {"cpu": cpu()}
    if not with_gpus:
        return found, None
    if not may_have_gpu():
        return found, "there is no NVIDIA GPU, or no driver"
    try:
        driver = import_backend("cuda", "_driver")
        return found | {f"cuda:{i}": driver.describe(i) for i in range(driver.count_gpus())}, None
    except Unavailable as error:
        return found, str(error)
