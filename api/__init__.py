"""Keep prebuilt compute kernels in one indexed file, serve them, and launch them by name.

Names are loaded when first used, so importing kerndex costs almost nothing and touches no device.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kerndex.formats.errors import (
    ArgumentMismatch,
    BufferLost,
    Conflict,
    Corrupt,
    DeadlineExceeded,
    DuplicateArtifact,
    Error,
    InvalidArtifact,
    KernelCrashed,
    LimitExceeded,
    NotFound,
    Overloaded,
    Unauthorized,
    Unavailable,
    Unreachable,
    Untrusted,
)

if TYPE_CHECKING:
    from kerndex.conforming import check_certificate, conform
    from kerndex.formats.artifact import KernelCallArtifact
    from kerndex.formats.devices import Device
    from kerndex.formats.geometry import Geometry
    from kerndex.formats.keys import Key
    from kerndex.importing import from_eagle
    from kerndex.launch.binder import Kernel
    from kerndex.launch.buffer import Buffer
    from kerndex.launch.outside import Backend, Launch
    from kerndex.launch.plugins import register_backend
    from kerndex.launch.session import Session
    from kerndex.opening import Registry, connect, open
    from kerndex.registry.builder import build
    from kerndex.registry.keyfiles import keygen
    from kerndex.registry.remote.pushing import push
    from kerndex.registry.triton.kernels import from_triton
    from kerndex.sharing import diff, lock, pull, sign

_HOMES = {
    "Backend": "launch.outside",
    "Buffer": "launch.buffer",
    "Device": "formats.devices",
    "Geometry": "formats.geometry",
    "Kernel": "launch.binder",
    "KernelCallArtifact": "formats.artifact",
    "Key": "formats.keys",
    "Launch": "launch.outside",
    "Registry": "opening",
    "Session": "launch.session",
    "build": "registry.builder",
    "check_certificate": "conforming",
    "conform": "conforming",
    "connect": "opening",
    "diff": "sharing",
    "from_eagle": "importing",
    "from_triton": "registry.triton.kernels",
    "keygen": "registry.keyfiles",
    "lock": "sharing",
    "open": "opening",
    "pull": "sharing",
    "push": "registry.remote.pushing",
    "register_backend": "launch.plugins",
    "sign": "sharing",
}

__all__ = [
    "ArgumentMismatch",
    "Backend",
    "Buffer",
    "BufferLost",
    "Conflict",
    "Corrupt",
    "DeadlineExceeded",
    "Device",
    "DuplicateArtifact",
    "Error",
    "Geometry",
    "InvalidArtifact",
    "Kernel",
    "KernelCallArtifact",
    "KernelCrashed",
    "Key",
    "Launch",
    "LimitExceeded",
    "NotFound",
    "Overloaded",
    "Registry",
    "Session",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
    "Untrusted",
    "build",
    "check_certificate",
    "conform",
    "connect",
    "diff",
    "from_eagle",
    "from_triton",
    "keygen",
    "lock",
    "open",
    "pull",
    "push",
    "register_backend",
    "sign",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("kerndex")
        if name not in _HOMES:
            raise AttributeError(f"module 'kerndex' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"kerndex.{_HOMES[name]}"), name)
        return value
