"""The HTTP routes."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerndex.formats.errors import ArgumentMismatch, Error, LimitExceeded, NotFound, Overloaded, about
from kerndex.formats.keys import Key
from kerndex.registry.source import Source
from kerndex.service import bodies, models, requests, responses, wire
from kerndex.service.logs import log
from kerndex.service.metrics import CONTENT_TYPE, Metrics
from kerndex.service.requests import LaunchRequest, LookupRequest
from kerndex.service.settings import Limits
from kerndex.service.supervisor import Supervisor
from kerndex.service.tally import Tally
from kerndex.service.wire import JSON, MSGPACK

_BYTES_PER_KEY = 512
_KEYS_AT_A_TIME = 256


def create_app(source: Source, supervisor: Supervisor, limits: Limits, metrics: Metrics) -> FastAPI:
    problem = {
        "description": "An error",
        "content": {responses.PROBLEM: {"schema": models.Problem.model_json_schema()}},
    }
    failures = (Error, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    app = FastAPI(
        title="kerndex",
        version="1",
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": problem},
        exception_handlers=dict.fromkeys(failures, partial(_refusal, supervisor.tally)),
    )
    _add_launch_routes(app, source, supervisor, limits)
    _add_registry_routes(app, source, supervisor.tally, limits)
    _add_operators_routes(app, supervisor, metrics)
    return app


def _add_registry_routes(app: FastAPI, source: Source, tally: Tally, limits: Limits) -> None:
    @contextmanager
    def counted(route: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            tally.lookups[route, error.code] += 1
            raise
        tally.lookups[route, "ok"] += 1

    @app.get("/v1/kernels", response_model=models.Listing)
    async def list_keys(
        request: Request, prefix: str = "", after: str = "", limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
    ) -> Response:
        """The keys whose target starts with `prefix`, a page at a time."""
        with counted("list"):
            keys = list(islice(source.keys(prefix, Key.parse(after) if after else None), limit + 1))
        following = str(keys[limit - 1]) if len(keys) > limit else None
        return _respond(request, {"kernels": [key._asdict() for key in keys[:limit]], "next": following})

    @app.get("/v1/kernels/{target}/{version}")
    async def records(request: Request, target: str, version: str) -> Response:
        """The records of every format and architecture of one version."""
        with counted("record"):
            return _respond(request, {"artifacts": [artifact.record for artifact in source.artifacts(target, version)]})

    @app.get("/v1/kernels/{target}/{version}/{format}")
    async def record(request: Request, target: str, version: str, format: str, arch: str | None = None) -> Response:
        """The record of the most portable variant, or of the one for `arch`; and the key's architectures."""
        with counted("record"):
            found = source.get(target, version, format, arch)
            siblings = source.artifacts(found.target, found.version)
        return _respond(request, {**found.record, "variants": [a.arch for a in siblings if a.format == found.format]})

    @app.post("/v1/lookup", response_class=Response, openapi_extra=requests.describe(LookupRequest))
    async def lookup(request: Request) -> Response:
        """Many records with their payloads, in msgpack; nil for a key that is absent."""
        most = wire.limit("keys", limits.keys)
        body, kind = await requests.read_body(request, _BYTES_PER_KEY * (limits.keys + 1), most)
        keys = requests.parse(LookupRequest, body, kind, limits).keys
        if len(keys) > limits.keys:
            raise LimitExceeded(f"{len(keys)} keys were asked for; {most}")
        found = []
        for first in range(0, len(keys), _KEYS_AT_A_TIME):
            if first:
                await asyncio.sleep(0)  # Others' requests get their turn.
            found += [source.find(*key) for key in keys[first : first + _KEYS_AT_A_TIME]]
        if (size := sum(artifact.size for artifact in found if artifact)) > limits.body:
            raise LimitExceeded(f"the payloads take {size} bytes; {wire.limit('body', limits.body)}")
        request.state.share.check(size)
        artifacts = [artifact and {**artifact.record, "payload": artifact.payload} for artifact in found]
        tally.lookups["lookup", "not_found"] += (absent := found.count(None))
        tally.lookups["lookup", "ok"] += len(found) - absent
        return Response(bodies.encode({"artifacts": artifacts}, MSGPACK), media_type=MSGPACK)

    # `Front` answers this route. It stands here for the schema.
    @app.get("/v1/kernels/{target}/{version}/{format}/payload", response_class=Response)
    async def payload(
        target: str, version: str, format: str, arch: str | None = None, sha256: str | None = None
    ) -> None:
        """The bytes, with ETag, Range and HEAD. With `sha256`, only those bytes, cacheable for good."""
        raise NotFound("there is no such payload")


def _add_launch_routes(app: FastAPI, source: Source, supervisor: Supervisor, limits: Limits) -> None:
    most = f"kerndex.connect takes more, but {wire.limit('body', limits.body)}"

    @app.post(
        "/v1/kernels/{target}/{version}/launch",
        response_model=models.LaunchAnswer,
        openapi_extra=requests.describe(LaunchRequest),
    )
    async def launch(request: Request, target: str, version: str) -> Response:
        """Run a kernel once, on a shared worker."""
        name, crew, outcome = None, None, Error.code
        try:
            name = source.artifacts(target, version)[0].key.name
            body, given = await requests.read_body(request, limits.body, most)
            asked, wanted = requests.parse(LaunchRequest, body, given, limits), _wanted(request, given)
            with about(name), request.state.connection.cancelling():
                crew = supervisor.crew(asked.backend)
                answer = await crew.launch(asked.deadline, [name, given, wanted], memoryview(asked.args))
            outcome = "ok"
            return Response(answer, media_type=wanted)
        except Error as error:
            outcome = error.code
            raise
        except (asyncio.CancelledError, ClientDisconnect):
            outcome = "abandoned"
            raise ClientDisconnect from None
        finally:
            backend = crew.backend if crew and crew.has_started else "none"
            supervisor.tally.launches[backend, "http", outcome] += 1
            log(logging.DEBUG, "launch", kernel=name, backend=backend, outcome=outcome)

    @app.get("/v1/connect", response_class=Response)
    async def connect(backend: str | None = None, deadline: float | None = None) -> None:
        """Upgrades to the binary protocol of `kerndex.connect`."""
        raise ArgumentMismatch("this route takes only an upgrade; a proxy must pass on Upgrade and Connection")


def _add_operators_routes(app: FastAPI, supervisor: Supervisor, metrics: Metrics) -> None:
    @app.get("/metrics", response_class=Response)
    async def measures() -> Response:
        """In Prometheus's text format."""
        return Response(metrics.render(), media_type=CONTENT_TYPE)

    @app.get("/v1/workers")
    async def workers() -> models.Workers:
        node = socket.gethostname()
        return models.Workers(
            workers=[
                models.Worker(backend=each.backend, device=each.device, node=node, pid=each.pid, state=each.state)
                for each in supervisor.workers
                if each.state != "ended"
            ]
        )

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """The server is up."""
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, Any]:
        """Every backend that this machine has can launch."""
        ready, backends = supervisor.readiness()
        if not ready:
            raise Overloaded("; ".join(f"{name}: {word}" for name, word in backends.items()))
        return {"status": "ready", "backends": backends}


def _wanted(request: Request, otherwise: str = JSON) -> str:
    return bodies.accepted_type(request.headers.get("accept", "")) or otherwise


def _respond(request: Request, data: Any) -> Response:
    kind = _wanted(request)
    return Response(bodies.encode(data, kind), media_type=kind, headers={"vary": "Accept"})


def _invalid(error: RequestValidationError) -> Error:
    parts = (f"{'.'.join(map(str, each['loc'])) or 'the body'}: {each['msg']}" for each in error.errors()[:5])
    return ArgumentMismatch("; ".join(parts))


async def _refusal(tally: Tally, request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, RequestValidationError):
        error = _invalid(error)
    elif isinstance(error, HTTPException):
        kind, headers = NotFound if error.status_code == 404 else ArgumentMismatch, dict(error.headers or {})
        error = kind(f"{request.method} {request.scope['path']}: {error.detail}").with_status(error.status_code)
    elif isinstance(error, Error):
        tally.refused(wire.limit_named(error))
    elif isinstance(error, ClientDisconnect):
        error = ArgumentMismatch("the body was cut short")
    answer = responses.problem(error if isinstance(error, Error) else Error("the server failed; its log has the cause"))
    return Response(answer.body, answer.status, headers | {k.decode(): v.decode() for k, v in answer.headers})
