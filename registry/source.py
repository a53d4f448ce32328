"""What every place that holds artifacts can answer: a file, a server, or a worker's supervisor."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import NotFound
from kerndex.formats.keys import Key, Version, is_target, parse_format, split_name


class Source(ABC):
    @abstractmethod
    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        """The keys whose target starts with `prefix`, sorted by target, version and format."""

    @abstractmethod
    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        """Every variant of every format, each format's most portable first. None asks for the latest."""

    def artifacts(self, target: str, version: Version = None) -> list[KernelCallArtifact]:
        """Every variant of one version of a kernel, in all formats. Raises `not_found` if there is none."""
        target, number = split_name(target, version)
        if found := self._named(target, number):
            return found
        if number is not None and (latest := self._named(target, None)):
            raise NotFound(f"there is no {target}.v{number}; the latest version is {latest[0].version}")
        raise NotFound(f"there is no kernel {target!r:.300}")

    def find(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact | None:
        """The key's most portable variant, or the one for `arch`; None when there is none."""
        format = parse_format(format)
        target, number = split_name(target, version)
        variants = self._variants(target, number, format) if is_target(target) else []
        return next((artifact for artifact in variants if arch is None or arch == artifact.arch), None)

    def get(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact:
        """As `find`, but absence raises `not_found`, listing what exists."""
        if found := self.find(target, version, format, arch):
            return found
        others = self.artifacts(target, version)
        listed = ", ".join(f"{other.format} {other.arch}" for other in others)
        wanted = parse_format(format) + (f" for {arch!r:.80}" if arch is not None else "")
        raise NotFound(f"{others[0].key.name} has no {wanted}; it has: {listed}")

    def _variants(self, target: str, version: int | None, format: str) -> list[KernelCallArtifact]:
        return [artifact for artifact in self._artifacts(target, version) if artifact.format == format]

    def _named(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return self._artifacts(target, version) if is_target(target) else []
