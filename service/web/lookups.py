"""The routes that list kernels and give their records."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from kerndex.formats.errors import Error, LimitExceeded, NotFound
from kerndex.formats.keys import Key
from kerndex.formats.media import MSGPACK
from kerndex.service import wire
from kerndex.service.holdings import Holdings
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import bundles, models, requests
from kerndex.service.web.requests import LookupRequest, respond

_BYTES_PER_KEY = 512
_KEYS_AT_A_TIME = 256
_PAGE_BYTES = 1 << 20
_MAX_WORDS = 16

Limit = Annotated[int, Query(ge=1, le=10_000)]


def add_lookup_routes(app: FastAPI, holdings: Holdings, tally: Tally, limits: Limits) -> None:
    @contextmanager
    def counted(route: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            tally.lookups[route, error.code] += 1
            raise
        tally.lookups[route, "ok"] += 1

    @app.post("/v1/lookup", response_class=Response, openapi_extra=requests.describe(LookupRequest))
    async def lookup(request: Request) -> Response:
        """Many records with their payloads, in msgpack; nil for a key that is absent."""
        most = wire.limit("keys", limits.keys)
        keys = (await requests.read(LookupRequest, request, _BYTES_PER_KEY * (limits.keys + 1), most, limits)).keys
        if len(keys) > limits.keys:
            raise LimitExceeded(f"{len(keys)} keys were asked for; {most}")
        bundle = bundles.Bundle(holdings.source, len(keys), limits.body, request.state.share)
        for first in range(0, len(keys), _KEYS_AT_A_TIME):
            if first:
                await asyncio.sleep(0)  # Others' requests get their turn.
            bundle.add(keys[first : first + _KEYS_AT_A_TIME])
        tally.lookups["lookup", "not_found"] += bundle.absent
        tally.lookups["lookup", "ok"] += len(keys) - bundle.absent
        return Response(b"".join(bundle.parts), media_type=MSGPACK)

    @app.get("/v1/kernels", response_model=models.Listing)
    async def list_keys(request: Request, prefix: str = "", after: str = "", limit: Limit = 1000) -> Response:
        """The keys whose target starts with `prefix`, a page at a time."""
        with counted("list"):
            return _listing(request, holdings.source.keys(prefix, _cursor(after)), limit)

    @app.get("/v1/search", response_model=models.Listing)
    async def search(request: Request, q: str = "", after: str = "", limit: Limit = 1000) -> Response:
        """The keys that have every word of `q` somewhere in them, in any case, a page at a time."""
        with counted("list"):
            words = sorted(set(q.lower().split()), key=len, reverse=True)
            if len(words) > _MAX_WORDS:
                raise LimitExceeded(f"the search has {len(words)} words; the limit is {_MAX_WORDS}")
            return await holdings.aside(_listing, request, holdings.source.search(words, _cursor(after)), limit)

    @app.get("/v1/artifacts", response_model=models.Records)
    async def all_records(request: Request, prefix: str = "", after: str = "", limit: Limit = 1000) -> Response:
        """The records of up to `limit` kernels whose target starts with `prefix`, a page at a time."""

        def page() -> Response:
            records, size = [], 0
            for count, kernel in enumerate(filter(None, source.kernels(prefix, _cursor(after))), 1):
                records += [each.record for each in kernel]
                size += sum(len(each.packed_record()) for each in kernel)
                if count == limit or size > _PAGE_BYTES:
                    return respond(request, {"artifacts": records, "next": str(kernel[-1].key)})
            return respond(request, {"artifacts": records, "next": None})

        with counted("list"):
            source = holdings.source
            return await holdings.aside(page)

    @app.get("/v1/kernels/{target}/{version}")
    async def records(request: Request, target: str, version: str, replaced: bool = False) -> Response:
        """The records of every format and architecture of one version; or those that rebuilds have replaced."""
        with counted("record"):
            kernel = holdings.source.artifacts(target, version)
            found = holdings.source.replaced(*kernel[0].key[:2]) if replaced else kernel
            return respond(request, {"artifacts": [artifact.record for artifact in found]})

    @app.get("/v1/kernels/{target}/{version}/{format}")
    async def record(request: Request, target: str, version: str, format: str, arch: str | None = None) -> Response:
        """The record of the most portable variant, or of the one for `arch`; and the key's architectures."""
        with counted("record"):
            found = holdings.source.get(target, version, format, arch)
            siblings = holdings.source.artifacts(found.target, found.version)
        return respond(request, {**found.record, "variants": [a.arch for a in siblings if a.format == found.format]})

    # `Front` answers this route. It stands here for the schema.
    @app.get("/v1/kernels/{target}/{version}/{format}/payload", response_class=Response)
    async def payload(
        target: str, version: str, format: str, arch: str | None = None, sha256: str | None = None
    ) -> None:
        """The bytes, with ETag, Range and HEAD. With `sha256`, only those bytes, cacheable for good."""
        raise NotFound("there is no such payload")


def _cursor(after: str) -> Key | None:
    return Key.parse(after) if after else None


def _listing(request: Request, found: Iterator[Key], limit: int) -> Response:
    keys = list(islice(found, limit + 1))
    following = str(keys[limit - 1]) if len(keys) > limit else None
    return respond(request, {"kernels": [key._asdict() for key in keys[:limit]], "next": following})
