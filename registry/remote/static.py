"""A .kdx file on any host that takes Range requests: its header, a window of slots, a block of records, a payload."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Conflict, Corrupt, NotFound, Unauthorized, Unreachable
from kerndex.formats.keys import Key
from kerndex.registry import layout
from kerndex.registry.index import Extent, Index
from kerndex.registry.remote.endpoint import Endpoint, Request
from kerndex.registry.source import Source

T = TypeVar("T")

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-[0-9]+/([0-9]{1,19}|\*)")
_REDIRECT_SECONDS = 10.0
"""How long a look-up goes straight to where a redirect led. It may have been pointed at a newer file since."""


class StaticSource(Source):
    """The file's own checks tell when it has changed. ETags would not: nginx's has only a size and a second."""

    def __init__(self, url: str, token: str | None = None) -> None:
        # KERNDEX_TOKEN lets its holder run kernels on some server, and this may be anybody's bucket.
        self._endpoint = Endpoint(url, token, is_shy=True)
        self._file: _File | None = None

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        return self._throughout(lambda file: file.keys(prefix, after))

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        return self._throughout(lambda file: file.kernels(prefix, after))

    def fetch(self, artifact: KernelCallArtifact) -> memoryview:
        """From the file as it is now, wherever in it the payload has moved."""
        for each in self._artifacts(artifact.target, artifact.version):
            if isinstance(each, _Artifact) and each.sha256 == artifact.sha256:
                return each.read()
        raise Conflict(f"{self._endpoint.url} has changed, and no longer has that build of {artifact}")

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        file = self._file if self._file and self._file.is_current else self._open()
        try:
            return file.variants(target, version)
        except Corrupt:
            if (current := self._open()).header == file.header:
                raise
        return current.variants(target, version)

    def _throughout(self, walk: Callable[["_File"], Iterator[T]]) -> Iterator[T]:
        """A listing is of one file, from its start to its end."""
        file = self._open()
        try:
            yield from walk(file)
        except Corrupt:
            if self.has_changed(file):
                raise Conflict(f"{self._endpoint.url} changed while it was being read; try again") from None
            raise

    def _open(self) -> "_File":
        self._file = _File(self._endpoint, self)
        return self._file

    def has_changed(self, file: "_File") -> bool:
        return self._open().header != file.header


class _File(Index):
    """One state of the file."""

    def __init__(self, endpoint: Endpoint, source: StaticSource) -> None:
        self._endpoint, self._address, self.source = endpoint, endpoint.address, source
        self._opened, self._ahead = time.monotonic(), threading.local()
        super().__init__(endpoint.url, *self._range(0, layout.HEADER_SIZE))

    @property
    def is_current(self) -> bool:
        return self._address == self._endpoint.address or time.monotonic() < self._opened + _REDIRECT_SECONDS

    def read_ahead(self, start: int, end: int) -> None:
        """For this thread's next payloads."""
        with suppress(Corrupt):
            self._ahead.span = start, self._read(start, end - start)

    def payload(self, extent: Extent, artifact: KernelCallArtifact) -> memoryview:
        offset, size, check = extent
        if not self.holds(offset, size, artifact.size) or layout.checksum(stored := self._read(offset, size)) != check:
            raise self.damaged(f"the payload of {artifact.key} for {artifact.arch}")
        return stored

    def _artifact(self, record: Mapping[str, Any], payload: Extent) -> KernelCallArtifact:
        return _Artifact(self, record, payload)

    def _read(self, offset: int, size: int) -> memoryview:
        start, ahead = getattr(self._ahead, "span", (0, memoryview(b"")))
        if start <= offset <= start + len(ahead) - size:
            return memoryview(ahead[offset - start :][:size])
        content, total = self._range(offset, size)
        if len(content) != size or total not in (None, self.header.size):
            raise self.damaged("its size")
        return content

    def _range(self, offset: int, size: int) -> tuple[memoryview, int | None]:
        """The bytes, and the size of the whole file if the host tells it."""
        headers = {"Range": f"bytes={offset}-{offset + size - 1}"}
        request = Request(self._address, headers, expected=(206, 416), most=max(size, 1 << 16))
        try:
            reply = self._endpoint.ask(request)
        except (NotFound, Unauthorized):
            if self._address == self._endpoint.address:
                raise
            # Where a redirect led is remembered, which saves a request each time. But signed links expire.
            reply = self._endpoint.ask(request._replace(address=self._endpoint.address))
        self._address = reply.address
        if reply.status == 416:
            return memoryview(b""), 0
        match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
        if not match or int(match[1]) != offset:
            raise Unreachable(f"{self._endpoint.url} answered with another range than the one asked for")
        return memoryview(reply.body), None if match[2] == "*" else int(match[2])


class _Artifact(KernelCallArtifact):
    def __init__(self, file: _File, record: Mapping[str, Any], extent: Extent) -> None:
        self._file, self.record, self.extent = file, record, extent

    def read_ahead(self, end: int) -> None:
        self._file.read_ahead(self.extent[0], end)

    def read(self) -> memoryview:
        return self._file.payload(self.extent, self)

    def stored(self) -> memoryview:
        try:
            return self.read()
        except Corrupt:
            if not self._file.source.has_changed(self._file):
                raise
        return self._file.source.fetch(self)
