"""Takes variants from one registry to another, each payload read once and held against its digest."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Corrupt
from kerndex.registry.layout import ALIGNMENT
from kerndex.registry.writer import Copy

_AT_ONCE = 8
_RUN = 2 << 20
_BYTES_AHEAD = 256 << 20

_Read = tuple[KernelCallArtifact, memoryview]


def copies(artifacts: Iterable[KernelCallArtifact]) -> Iterator[Copy]:
    for artifact, is_first in _firsts(artifacts):
        yield _copy(*_read(artifact, is_first))


def fetched_copies(artifacts: Iterable[KernelCallArtifact]) -> Iterator[Copy]:
    """The same, several runs at once, so that a far host's round trips overlap."""
    pool, ahead, size = ThreadPoolExecutor(_AT_ONCE), deque[tuple[Future[list[_Read]], int]](), 0
    try:
        for run in _runs(artifacts):
            ahead.append((pool.submit(_read_run, run), sum(artifact.size for artifact, _ in run)))
            size += ahead[-1][1]
            while len(ahead) > 2 * _AT_ONCE or size > _BYTES_AHEAD:
                size -= ahead[0][1]
                yield from _drained(ahead.popleft()[0].result())
        while ahead:
            yield from _drained(ahead.popleft()[0].result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _drained(run: list[_Read]) -> Iterator[Copy]:
    run.reverse()
    while run:
        yield _copy(*run.pop())


def _runs(artifacts: Iterable[KernelCallArtifact]) -> Iterator[list[tuple[KernelCallArtifact, bool]]]:
    """Payloads that are neighbours in a file, and so one range of it. A server's come one by one."""
    run, start, end = list[tuple[KernelCallArtifact, bool]](), 0, 0
    for artifact, is_first in _firsts(artifacts):
        offset, size, _ = artifact.extent or (-1, 0, 0)
        if is_first and not (run and 0 <= offset - end < ALIGNMENT and offset + size - start <= _RUN):
            yield from filter(None, [run])
            run, start = [], offset
        run.append((artifact, is_first))
        end = (offset + size if artifact.extent else 0) if is_first else end
    yield from filter(None, [run])


def _read_run(run: list[tuple[KernelCallArtifact, bool]]) -> list[_Read]:
    if len(wanted := [artifact for artifact, is_first in run if is_first]) > 1:
        wanted[0].read_ahead(sum(wanted[-1].extent[:2]))
    return [_read(*each) for each in run]


def _firsts(artifacts: Iterable[KernelCallArtifact]) -> Iterator[tuple[KernelCallArtifact, bool]]:
    sizes: dict[str, int] = {}
    for artifact in artifacts:
        is_first = artifact.sha256 not in sizes
        if sizes.setdefault(artifact.sha256, artifact.size) != artifact.size:
            raise Corrupt(f"{artifact} has the SHA-256 of a payload of another size")
        yield artifact, is_first


def _read(artifact: KernelCallArtifact, is_first: bool) -> _Read:
    stored = artifact.stored() if is_first else memoryview(b"")
    if is_first:
        artifact.verified(stored)
    return artifact, stored


def _copy(artifact: KernelCallArtifact, stored: memoryview) -> Copy:
    """Only now is it parsed: thousands of variants that wait would have the garbage collector take half the time."""
    return Copy(artifact.variant, artifact.record, stored)
