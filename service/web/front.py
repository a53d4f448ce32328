"""The ASGI layer before FastAPI: every request's guard, and payloads and launches, which cannot afford a framework."""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kerndex.formats.compression import MAX_WINDOW, Expansion
from kerndex.formats.errors import Error
from kerndex.service.budget import Budget
from kerndex.service.holdings import Holdings
from kerndex.service.office.protocol import Office
from kerndex.service.responses import PIECE, Answer, problem
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import downloads, launching, requests
from kerndex.service.web.downloads import Downloads
from kerndex.service.web.guard import Guard
from kerndex.service.web.launching import Launches


class Front:
    def __init__(
        self,
        app: ASGIApp,
        guard: Guard,
        holdings: Holdings,
        office: Office,
        limits: Limits,
        budget: Budget,
        tally: Tally,
    ) -> None:
        self._app, self._guard, self.budget, self._tally = app, guard, budget, tally
        self._payloads, self._catch_up = Downloads(holdings, guard.needs_token), holdings.catch_up
        self.launches, self._most = Launches(holdings, office, limits, tally), limits.body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope["method"], scope["path"], scope["query_string"], dict(scope["headers"])
        if answer := scope["state"].get("answer") or self.answer(*request):
            await self._send(scope, send, answer)
            return
        with self.budget.share() as share:
            scope["state"]["share"] = share

            async def send_counted(message: Message) -> None:
                if "body" in message:
                    share.resize(len(message["body"]))
                await _held(send, message)

            if scope["method"] != "POST" or not launching.PATH.fullmatch(scope["path"]):
                await self._app(scope, receive, send_counted)
                return
            body = requests.read_body(Request(scope, receive), self._most, self.launches.too_large)
            if answer := await self.launches.answer(scope["path"], request[3], body, scope["state"]["connection"]):
                await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
                await send_counted({"type": "http.response.body", "body": answer.body})

    def answer(self, method: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> Answer | None:
        """A refusal or a payload. None leaves the request to its route."""
        if refusal := self._guard.refusal(path, headers):
            return problem(refusal)
        self._catch_up()
        if method not in ("GET", "HEAD") or not downloads.PATH.fullmatch(path):
            return None
        try:
            answer = self._payloads.answer(path, query, headers)
        except Error as error:
            self._tally.lookups["payload", error.code] += 1
            return problem(error)
        self._tally.lookups["payload", "ok"] += 1
        return answer

    async def _send(self, scope: Scope, send: Send, answer: Answer) -> None:
        body = b"" if scope["method"] == "HEAD" else answer.body
        if len(body) > PIECE:
            scope["state"]["connection"].expect_long_answer()
        with self.budget.share() as share:
            if isinstance(body, Expansion):
                try:
                    share.check(cost := min(body.work, MAX_WINDOW))
                    share.resize(cost)
                except Error as error:
                    self._tally.refused("buffered")
                    answer, body = (refusal := problem(error)), refusal.body
            await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
            if isinstance(body, Expansion):
                for piece in body.pieces(PIECE):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)
                    if scope["state"]["connection"].transport.is_closing():
                        break
                body = b""
            await _held(send, {"type": "http.response.body", "body": body})


async def _held(send: Send, message: Message) -> None:
    """Return only once a long body has left. Until then uvloop keeps a view of it, and no copy."""
    if len(message.get("body", b"")) > PIECE:
        await send({**message, "more_body": True})
        message = {**message, "body": b""}
    await send(message)
