"""The part of a registry that a machine or a program needs."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from kerndex.formats.architectures import ANY
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.choice import rank
from kerndex.formats.devices import Device
from kerndex.formats.errors import NotFound, Unavailable
from kerndex.formats.keys import PIPELINE, Key
from kerndex.registry.source import Source


class Selection:
    """Named kernels, and those under some prefixes; with neither, all. A pipeline brings its stages, and a
    named kernel its derivatives.

    With `arches`, only the variants for those.
    """

    def __init__(self, source: Source, names: Sequence[str], prefixes: Sequence[str], arches: Sequence[str]) -> None:
        self._source, self._arches = source, arches
        self._devices = {arch: None if arch == ANY else Device.of(arch) for arch in arches}
        self._met: set[str] = set()
        outermost = {each for each in prefixes if not any(each != p and each.startswith(p) for p in prefixes)}
        self._prefixes = sorted(outermost) if names or prefixes else [""]
        named = {kernel[0].key[:2]: kernel for kernel in map(source.artifacts, names)}
        if self._prefixes != [""]:
            named |= {each[0].key[:2]: each for kernel in named.values() for each in source.derivatives(kernel)}
            keys = (key for prefix in self._prefixes for key in source.keys(prefix) if key.format == PIPELINE)
            for kernel in [*named.values(), *(source.artifacts(*key[:2]) for key in keys)]:
                named |= {part[0].key[:2]: part for part in source.parts(kernel)}
        self._named = {name: named[name] for name in named if not name[0].startswith((*self._prefixes,))}
        self.left_out: list[Key] = []
        """A key of each kernel that has no variant for `arches`."""

    def count(self) -> int:
        """Of kernels, before `arches` leave any out. A prefix that has none is a mistake."""
        total = len(self._named)
        for prefix in self._prefixes:
            total += (found := sum(1 for _ in groupby(self._source.keys(prefix), key=lambda key: key[:2])))
            if not found:
                raise NotFound(f"no kernel's target starts with {prefix!r}" if prefix else "there are no kernels")
        return total

    def kernels(self) -> Iterator[list[KernelCallArtifact]]:
        """In order. One that `arches` leave out is empty."""
        parts = {(prefix, 0): self._source.kernels(prefix) for prefix in self._prefixes}
        parts |= {name: iter([kernel]) for name, kernel in self._named.items()}
        for kernel in (kernel for start in sorted(parts) for kernel in parts[start]):
            if not (chosen := self._for_arches(kernel) if self._arches else kernel):
                self.left_out.append(kernel[0].key)
            yield chosen
        if unmet := [arch for arch in self._arches if arch not in self._met]:
            raise NotFound(f"none of these kernels has a variant for {' or '.join(unmet)}")

    def _for_arches(self, kernel: list[KernelCallArtifact]) -> list[KernelCallArtifact]:
        """Of each format, the variant of that very architecture, or else the one that such a device would take."""
        if kernel[0].format == PIPELINE:
            return kernel * any(self._runs(kernel, device) for device in self._devices.values() if device)
        chosen = []
        for _, group in groupby(kernel, key=lambda artifact: artifact.format):
            variants = [*group]
            for arch, device in self._devices.items():
                exact = [each for each in variants if each.arch == arch]
                if found := exact or (rank(variants, device)[0][:1] if device else []):
                    chosen += found
                    self._met.add(arch)
        return [each for each in kernel if each in chosen]

    def _runs(self, pipeline: list[KernelCallArtifact], device: Device) -> bool:
        try:
            return bool(self._source.choose(pipeline, device))
        except Unavailable:
            return False
