"""The client's side of a push: ask what the server lacks, and send that as one registry file."""

import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgpack

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import ArgumentMismatch, Unreachable
from kerndex.formats.media import MSGPACK, REGISTRY
from kerndex.registry.copying import copies
from kerndex.registry.files import File, is_url, open_input
from kerndex.registry.progress import Progress
from kerndex.registry.reader import Reader
from kerndex.registry.remote.endpoint import Endpoint, Request
from kerndex.registry.remote.served import not_kerndex, read_answer
from kerndex.registry.writer import write_into

_RECORDS_PER_PLAN = 2048
_CHUNK = 1 << 20
_TIMEOUT = 3600.0
"""The server verifies and syncs all of it before it answers."""


class PushReport(NamedTuple):
    """Numbers of variants."""

    added: int
    replaced: int
    updated: int
    """Those that were new only in what no launch depends on, such as a doc or a signature."""
    unchanged: int


def push(
    path: File,
    url: str,
    *,
    rebuilt: bool = False,
    token: str | None = None,
    progress: Progress | None = None,
) -> PushReport:
    """Add a registry file's kernels to a server, all or none. `token` defaults to KERNDEX_PUBLISH_TOKEN.

    With `rebuilt`, a new payload replaces a published one whose contract is the same.
    """
    if is_url(os.fspath(path)):
        raise ArgumentMismatch("push takes a file, and then a server's URL; `kerndex pull` makes a file from a URL")
    if (endpoint := Endpoint(url, token, "KERNDEX_PUBLISH_TOKEN")).address.is_file:
        raise ArgumentMismatch(f"{endpoint.url} is a file on a static host, and only a server takes a push")
    pusher = _Pusher(endpoint, rebuilt, progress or Progress())
    with open_input(path) as file:
        reader = Reader(file, os.fspath(path))
        needed = pusher.plan(reader)
        if not any(needed):
            return PushReport(0, 0, 0, len(needed))
        if all(needed):
            return pusher.send(file)
        with tempfile.TemporaryFile() as part:
            artifacts = (artifact for kernel in reader.kernels() for artifact in kernel)
            write_into(part, copies(each for each, is_needed in zip(artifacts, needed, strict=True) if is_needed))
            part.flush()
            report = pusher.send(part)
    return report._replace(unchanged=report.unchanged + needed.count(False))


class _Pusher:
    def __init__(self, endpoint: Endpoint, rebuilt: bool, progress: Progress) -> None:
        self._endpoint, self._query, self._progress = endpoint, "?rebuilt=true" * rebuilt, progress

    def plan(self, reader: Reader) -> list[bool]:
        """For each variant, whether to send it. A wrong token or a conflict shows here, before any payload travels."""
        self._progress.stage("comparing", reader.header.keys)
        needed, batch = list[bool](), list[KernelCallArtifact]()
        for kernel in reader.kernels():
            if len(batch) >= _RECORDS_PER_PLAN:
                needed, batch = needed + self._ask(batch), []
            batch += kernel
            for _ in {each.format for each in kernel}:
                self._progress.step()
        return needed + self._ask(batch)

    def send(self, file: BinaryIO) -> PushReport:
        size = os.fstat(file.fileno()).st_size

        def body() -> Iterator[bytes]:
            self._progress.stage("sending MiB", -(-size // _CHUNK))
            for offset in range(0, size, _CHUNK):
                yield os.pread(file.fileno(), _CHUNK, offset)
                self._progress.step()

        headers = {"Content-Type": REGISTRY, "Content-Length": str(size), "Accept": MSGPACK}
        request = Request(self._endpoint.at(f"/v1/push{self._query}"), headers, body, timeout=_TIMEOUT)
        try:
            return PushReport(*map(msgpack.unpackb(self._endpoint.ask(request).body).__getitem__, PushReport._fields))
        except (ValueError, TypeError, LookupError, AttributeError):
            raise not_kerndex(self._endpoint) from None
        except Unreachable as error:
            raise Unreachable(f"{error}. It has all of this push or none, and pushing again is safe") from None

    def _ask(self, batch: list[KernelCallArtifact]) -> list[bool]:
        body = msgpack.packb({"artifacts": [each.record for each in batch]})
        headers = {"Content-Type": MSGPACK, "Accept": MSGPACK}
        reply = self._endpoint.ask(Request(self._endpoint.at(f"/v1/push/plan{self._query}"), headers, lambda: body))
        needed: list[bool] = read_answer(self._endpoint, reply.body, "needed", bool)["needed"]
        if len(needed) != len(batch):
            raise not_kerndex(self._endpoint)
        return needed
