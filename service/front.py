"""The ASGI layer before FastAPI: every request's guard, and payloads, which cannot afford a framework."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kerndex.formats.errors import Error
from kerndex.service import downloads
from kerndex.service.budget import Budget
from kerndex.service.downloads import Downloads
from kerndex.service.guard import Guard
from kerndex.service.responses import Answer, problem
from kerndex.service.tally import Tally

_CHUNK = 1 << 18


class Front:
    def __init__(self, app: ASGIApp, guard: Guard, payloads: Downloads, budget: Budget, tally: Tally) -> None:
        self._app, self._guard, self._payloads, self._budget, self._tally = app, guard, payloads, budget, tally

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = scope["method"], scope["path"], scope["query_string"], dict(scope["headers"])
        if answer := scope["state"].get("answer") or self.answer(*request):
            await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
            await _in_pieces(
                send, {"type": "http.response.body", "body": b"" if scope["method"] == "HEAD" else answer.body}
            )
            return
        with self._budget.share() as share:
            scope["state"]["share"] = share

            async def send_counted(message: Message) -> None:
                if "body" in message:
                    share.resize(len(message["body"]))
                await _in_pieces(send, message)

            await self._app(scope, receive, send_counted)

    def answer(self, method: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> Answer | None:
        """None leaves the request to FastAPI."""
        if refusal := self._guard.refusal(path, headers):
            return problem(refusal)
        if method not in ("GET", "HEAD") or not downloads.PATH.fullmatch(path):
            return None
        try:
            answer = self._payloads.answer(path, query, headers)
        except Error as error:
            self._tally.lookups["payload", error.code] += 1
            return problem(error)
        self._tally.lookups["payload", "ok"] += 1
        return answer


async def _in_pieces(send: Send, message: Message) -> None:
    """So that a slow reader holds up the sending, and no copy piles up in memory."""
    if len(message.get("body", b"")) > _CHUNK:
        body = memoryview(message["body"])
        while len(body) > _CHUNK:
            await send({"type": "http.response.body", "body": body[:_CHUNK], "more_body": True})
            body = body[_CHUNK:]
        message = {**message, "body": bytes(body)}
    await send(message)
