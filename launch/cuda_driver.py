"""The CUDA driver's results as kerndex errors, and a device's primary context."""

from typing import Any

from cuda.bindings import driver

from kerndex.formats.errors import Error, KernelCrashed, LimitExceeded, Unavailable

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


class Context:
    """The primary context, which torch and CuPy use too. `with` leaves the caller's own as it was."""

    def __init__(self, index: int) -> None:
        try:
            check(driver.cuInit(0))
            if index >= (count := check(driver.cuDeviceGetCount())):
                raise Unavailable(f"there are {count} GPUs")
        except (RuntimeError, Unavailable) as error:
            cause = error if isinstance(error, Unavailable) else "no NVIDIA driver is installed"
            raise Unavailable(f"cuda:{index} cannot be used: {cause}") from None
        self.device = check(driver.cuDeviceGet(index))
        self._handle = check(driver.cuDevicePrimaryCtxRetain(self.device))

    def attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, self.device)))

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
