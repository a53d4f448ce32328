"""What every place that holds artifacts can answer: a file, a server, or a worker's supervisor."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Error, NotFound, Untrusted, about
from kerndex.formats.keys import PIPELINE, Key, Version, is_target, parse_format, split_name

if TYPE_CHECKING:
    from kerndex.formats.devices import Device


class Source(ABC):
    """A *kernel* here is one version of a target: its variants by format, each format's most portable first."""

    @abstractmethod
    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        """The keys whose target starts with `prefix`, sorted by target, version and format."""

    @abstractmethod
    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        """A kernel, or nothing. None asks for the latest."""

    def search(self, words: list[str], after: Key | None = None) -> Iterator[Key]:
        """The keys that have every one of these lower-case words in their kernel's name or their format."""
        return matching(self.keys("", after), words)

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        """In the order of `keys`, from the kernel that follows that of `after`."""
        names = (name for name, _ in groupby(self.keys(prefix, after), key=lambda key: key[:2]))
        return filter(None, (self._artifacts(*name) for name in names if not after or name != after[:2]))

    def kernels_checked(self) -> Iterator[list[KernelCallArtifact]]:
        """All of them, with whatever else the source can check about itself."""
        return self.kernels()

    def replaced(self, target: str, version: int, lately: bool = False) -> list[KernelCallArtifact]:
        """Earlier builds of a kernel's variants, which lock files may pin. `lately` adds those kept for a while."""
        return []

    def withheld(self, target: str, version: int) -> list[KernelCallArtifact]:
        """The variants that `artifacts` leaves out because they are not trusted."""
        return []

    def verify(self) -> Iterator[KernelCallArtifact]:
        """Check everything afresh, contracts, digests and signatures included, yielding each artifact that passes."""
        return verified(self.kernels_checked())

    def artifacts(self, target: str, version: Version = None) -> list[KernelCallArtifact]:
        """Every variant of one version of a kernel, in all formats. Raises `not_found` if there is none."""
        target, number = split_name(target, version)
        if found := self.variants(target, number):
            return found
        if number is not None and (latest := self.variants(target, None)):
            raise NotFound(f"there is no {target}.v{number}; the latest version is {latest[0].version}")
        raise NotFound(f"there is no kernel {target!r:.300}")

    def variants(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return self._artifacts(target, version) if is_target(target) else []

    def find(
        self, target: str, version: Version = None, format: str = "cpu_object", arch: str | None = None
    ) -> KernelCallArtifact | None:
        """The key's most portable variant, or the one for `arch`; None when there is none."""
        format = parse_format(format)
        kernel = self.variants(*split_name(target, version))
        found = pick(kernel, format, arch)
        if kernel and not found and (withheld := pick(self.withheld(*kernel[0].key[:2]), format, arch)):
            raise untrusted(withheld)
        return found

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

    def parts(self, kernel: Sequence[KernelCallArtifact]) -> Iterator[list[KernelCallArtifact]]:
        """The kernels of a pipeline's stages, and of theirs, each once."""
        pending, seen = [kernel[0]], {kernel[0].key[:2]}
        while pending:
            if (artifact := pending.pop()).format != PIPELINE:
                continue
            for name in (name for name in artifact.variant.needs if name not in seen):
                seen.add(name)
                with about(artifact.key.name):
                    part = self.artifacts(*name)
                pending.append(part[0])
                yield part

    def derivatives(self, kernel: Sequence[KernelCallArtifact]) -> Iterator[list[KernelCallArtifact]]:
        """The kernels that are its derivatives, and theirs in turn, as far as this source has them."""
        pending, seen = [kernel], {kernel[0].key.name}
        while pending:
            for link in pending.pop()[0].variant.derivatives:
                try:
                    found = [] if link.kernel in seen else self.variants(*split_name(link.kernel))
                except Untrusted:
                    continue
                if found and found[0].variant.derivative == link:
                    seen.add(link.kernel)
                    pending.append(found)
                    yield found

    def choose(self, kernel: Sequence[KernelCallArtifact], device: "Device") -> KernelCallArtifact:
        """The variant that a launch on `device` takes. A pipeline runs only where every stage does."""
        from kerndex.formats.choice import rank

        def best(variants: Sequence[KernelCallArtifact]) -> KernelCallArtifact:
            fitting, rejected = rank(variants, device)
            if not fitting:
                raise self.none_fits(variants, device, rejected)
            return fitting[0]

        with about(kernel[0].key.name):
            for part in self.parts(kernel):
                best(part)
        return best(kernel)

    def none_fits(
        self, kernel: Sequence[KernelCallArtifact], device: "Device", rejected: Mapping[KernelCallArtifact, str]
    ) -> Error:
        """Why a device gets none of a kernel's variants."""
        from kerndex.formats.choice import none_fits, rank

        fitting, _ = rank(self.withheld(*kernel[0].key[:2]), device)
        return untrusted(fitting[0]) if fitting else none_fits(kernel, device, rejected)


def verified(kernels: Iterable[list[KernelCallArtifact]]) -> Iterator[KernelCallArtifact]:
    from kerndex.formats.signing import check_signatures

    passed = set()
    for kernel in kernels:
        for artifact in kernel:
            artifact.variant  # noqa: B018
            if (payload := (artifact.sha256, artifact.size, artifact.extent)) not in passed:
                artifact.verified(artifact.stored())
                passed.add(payload)
            check_signatures(artifact)
            yield artifact


def start_of(prefix: str, after: Key | None) -> Key:
    """A listing has the keys that are greater than this."""
    return max(after, Key(prefix, 0, "")) if after else Key(prefix, 0, "")


def matching(keys: Iterator[Key], words: list[str]) -> Iterator[Key]:
    if not words:
        return keys
    return matching((key for key in keys if words[0] in f"{key[0]}.v{key[1]} {key[2]}".lower()), words[1:])


def pick(kernel: Sequence[KernelCallArtifact], format: str, arch: str | None) -> KernelCallArtifact | None:
    return next((each for each in kernel if each.format == format and (arch is None or each.arch == arch)), None)


def untrusted(artifact: KernelCallArtifact) -> Untrusted:
    cause = "has no valid signature by a trusted key" if artifact.record.get("signatures") else "is not signed"
    return Untrusted(f"{artifact} {cause}")
