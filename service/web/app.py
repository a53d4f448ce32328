"""The HTTP routes."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerndex.formats.errors import ArgumentMismatch, Error, NotFound
from kerndex.formats.media import PROBLEM
from kerndex.service import responses, wire
from kerndex.service.catalogue.routes import add_catalogue_routes
from kerndex.service.holdings import Holdings
from kerndex.service.metrics import CONTENT_TYPE
from kerndex.service.office.protocol import Office
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import models, requests
from kerndex.service.web.lookups import add_lookup_routes
from kerndex.service.web.publishing import add_publishing_routes
from kerndex.service.web.requests import LaunchRequest


def create_app(holdings: Holdings, office: Office, limits: Limits, tally: Tally) -> FastAPI:
    problem = {
        "description": "An error",
        "content": {PROBLEM: {"schema": models.Problem.model_json_schema()}},
    }
    failures = (Error, HTTPException, RequestValidationError, ClientDisconnect, Exception)
    app = FastAPI(
        title="kerndex",
        version="1",
        docs_url=None,  # Those pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": problem},
        exception_handlers=dict.fromkeys(failures, partial(_refusal, tally)),
    )
    _describe_launch_routes(app)
    add_lookup_routes(app, holdings, tally, limits)
    add_publishing_routes(app, holdings, office, tally, limits)
    add_catalogue_routes(app, holdings, office)
    _add_operators_routes(app, office)
    return app


def _describe_launch_routes(app: FastAPI) -> None:
    """`Front` and `Upgrade` answer these. They stand here for the schema."""

    @app.post(
        "/v1/kernels/{target}/{version}/launch",
        response_model=models.LaunchAnswer,
        openapi_extra=requests.describe(LaunchRequest),
    )
    async def launch(target: str, version: str) -> None:
        """Run a kernel once, on a shared worker."""
        raise NotFound("there is no such kernel")

    @app.get("/v1/connect", response_class=Response)
    async def connect(backend: str | None = None, deadline: float | None = None) -> None:
        """Upgrades to the binary protocol of `kerndex.connect`."""
        raise ArgumentMismatch("this route takes only an upgrade; a proxy must pass on Upgrade and Connection")


def _add_operators_routes(app: FastAPI, office: Office) -> None:
    @app.get("/metrics", response_class=Response)
    async def measures() -> Response:
        """In Prometheus's text format."""
        return Response(await office.metrics(), media_type=CONTENT_TYPE)

    @app.get("/v1/workers")
    async def workers() -> models.Workers:
        return models.Workers(**await office.workers())

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        """The server is up."""
        return {"status": "ok"}

    @app.get("/readyz")
    async def readiness() -> dict[str, Any]:
        """Every backend that this machine has can launch."""
        return {"status": "ready", "backends": await office.readiness()}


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
    answer = responses.problem(error if isinstance(error, Error) else Error(wire.FAILED))
    return Response(answer.body, answer.status, headers | {k.decode(): v.decode() for k, v in answer.headers})
