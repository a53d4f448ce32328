"""The CUDA driver's results as kerndex errors, its devices, and a device's primary context."""

from typing import Any

from cuda.bindings import driver

from kerndex.formats.architectures import Release
from kerndex.formats.devices import Device, describe_gpu
from kerndex.formats.errors import Error, KernelCrashed, LimitExceeded, Unavailable, about

_OUT_OF_ROOM = {2, 701}
"""Out of memory; too many registers or threads."""
_FATAL = {700, 702, 710, *range(714, 720)}
"""Faults in a kernel. After one, every call in this process fails."""


def failure(status: int) -> Error:
    (_, name), (_, text) = (ask(driver.CUresult(status)) for ask in (driver.cuGetErrorName, driver.cuGetErrorString))
    message = f"{(name or b'CUDA error %d' % status).decode()} ({(text or b'unknown').decode()})"
    kind = KernelCrashed if status in _FATAL else LimitExceeded if status in _OUT_OF_ROOM else Unavailable
    return kind(message)


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, if it succeeded."""
    if result[0]:
        raise failure(int(result[0]))
    return result[1] if len(result) > 1 else None


def count_gpus() -> int:
    try:
        check(driver.cuInit(0))
    except RuntimeError:
        raise Unavailable("no NVIDIA driver is installed") from None
    return int(check(driver.cuDeviceGetCount()))


def describe(index: int) -> Device:
    device = check(driver.cuDeviceGet(index))
    name = check(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    major, minor, units = (
        _attribute(device, each)
        for each in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    version = check(driver.cuDriverGetVersion())
    return describe_gpu(name, 10 * major + minor, units, Release(version // 1000, version % 1000 // 10))


def _attribute(device: Any, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(driver.cuDeviceGetAttribute(attribute, device)))


class Context:
    """The primary context, which torch and CuPy use too. `with` leaves the caller's own as it was."""

    def __init__(self, index: int) -> None:
        with about(f"cuda:{index} cannot be used"):
            if index >= (count := count_gpus()):
                raise Unavailable(f"there are {count} GPUs")
        self._device = check(driver.cuDeviceGet(index))
        self._handle = check(driver.cuDevicePrimaryCtxRetain(self._device))

    def attribute(self, name: str) -> int:
        return _attribute(self._device, name)

    def dispose(self, release: Any, handle: Any) -> None:
        """Free something once the device is idle. Finalisers call this, so it raises nothing."""
        if not driver.cuCtxPushCurrent(self._handle)[0]:
            driver.cuCtxSynchronize()
            release(handle)
            driver.cuCtxPopCurrent()

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *failure: object) -> None:
        driver.cuCtxPopCurrent()
