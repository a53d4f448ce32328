"""This machine's devices. Describing them takes neither numpy nor a CUDA context."""

import ctypes
import importlib
import os
import platform
import resource
import signal
from pathlib import Path
from types import ModuleType

from kerndex.formats.devices import Device, describe_cpu
from kerndex.formats.errors import Unavailable

_PR_SET_PDEATHSIG = 1


def cpu() -> Device:
    return describe_cpu(Path("/proc/cpuinfo").read_text(), platform.machine(), len(os.sched_getaffinity(0)))


def may_have_gpu() -> bool:
    """Judged without touching CUDA."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def end_with_parent() -> None:
    """For a process that runs kernels on another's behalf."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Writing a core would hold up the news of a crash.


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have none.
        return f"signal {number}"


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
