"""The ASGI layer before FastAPI: every request's guard, and payloads, which cannot afford a framework."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kerndex.formats.errors import Error
from kerndex.service import downloads
from kerndex.service.downloads import Downloads
from kerndex.service.guard import Guard
from kerndex.service.responses import Answer, problem

_CHUNK = 1 << 20


class Front:
    def __init__(self, app: ASGIApp, guard: Guard, payloads: Downloads) -> None:
        self._app, self._guard, self._payloads = app, guard, payloads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (
            answer := self.answer(scope["method"], scope["path"], scope["query_string"], dict(scope["headers"]))
        ):
            await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
            body = b"" if scope["method"] == "HEAD" else answer.body
            # In pieces, so that a slow reader holds up the sending, and no copy piles up in memory.
            while len(body) > _CHUNK:
                await send({"type": "http.response.body", "body": body[:_CHUNK], "more_body": True})
                body = body[_CHUNK:]
            await send({"type": "http.response.body", "body": body})
        else:
            await self._app(scope, receive, send)

    def answer(self, method: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> Answer | None:
        """None leaves the request to FastAPI."""
        try:
            self._guard.check(path, headers)
            if method in ("GET", "HEAD") and downloads.PATH.fullmatch(path):
                return self._payloads.answer(path, query, headers)
        except Error as error:
            return problem(error)
        return None
