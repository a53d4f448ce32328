"""A registry on a server: records are asked for, payloads are fetched, verified and kept by digest."""

import contextlib
import re
import weakref
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import msgpack

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact, matches_digest
from kerndex.formats.errors import Corrupt, NotFound, Unreachable
from kerndex.formats.keys import Key
from kerndex.registry.endpoint import Endpoint
from kerndex.registry.files import cache_folder, replacing
from kerndex.registry.source import Source


class ServedSource(Source):
    def __init__(self, url: str, token: str | None = None) -> None:
        self._endpoint = Endpoint(url, token)
        weakref.finalize(self, self._endpoint.close)

    def keys(self, prefix: str = "", after: Key | None = None) -> Iterator[Key]:
        cursor = str(after) if after else ""
        while cursor is not None:
            query = urlencode({"prefix": prefix, "after": cursor, "limit": 10_000}, errors="replace")
            page = self._ask(f"/v1/kernels?{query}", "kernels")
            yield from (Key(key["target"], key["version"], key["format"]) for key in page["kernels"])
            cursor = page["next"]

    def verify(self) -> Iterator[KernelCallArtifact]:
        """Fetch everything afresh and check it, yielding each artifact that has passed."""
        for target, version in dict.fromkeys(key[:2] for key in self.keys()):
            for artifact in self.artifacts(target, version):
                self._download(artifact)
                yield artifact

    def _artifacts(self, target: str, version: int | None) -> list[KernelCallArtifact]:
        try:
            answer = self._ask(f"/v1/kernels/{target}/{'latest' if version is None else version}", "artifacts")
        except NotFound:
            return []
        found: list[KernelCallArtifact] = [FetchedArtifact(record, self._payload) for record in answer["artifacts"]]
        for artifact in found:
            if artifact.target != target or version not in (None, artifact.version):
                raise Corrupt(f"{self._endpoint.url} was asked for {target}, and sent {artifact.key}")
        return found

    def _ask(self, path: str, field: str) -> Any:
        with contextlib.suppress(ValueError):
            answer = msgpack.unpackb(self._endpoint.get(path))
            if isinstance(answer, dict) and field in answer:
                return answer
        raise Unreachable(f"{self._endpoint.url} does not answer as a kerndex server does")

    def _payload(self, artifact: KernelCallArtifact) -> memoryview:
        # The digest becomes a file's name, and the server chose it.
        if not re.fullmatch(r"[0-9a-f]{64}", artifact.sha256):
            raise Corrupt(f"{artifact.key} has no valid SHA-256")
        path = cache_folder("payloads") / artifact.sha256
        with contextlib.suppress(OSError):
            if matches_digest(artifact, payload := path.read_bytes()):
                return memoryview(payload)
        payload = self._download(artifact)
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs the next fetch.
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(payload)
        return memoryview(payload)

    def _download(self, artifact: KernelCallArtifact) -> bytes:
        query = urlencode({"arch": artifact.arch, "sha256": artifact.sha256})
        payload = self._endpoint.get(f"/v1/kernels/{artifact.variant.key}/payload?{query}")
        if not matches_digest(artifact, payload):
            raise Corrupt(f"the payload of {artifact.key} from {self._endpoint.url} does not match its SHA-256")
        return payload
