"""The two ways in: open a registry, or connect to a server's worker."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kerndex.formats.deadlines import DEFAULT_DEADLINE
from kerndex.formats.errors import ArgumentMismatch, Unavailable
from kerndex.formats.keys import Version
from kerndex.registry.files import File, is_url
from kerndex.registry.reader import Reader
from kerndex.registry.source import Source

if TYPE_CHECKING:
    from kerndex.formats.artifact import KernelCallArtifact
    from kerndex.formats.derivatives import Derivative
    from kerndex.formats.devices import Device
    from kerndex.launch.binder import Kernel
    from kerndex.launch.local import LocalSession
    from kerndex.registry.vetting import Trust
    from kerndex.service.client.remote import Remote


class Registry:
    """Kernels in a file or on a server, to look up or to launch in this process."""

    def __init__(self, source: Source) -> None:
        self._source = source
        # The source's own methods, since one more call would be a tenth of a look-up.
        self.find, self.get, self.artifacts = source.find, source.get, source.artifacts
        self.keys, self.verify = source.keys, source.verify

    def choose(self, target: str, version: Version = None, *, device: "Device | str") -> "KernelCallArtifact":
        """The variant that a launch on `device` takes. With none, `unavailable` gives the reason against each."""
        from kerndex.formats.devices import Device

        device = device if isinstance(device, Device) else Device.of(device)
        return self._source.choose(self.artifacts(target, version), device)

    def derivatives(self, target: str, version: Version = None) -> "list[Derivative]":
        """The kernel's VJPs and JVPs, each with its `kernel`, `kind` and `wrt`."""
        kernel = self.artifacts(target, version)
        held = [each[0].variant.derivative for each in self._source.derivatives(kernel)]
        return [link for link in kernel[0].variant.derivatives if link in held]

    def on(self, backend: str) -> "LocalSession":
        """A session in this process, on "cpu", "cuda" or "cuda:N"."""
        from kerndex.launch.local import LocalSession

        return LocalSession(self._source, backend)

    def kernel(self, target: str, version: Version = None, *, backend: str) -> "Kernel":
        """Load a kernel into this process. No version means the latest."""
        return self.on(backend).kernel(target, version)

    def torch_op(self, target: str, version: Version = None) -> Callable[..., Any]:
        """The kernel as a PyTorch operator: a function of tensors, which runs on their device and returns new ones."""
        kernel = self.artifacts(target, version)
        try:
            import torch  # noqa: F401
        except ImportError as error:
            raise Unavailable(f"an operator needs PyTorch, which kerndex's torch extra installs: {error}") from None
        from kerndex.launch.pytorch.operators import operator

        return operator(self._source, kernel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        """Nothing to close: the file is unmapped when the last artifact, view and kernel from it is gone."""


def is_static(url: str) -> bool:
    from kerndex.registry.remote.routes import Address

    return Address.parse(url).is_file


def open(
    source: File,
    *,
    token: str | None = None,
    trust: "Trust" = None,
    lock: File | None = None,
) -> Registry:
    """Open a .kdx file, here or on a static host, or the registry of the server at a URL.

    `token` defaults to KERNDEX_TOKEN. `trust`, which defaults to KERNDEX_TRUST, names files of public keys: only what
    they have signed is given. With `lock`, only what that lock file pins.
    """
    return Registry(vetted(open_source(source, token), trust, lock))


def connect(
    url: str,
    backend: str,
    *,
    token: str | None = None,
    deadline: float = DEFAULT_DEADLINE,
    trust: "Trust" = None,
    shared_memory: bool = True,
) -> "Remote":
    """Get a worker of one's own on a server. `deadline` is seconds for each launch."""
    from kerndex.service.client.remote import Remote

    return Remote(url, backend, token, deadline, trust, shared_memory)


def open_source(source: File, token: str | None) -> Source:
    if is_url(source):
        from kerndex.registry.remote.caching import CachingSource

        return CachingSource(str(source), token)
    if not os.path.isdir(f"{os.fspath(source)}.d"):
        return Reader.open(source)
    from kerndex.registry.segments import open_with_segments

    return open_with_segments(Path(source))


def vetted(source: Source, trust: "Trust", lock: File | None) -> Source:
    if trust is not None or "KERNDEX_TRUST" in os.environ:
        from kerndex.registry.vetting import Trusting, trusted_keys

        source = Trusting(source, trusted_keys(trust))
    if lock is not None:
        from kerndex.registry.locking import Locked

        source = Locked(source, lock)
    return source


def spare_source(source: File, output: File, what: str = "the registry") -> None:
    if os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
        raise ArgumentMismatch(f"the output, {os.fspath(output)}, is {what} itself")
