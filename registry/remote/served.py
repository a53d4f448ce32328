"""A registry on a kerndex server."""

import contextlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from urllib.parse import urlencode

import msgpack

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.errors import Corrupt, NotFound, Unreachable
from kerndex.formats.keys import Key
from kerndex.formats.media import MSGPACK
from kerndex.registry.remote.endpoint import Endpoint, Request
from kerndex.registry.source import Source


class ServedSource(Source):
    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token)

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        for page in self._pages("/v1/kernels", "kernels", prefix, after):
            yield from (Key(key["target"], key["version"], key["format"]) for key in page)

    def kernels(self, prefix: str = "", after: Key | None = None) -> Iterator[list[KernelCallArtifact]]:
        for page in self._pages("/v1/artifacts", "artifacts", prefix, after):
            artifacts: Iterator[KernelCallArtifact] = (FetchedArtifact(record, self.fetch) for record in page)
            yield from ([*kernel] for _, kernel in groupby(artifacts, key=lambda artifact: artifact.key[:2]))

    def replaced(self, target: str, version: int, lately: bool = False) -> list[KernelCallArtifact]:
        return self._kernel(target, version, "?replaced=true")

    def fetch(self, artifact: KernelCallArtifact) -> memoryview:
        query = urlencode({"arch": artifact.arch, "sha256": artifact.sha256})
        address = self._endpoint.at(f"/v1/kernels/{artifact.variant.key}/payload?{query}")
        return memoryview(self._endpoint.ask(Request(address, {"Accept-Encoding": "zstd"}, most=artifact.size)).body)

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        return self._kernel(target, version)

    def _kernel(self, target: str, version: int | None, query: str = "") -> list[KernelCallArtifact]:
        try:
            answer = self._ask(f"/v1/kernels/{target}/{'latest' if version is None else version}{query}", "artifacts")
        except NotFound:
            return []
        found: list[KernelCallArtifact] = [FetchedArtifact(record, self.fetch) for record in answer["artifacts"]]
        for artifact in found:
            if artifact.key[:2] != (target, found[0].version if version is None else version):
                raise Corrupt(f"{self._endpoint.url} was asked for {target}, and sent {artifact.key}")
        return found

    def _pages(self, path: str, field: str, prefix: str, after: Key | None) -> Iterator[list[Any]]:
        cursor = str(after) if after else ""
        while cursor is not None:
            query = urlencode({"prefix": prefix, "after": cursor, "limit": 10_000}, errors="replace")
            page = self._ask(f"{path}?{query}", field)
            yield page[field]
            cursor = page.get("next")

    def _ask(self, path: str, field: str) -> Any:
        body = self._endpoint.ask(Request(self._endpoint.at(path), {"Accept": MSGPACK})).body
        return read_answer(self._endpoint, body, field, dict)


def read_answer(endpoint: Endpoint, body: bytes, field: str, kind: type) -> Any:
    """A map whose `field` is a list of `kind`."""
    with contextlib.suppress(ValueError):
        answer = msgpack.unpackb(body)
        if type(answer) is dict and type(answer.get(field)) is list and {*map(type, answer[field])} <= {kind}:
            return answer
    raise not_kerndex(endpoint)


def not_kerndex(endpoint: Endpoint) -> Unreachable:
    return Unreachable(f"{endpoint.url} does not answer as a kerndex server does")
