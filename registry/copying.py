"""Takes variants from one registry to another, each payload read once and held against its digest."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Corrupt
from kerndex.registry.writer import Copy

_AT_ONCE = 8
_BYTES_AHEAD = 256 << 20


def copies(artifacts: Iterable[KernelCallArtifact]) -> Iterator[Copy]:
    for artifact, is_first in _firsts(artifacts):
        yield _copy(artifact, is_first)


def fetched_copies(artifacts: Iterable[KernelCallArtifact]) -> Iterator[Copy]:
    """The same, several at once, so that a far host's round trips overlap."""
    pool, ahead, size = ThreadPoolExecutor(_AT_ONCE), deque[tuple[Future[Copy], int]](), 0
    try:
        for artifact, is_first in _firsts(artifacts):
            ahead.append((pool.submit(_copy, artifact, is_first), artifact.size))
            size += artifact.size
            while len(ahead) > 4 * _AT_ONCE or size > _BYTES_AHEAD:
                size -= ahead[0][1]
                yield ahead.popleft()[0].result()
        while ahead:
            yield ahead.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _firsts(artifacts: Iterable[KernelCallArtifact]) -> Iterator[tuple[KernelCallArtifact, bool]]:
    sizes: dict[str, int] = {}
    for artifact in artifacts:
        is_first = artifact.sha256 not in sizes
        if sizes.setdefault(artifact.sha256, artifact.size) != artifact.size:
            raise Corrupt(f"{artifact} has the SHA-256 of a payload of another size")
        yield artifact, is_first


def _copy(artifact: KernelCallArtifact, is_first: bool) -> Copy:
    stored = artifact.stored() if is_first else memoryview(b"")
    if is_first:
        artifact.verified(stored)
    return Copy(artifact.variant, artifact.record, stored)
