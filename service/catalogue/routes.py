"""The page, and the two answers that only it needs."""

import base64
import hashlib
from functools import cache, lru_cache
from importlib.resources import files
from itertools import takewhile
from typing import Annotated

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import HTMLResponse

from kerndex.formats.signing import signers
from kerndex.service.catalogue.snippets import snippets
from kerndex.service.holdings import Holdings
from kerndex.service.office.protocol import Office
from kerndex.service.web.requests import respond


def add_catalogue_routes(app: FastAPI, holdings: Holdings, office: Office) -> None:
    count_keys = lru_cache(1)(lambda generation: holdings.count_keys())

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """The catalogue, for a browser."""
        text, policy = _page()
        headers = {"content-security-policy": policy, "x-content-type-options": "nosniff", "cache-control": "no-cache"}
        return HTMLResponse(text, headers=headers)

    @app.get("/v1/catalogue", include_in_schema=False)
    async def summary(request: Request) -> Response:
        keys = await holdings.aside(count_keys, holdings.generation)
        return respond(
            request,
            {"name": holdings.path.name, "keys": keys, "refusal": await office.refusal(), "state": holdings.generation},
        )

    @app.get("/v1/catalogue/{name:path}", include_in_schema=False)
    async def kernel(request: Request, name: str, url: Annotated[str, Query(max_length=2000)]) -> Response:
        """`url` is the server's as the browser knows it, which a proxy may have changed."""

        def describe() -> Response:
            found = source.artifacts(name)
            target, withheld = found[0].target, source.withheld(*found[0].key[:2])
            versions = {key.version for key in takewhile(lambda key: key.target == target, source.keys(target))}
            return respond(
                request,
                {
                    "versions": sorted(versions, reverse=True),
                    # As text, since JavaScript would round a large number.
                    "bounds": [_spell(axis, bounds.to_data()) for axis, bounds in found[0].contract.bounds.items()],
                    "artifacts": [{**each.record, "signers": signers(each)} for each in found],
                    "withheld": [f"{each.format} {each.arch}" for each in withheld],
                    "snippets": snippets(found, url.rstrip("/"), "authorization" in request.headers),
                },
            )

        source = holdings.source
        return await holdings.aside(describe)


def _spell(name: str, bounds: dict[str, int]) -> str:
    return f"{name}: {', '.join(f'{word} {value:,}'.replace('_', ' ') for word, value in bounds.items())}"


@cache
def _page() -> tuple[str, str]:
    """One document, and a policy that lets nothing run or load but its own script and style."""
    text, hashes = files(__package__).joinpath("page.html").read_text("utf-8"), {}
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        content = files(__package__).joinpath(name).read_text("utf-8")
        text = text.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")
        hashes[tag] = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
    own = "; ".join(f"{tag}-src 'sha256-{digest}'" for tag, digest in hashes.items())
    rest = "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return text, f"default-src 'none'; {own}; {rest}; require-trusted-types-for 'script'"
