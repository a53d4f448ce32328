"""The routes that take a push."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from fastapi import FastAPI, Request, Response

from kerndex.formats.artifact import FetchedArtifact, KernelCallArtifact
from kerndex.formats.errors import ArgumentMismatch, Error
from kerndex.formats.media import REGISTRY
from kerndex.registry.files import Draft
from kerndex.service import wire
from kerndex.service.holdings import Holdings
from kerndex.service.logs import log
from kerndex.service.office.keeper import storing
from kerndex.service.office.protocol import Office
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import models, requests
from kerndex.service.web.requests import PlanRequest, respond

_KINDS = (REGISTRY, "application/octet-stream")
_WRITE_FROM = 1 << 20
_BYTES = {"type": "string", "format": "binary"}
_FILE = {"requestBody": {"required": True, "content": {kind: {"schema": _BYTES} for kind in _KINDS}}}


def add_publishing_routes(app: FastAPI, holdings: Holdings, office: Office, tally: Tally, limits: Limits) -> None:
    @contextmanager
    def noting_refusal() -> Iterator[None]:
        try:
            with storing():
                yield
        except Error as error:
            tally.pushes[error.code] += 1
            log(logging.WARNING, "push_refused", code=error.code, cause=str(error))
            raise

    @app.post("/v1/push/plan", response_model=models.Plan, openapi_extra=requests.describe(PlanRequest))
    async def plan(request: Request, rebuilt: bool = False) -> Response:
        """For each record, whether a push needs to send its variant. It changes nothing."""
        with noting_refusal():
            asked = await requests.read(PlanRequest, request, limits.body, wire.limit("body", limits.body), limits)
            artifacts: Iterator[KernelCallArtifact] = map(FetchedArtifact, asked.artifacts)
            kernels = [[*kernel] for _, kernel in groupby(artifacts, key=lambda artifact: artifact.key[:2])]
            return respond(request, {"needed": await holdings.aside(holdings.plan, kernels, rebuilt)})

    @app.post("/v1/push", response_model=models.Pushed, openapi_extra=_FILE)
    async def push(request: Request, rebuilt: bool = False) -> Response:
        """Add the kernels of a .kdx file, all or none. They are on disk before the answer."""
        with noting_refusal():
            if request.headers.get("content-type", "").partition(";")[0].strip().lower() not in _KINDS:
                raise ArgumentMismatch(f"the Content-Type must be {REGISTRY}").with_status(415)
            with holdings.segments.draft() as draft:
                await receive(request, draft)
                report = await office.publish(draft, rebuilt)
        tally.pushes["ok"] += 1
        return respond(request, report)

    async def receive(request: Request, draft: Draft) -> None:
        pieces, size = [], 0
        too_large = f"the file is too large; {wire.limit('push', limits.push)}"
        async for piece in requests.pieces(request, limits.push, too_large):
            pieces.append(piece)
            if (size := size + len(piece)) >= _WRITE_FROM:
                await holdings.aside(draft.file.writelines, pieces)
                pieces, size = [], 0
        await holdings.aside(draft.file.writelines, pieces)
        await holdings.aside(draft.file.flush)
