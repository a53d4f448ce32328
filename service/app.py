"""The HTTP routes."""

import socket
from itertools import islice
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerndex.formats.errors import ArgumentMismatch, Error, LimitExceeded, NotFound, Overloaded, about
from kerndex.formats.keys import Key
from kerndex.registry.source import Source
from kerndex.service import bodies, models, responses
from kerndex.service.supervisor import Supervisor
from kerndex.service.wire import JSON, MAX_BODY, MSGPACK

Model = TypeVar("Model", bound=BaseModel)


def create_app(source: Source, supervisor: Supervisor) -> FastAPI:
    problem = {
        "description": "An error",
        "content": {responses.PROBLEM: {"schema": models.Problem.model_json_schema()}},
    }
    app = FastAPI(
        title="kerndex",
        version="1",
        lifespan=lambda _: supervisor.running(),
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": problem},
        exception_handlers=dict.fromkeys((Error, HTTPException, RequestValidationError, ClientDisconnect), _refusal),
    )
    _add_launch_routes(app, source, supervisor)
    _add_registry_routes(app, source)
    return app


def _add_registry_routes(app: FastAPI, source: Source) -> None:
    @app.get("/v1/kernels", response_model=models.Listing)
    async def list_keys(
        request: Request, prefix: str = "", after: str = "", limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
    ) -> Response:
        """The keys whose target starts with `prefix`, a page at a time."""
        keys = list(islice(source.keys(prefix, Key.parse(after) if after else None), limit + 1))
        following = str(keys[limit - 1]) if len(keys) > limit else None
        return _respond(request, {"kernels": [key._asdict() for key in keys[:limit]], "next": following})

    @app.get("/v1/kernels/{target}/{version}")
    async def records(request: Request, target: str, version: str) -> Response:
        """The records of every format and architecture of one version."""
        return _respond(request, {"artifacts": [artifact.record for artifact in source.artifacts(target, version)]})

    @app.get("/v1/kernels/{target}/{version}/{format}")
    async def record(request: Request, target: str, version: str, format: str, arch: str | None = None) -> Response:
        """The record of the most portable variant, or of the one for `arch`; and the key's architectures."""
        found = source.get(target, version, format, arch)
        siblings = source.artifacts(found.target, found.version)
        return _respond(request, {**found.record, "variants": [a.arch for a in siblings if a.format == found.format]})

    @app.post("/v1/lookup", response_class=Response, openapi_extra=_takes(models.LookupRequest))
    async def lookup(request: Request) -> Response:
        """Many records with their payloads, in msgpack; nil for a key that is absent."""
        keys = _parse(models.LookupRequest, *await _read_body(request)).keys
        if len(keys) > models.MAX_LOOKUP_KEYS:
            raise LimitExceeded(f"{len(keys)} keys were asked for; the limit is {models.MAX_LOOKUP_KEYS}")
        found = [source.find(*key) for key in keys]
        if (size := sum(artifact.size for artifact in found if artifact)) > MAX_BODY:
            raise LimitExceeded(f"the payloads take {size} bytes; the limit is {MAX_BODY}. Fetch them one by one")
        artifacts = [artifact and {**artifact.record, "payload": artifact.payload} for artifact in found]
        return Response(bodies.encode({"artifacts": artifacts}, MSGPACK), media_type=MSGPACK)

    # `Front` answers this route. It stands here for the schema.
    @app.get("/v1/kernels/{target}/{version}/{format}/payload", response_class=Response)
    async def payload(
        target: str, version: str, format: str, arch: str | None = None, sha256: str | None = None
    ) -> None:
        """The bytes, with ETag, Range and HEAD. With `sha256`, only those bytes, cacheable for good."""
        raise NotFound("there is no such payload")


def _add_launch_routes(app: FastAPI, source: Source, supervisor: Supervisor) -> None:
    @app.post(
        "/v1/kernels/{target}/{version}/launch",
        response_model=models.LaunchAnswer,
        openapi_extra=_takes(models.LaunchRequest),
    )
    async def launch(request: Request, target: str, version: str) -> Response:
        """Run a kernel once, on a shared worker."""
        name = source.artifacts(target, version)[0].key.name
        body, given = await _read_body(request)
        asked, wanted = _parse(models.LaunchRequest, body, given), _wanted(request, given)
        with about(name):
            answer = await supervisor.crew(asked.backend).launch(asked.deadline, [name, given, wanted], body)
        return Response(answer, media_type=wanted)

    @app.get("/v1/connect", response_class=Response)
    async def connect(backend: str | None = None, deadline: float | None = None) -> None:
        """Upgrades to the binary protocol of `kerndex.connect`."""
        raise ArgumentMismatch("this route takes only an upgrade; a proxy must pass on Upgrade and Connection")

    @app.get("/v1/workers")
    async def workers() -> models.Workers:
        node = socket.gethostname()
        return models.Workers(
            workers=[
                models.Worker(backend=each.backend, device=each.device, node=node, pid=each.pid, state=each.state)
                for crew in supervisor.crews.values()
                for each in crew.workers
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


async def _read_body(request: Request) -> tuple[bytes, str]:
    if not (kind := bodies.media_type(request.headers.get("content-type", ""))):
        raise ArgumentMismatch(f"the Content-Type must be {JSON} or {MSGPACK}").with_status(415)
    chunks, size, announced = [], 0, int(request.headers.get("content-length", 0))
    if announced <= MAX_BODY:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY:
                break
    if max(size, announced) > MAX_BODY:
        raise LimitExceeded(f"the body is over {MAX_BODY} bytes; use kerndex.connect for more").with_status(413)
    return b"".join(chunks), kind


def _parse(model: type[Model], body: bytes, kind: str) -> Model:
    try:
        return model.model_validate(bodies.decode(body, kind))
    except ValidationError as error:
        raise _invalid(error) from None


def _wanted(request: Request, otherwise: str = JSON) -> str:
    return bodies.media_type(request.headers.get("accept", "")) or otherwise


def _respond(request: Request, data: Any) -> Response:
    kind = _wanted(request)
    return Response(bodies.encode(data, kind), media_type=kind, headers={"vary": "Accept"})


def _takes(model: type[BaseModel]) -> dict[str, Any]:
    content = {kind: {"schema": model.model_json_schema()} for kind in (JSON, MSGPACK)}
    return {"requestBody": {"required": True, "content": content}}


def _invalid(error: ValidationError | RequestValidationError) -> Error:
    parts = (f"{'.'.join(map(str, each['loc'])) or 'the body'}: {each['msg']}" for each in error.errors()[:5])
    return ArgumentMismatch("; ".join(parts))


async def _refusal(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, RequestValidationError):
        error = _invalid(error)
    elif isinstance(error, HTTPException):
        kind, headers = NotFound if error.status_code == 404 else ArgumentMismatch, dict(error.headers or {})
        error = kind(f"{request.method} {request.scope['path']}: {error.detail}").with_status(error.status_code)
    answer = responses.problem(error if isinstance(error, Error) else ArgumentMismatch("the body was cut short"))
    return Response(answer.body, answer.status, headers | {k.decode(): v.decode() for k, v in answer.headers})
