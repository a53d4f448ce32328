"""The payload route: validators, ranges, encodings and cache headers."""

import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import parse_qsl

from kerndex.formats.compression import Expansion
from kerndex.formats.errors import ArgumentMismatch
from kerndex.service.holdings import Holdings
from kerndex.service.responses import Answer, problem

PATH = re.compile(r"/v1/kernels/([^/]+)/([^/]+)/([^/]+)/payload")
_RANGE = re.compile(rb"bytes=([0-9]{0,20})-([0-9]{0,20})")
_ZSTD = re.compile(rb"(?:^|,)\s*zstd\s*(?:$|,|;\s*q=(?:1|0\.0*[1-9]))", re.IGNORECASE)


class Downloads:
    def __init__(self, holdings: Holdings, private: bool) -> None:
        self._holdings, self._audience = holdings, b"private" if private else b"public"
        self._whole = lru_cache(maxsize=4096)(self._prepare)
        holdings.on_change = self._whole.cache_clear

    def answer(self, path: str, query: bytes, headers: Mapping[bytes, bytes]) -> Answer:
        """For a path that matches `PATH`."""
        whole, tag, compressed = self._whole(path, query)
        if compressed and b"range" not in headers and _ZSTD.search(headers.get(b"accept-encoding", b"")):
            whole = compressed
        if b"if-none-match" in headers:
            tags = [each.strip().removeprefix(b"W/") for each in headers[b"if-none-match"].split(b",")]
            if tag in tags or b"*" in tags:
                return Answer(304, whole.headers[2:])
        if b"range" in headers and headers.get(b"if-range", tag) == tag:
            return _part(whole, headers[b"range"])
        return whole

    def _prepare(self, path: str, query: bytes) -> tuple[Answer, bytes, Answer | None]:
        """The plain answer, its ETag, and the answer as it is stored if that differs. None holds a copy."""
        target, version, format = path.split("/")[3:6]
        options = dict(parse_qsl(query.decode("latin-1"))) if query else {}
        named, holdings = (target, version, format, options.get("arch")), self._holdings
        artifact = holdings.by_digest(*named, options["sha256"]) if "sha256" in options else holdings.source.get(*named)
        stored, size, tag = artifact.stored(), artifact.size, b'"%s"' % artifact.sha256.encode()
        # A rebuild may change a version's bytes, so only a URL with the digest in it is kept for good.
        life = (
            b"max-age=31536000, immutable"
            if "sha256" in options
            else b"no-cache"
            if version == "latest"
            else b"max-age=300"
        )
        headers = [
            (b"content-length", b"%d" % size),
            (b"content-type", b"application/octet-stream"),
            (b"etag", tag),
            (b"cache-control", b"%s, %s" % (self._audience, life)),
            (b"accept-ranges", b"bytes"),
        ]
        if len(stored) == size:
            return Answer(200, headers, stored), tag, None
        headers.append((b"vary", b"Accept-Encoding"))
        # Weak, since another build could compress the same payload to other bytes.
        changed = {b"content-length": b"%d" % len(stored), b"etag": b"W/" + tag, b"content-encoding": b"zstd"}
        return (
            Answer(200, headers, Expansion(stored, range(size))),
            tag,
            Answer(200, [*(dict(headers) | changed).items()], stored),
        )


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
