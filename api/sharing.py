"""What a maintainer does with whole registries: compare, copy, pin and sign them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from kerndex.formats import signing
from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.changes import Change, compare_all
from kerndex.formats.errors import ArgumentMismatch
from kerndex.opening import open_source, spare_source, vetted
from kerndex.registry.copying import copies, fetched_copies
from kerndex.registry.files import File, chunks, is_url
from kerndex.registry.layout import MAGIC
from kerndex.registry.locking import write_lock
from kerndex.registry.progress import Progress
from kerndex.registry.reader import Reader
from kerndex.registry.selection import Selection
from kerndex.registry.vetting import Trust
from kerndex.registry.writer import write_registry

Words: TypeAlias = str | Iterable[str]


class PullReport(NamedTuple):
    kernels: int
    variants: int
    left_out: list[str]
    """The kernels that have no variant for any of the architectures."""


def diff(old: File, new: File, *, token: str | None = None) -> list[Change]:
    """Every variant that differs between two registries, each a file or a URL."""
    return [*compare_all(open_source(old, token).kernels(), open_source(new, token).kernels())]


def pull(
    source: File,
    output: File,
    *,
    kernels: Words = (),
    prefix: Words = (),
    arch: Words = (),
    token: str | None = None,
    trust: Trust = None,
    lock: File | None = None,
    progress: Progress | None = None,
) -> PullReport:
    """Write a registry, or a part of it, to one file."""
    spare_source(source, output)
    spare_source(lock or source, output, "the lock file")
    part = _Part(
        Selection(vetted(open_source(source, token), trust, lock), *map(listed, (kernels, prefix, arch))),
        "pulling",
        progress,
    )
    artifacts = (artifact for kernel in part for artifact in kernel)
    write_registry(output, (fetched_copies if is_url(source) else copies)(artifacts))
    return part.report()


def lock(
    source: File,
    output: File = "kerndex.lock",
    *,
    kernels: Words = (),
    prefix: Words = (),
    arch: Words = (),
    token: str | None = None,
    trust: Trust = None,
) -> PullReport:
    """Pin kernels as they are now, for `open(lock=…)`. No payload is read."""
    if os.path.isfile(output) and next(chunks(Path(output)), b"").startswith(MAGIC):
        raise ArgumentMismatch(f"the output, {os.fspath(output)}, is a registry")
    opened = vetted(open_source(source, token), trust, None)
    part = _Part(Selection(opened, *map(listed, (kernels, prefix, arch))), "pinning", None)
    write_lock(output, part)
    return part.report()


def sign(path: File, key: File, output: File | None = None, *, progress: Progress | None = None) -> int:
    """Add a private key's signature to every variant of a file, in place or into `output`. Returns how many."""
    from kerndex.registry.keyfiles import read_private

    if is_url(path):
        raise ArgumentMismatch("sign takes a file: `kerndex pull` makes one, and `kerndex push` adds its signatures")
    spare_source(key, output or path, "the key")
    private, part = read_private(key), _Part(Selection(Reader.open(path), (), (), ()), "signing", progress)

    def signed(artifact: KernelCallArtifact) -> KernelCallArtifact:
        signing.check_signatures(artifact)
        artifact.record = signing.with_signatures(artifact, signing.sign(artifact, private))
        return artifact

    write_registry(output or path, copies(signed(artifact) for kernel in part for artifact in kernel))
    return part.report().variants


class _Part:
    """A selection's kernels, counted and shown as they go by."""

    def __init__(self, selection: Selection, stage: str, progress: Progress | None) -> None:
        self._selection, self._progress = selection, progress or Progress()
        self._kernels = self._variants = 0
        self._progress.stage(stage, selection.count())

    def __iter__(self) -> Iterator[list[KernelCallArtifact]]:
        for kernel in self._selection.kernels():
            if kernel:
                self._kernels, self._variants = self._kernels + 1, self._variants + len(kernel)
                yield kernel
            self._progress.step()

    def report(self) -> PullReport:
        return PullReport(self._kernels, self._variants, [key.name for key in self._selection.left_out])


def listed(words: Words) -> Sequence[str]:
    return [words] if isinstance(words, str) else [*words]
