"""The payload route: validators, ranges and cache headers."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import parse_qsl

from kerndex.formats.errors import ArgumentMismatch, NotFound
from kerndex.registry.source import Source
from kerndex.service.responses import Answer, problem

PATH = re.compile(r"/v1/kernels/([^/]+)/([^/]+)/([^/]+)/payload")
_RANGE = re.compile(rb"bytes=([0-9]{0,20})-([0-9]{0,20})")


class Downloads:
    def __init__(self, source: Source, private: bool) -> None:
        self._source, self._audience = source, b"private" if private else b"public"
        self._whole = lru_cache(maxsize=4096)(self._find)

    def answer(self, path: str, query: bytes, headers: Mapping[bytes, bytes]) -> Answer:
        """For a path that matches `PATH`."""
        whole, tag = self._whole(path, query)
        if b"if-none-match" in headers:
            tags = [each.strip().removeprefix(b"W/") for each in headers[b"if-none-match"].split(b",")]
            if tag in tags or b"*" in tags:
                return Answer(304, whole.headers[2:])
        if b"range" in headers and headers.get(b"if-range", tag) == tag:
            return _part(whole, headers[b"range"])
        return whole

    def _find(self, path: str, query: bytes) -> tuple[Answer, bytes]:
        target, version, format = path.split("/")[3:6]
        options = dict(parse_qsl(query.decode("latin-1"))) if query else {}
        artifact = self._source.get(target, version, format, options.get("arch"))
        digest, payload = artifact.sha256, artifact.payload
        if options.get("sha256", digest) != digest:
            raise NotFound(f"{artifact.key} for {artifact.arch} has the digest {digest}, not the one asked for")
        # A rebuild may change a version's bytes, so only a URL with the digest in it is kept for good.
        life = (
            b"max-age=31536000, immutable"
            if "sha256" in options
            else b"no-cache"
            if version == "latest"
            else b"max-age=300"
        )
        tag = b'"%s"' % digest.encode()
        headers = [
            (b"content-length", b"%d" % len(payload)),
            (b"content-type", b"application/octet-stream"),
            (b"etag", tag),
            (b"cache-control", b"%s, %s" % (self._audience, life)),
            (b"accept-ranges", b"bytes"),
        ]
        return Answer(200, headers, payload), tag


def _part(whole: Answer, header: bytes) -> Answer:
    """RFC 9110 lets a server ignore a Range that it does not take: here, one that is malformed or multiple."""
    size, match = len(whole.body), _RANGE.fullmatch(header.strip().lower())
    if not match or not (match[1] or match[2]) or (match[1] and match[2] and int(match[1]) > int(match[2])):
        return whole
    if match[1]:
        start, end = int(match[1]), min(int(match[2] or size) + 1, size)
    else:
        start, end = max(size - int(match[2]), 0), size
    if start >= end:
        error = ArgumentMismatch(f"the range lies outside the payload's {size} bytes").with_status(416)
        return problem(error, (b"content-range", b"bytes */%d" % size))
    headers = [
        (b"content-length", b"%d" % (end - start)),
        (b"content-range", b"bytes %d-%d/%d" % (start, end - 1, size)),
    ]
    return Answer(206, [*headers, *whole.headers[1:]], whole.body[start:end])
