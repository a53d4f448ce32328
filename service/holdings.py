"""The registry that a process serves now. A push or a rebuilt file makes a new one; a request sees one or the other."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import NotFound
from kerndex.formats.keys import Version, is_target, parse_format, split_name
from kerndex.registry.layers import Layers
from kerndex.registry.segments import Segments, judge
from kerndex.registry.source import Source
from kerndex.registry.vetting import Trusting

T = TypeVar("T")

_TURN = 0.0002
"""While a thread verifies a file, each request waits for the GIL several times. Python's default is 5 ms a time."""


class Holdings:
    def __init__(self, path: Path, trusted: frozenset[str]) -> None:
        self.path, self.trusted, self.segments = path, trusted, Segments(path)
        self.generation = 0
        self.on_change: Callable[[], None] = lambda: None
        self._threads = ThreadPoolExecutor(8)
        sys.setswitchinterval(_TURN)

    def serve(self, layers: Layers, generation: int) -> None:
        self.layers, self.generation = layers, generation
        self.source: Source = Trusting(layers, self.trusted, skips=True) if self.trusted else layers
        self.on_change()

    def catch_up(self) -> None:
        """Before each request, for a process that follows another."""

    def count_keys(self) -> int:
        base, pushed = self.layers.base, self.layers.pushed
        return base.header.keys + sum(base.find(*key) is None for key in pushed.keys)

    async def aside(self, work: Callable[..., T], *given: Any) -> T:
        """On threads of its own: the default ones must stay free to notice a worker's death."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *given)

    def plan(self, kernels: list[list[KernelCallArtifact]], rebuilt: bool) -> list[bool]:
        layers = self.layers
        for kernel in kernels if self.trusted else ():
            Trusting(layers, self.trusted).insist(kernel)
        return [verdict.is_needed for kernel in kernels for verdict in judge(layers, kernel, rebuilt)]

    def by_digest(
        self, target: str, version: Version, format: str, arch: str | None, digest: str
    ) -> KernelCallArtifact:
        """Even if a rebuild has replaced it."""
        source, (name, number), format = self.source, split_name(target, version), parse_format(format)

        def among(builds: list[KernelCallArtifact]) -> KernelCallArtifact | None:
            fitting = (each for each in builds if each.format == format and arch in (None, each.arch))
            return next((each for each in fitting if each.sha256 == digest), None)

        found = among(source.variants(name, number))
        if not found and number and is_target(name):
            found = among(source.replaced(name, number, lately=True))
        if not found:
            current = source.get(target, version, format, arch)
            raise NotFound(f"{current.key} for {current.arch} has the digest {current.sha256}, not the one asked for")
        return found

    # As a `Supply` for workers.

    async def variants(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return self.source.variants(target, version)

    async def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        return self.source.withheld(target, version)

    async def stored(self, artifact: KernelCallArtifact) -> bytes | memoryview:
        return artifact.stored()
