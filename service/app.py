"""The HTTP routes."""

import asyncio
import logging
import socket
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kerndex.formats.errors import ArgumentMismatch, Error, NotFound, Overloaded, about
from kerndex.service import models, requests, responses, wire
from kerndex.service.catalogue.routes import add_catalogue_routes
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.lookups import add_lookup_routes
from kerndex.service.metrics import CONTENT_TYPE, Metrics
from kerndex.service.publishing import add_publishing_routes
from kerndex.service.requests import LaunchRequest
from kerndex.service.settings import Limits
from kerndex.service.supervisor import Supervisor
from kerndex.service.tally import Tally


def create_app(holdings: Holdings, supervisor: Supervisor, limits: Limits, metrics: Metrics) -> FastAPI:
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
    _add_launch_routes(app, holdings, supervisor, limits)
    add_lookup_routes(app, holdings, supervisor.tally, limits)
    add_publishing_routes(app, holdings, limits)
    add_catalogue_routes(app, holdings)
    _add_operators_routes(app, supervisor, metrics)
    return app


def _add_launch_routes(app: FastAPI, holdings: Holdings, supervisor: Supervisor, limits: Limits) -> None:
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
            name = holdings.source.artifacts(target, version)[0].key.name
            body, given = await requests.read_body(request, limits.body, most)
            asked, wanted = requests.parse(LaunchRequest, body, given, limits), requests.wanted(request, given)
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
