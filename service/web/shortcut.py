"""Answers small payload requests and small launches in one write, without ASGI."""

import asyncio
from typing import Any

from kerndex.formats.errors import Error
from kerndex.service import wire
from kerndex.service.budget import SMALL
from kerndex.service.responses import problem
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import launching
from kerndex.service.web.connection import Connection
from kerndex.service.web.front import Front

_UNUSUAL = (b"transfer-encoding", b"upgrade", b"expect")


class _Launch:
    """As much of uvicorn's cycle as its protocol looks at, so that it queues the next request and drains as usual."""

    more_body = keep_alive = True
    response_started = response_complete = disconnected = False
    message_event = asyncio.Event()

    def __init__(self, path: str, headers: dict[bytes, bytes]) -> None:
        self.path, self.headers, self.body = path, headers, b""


class Shortcut(Connection):
    """Whatever is in any way unusual takes uvicorn's usual way, to the same `Front`."""

    def __init__(self, front: Front, limits: Limits, tally: Tally, **from_uvicorn: Any) -> None:
        super().__init__(limits, tally, **from_uvicorn)
        self._front, self._is_taken, self._largest_launch = front, False, min(SMALL, limits.body)
        self._launch: _Launch | None = None

    def on_headers_complete(self) -> None:
        self._is_taken = self._take()
        if self._is_taken:
            self.note_head()
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._launch:
            self.note_body()
            self._launch.body += body
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if launch := self._launch:
            self._launch, launch.more_body = None, False
            self.tasks.add(task := self.loop.create_task(self._answer(launch)))
            task.add_done_callback(self.tasks.discard)
        elif not self._is_taken:
            super().on_message_complete()

    def _take(self) -> bool:
        path, _, query = self.url.partition(b"?")
        if not path.endswith((b"/payload", b"/launch")) or b"%" in path:
            return False
        headers, parser = dict(self.headers), self.parser
        if (
            parser.get_http_version() != "1.1"
            or not parser.should_keep_alive()
            or not headers.keys().isdisjoint(_UNUSUAL)
            or self.flow.write_paused
            or (self.cycle is not None and not self.cycle.response_complete)
        ):
            return False
        method, size = parser.get_method(), headers.get(b"content-length")
        if method == b"POST" and size and len(size) < 8 and int(size) <= self._largest_launch:
            return self._take_launch(path.decode("latin-1"), headers)
        if method != b"GET" or size is not None:
            return False
        answer = self._front.answer("GET", path.decode("latin-1"), query, headers)
        if answer is None or answer.work > SMALL:
            self.scope["state"]["answer"] = answer
            return False
        self.transport.write(answer.whole(self.server_state.default_headers))
        self.on_response_complete()
        return True

    def _take_launch(self, path: str, headers: dict[bytes, bytes]) -> bool:
        if not launching.PATH.fullmatch(path):
            return False
        if refusal := self._front.answer("POST", path, b"", headers):
            self.scope["state"]["answer"] = refusal
            return False
        self.cycle = self._launch = _Launch(path, headers)  # type: ignore[assignment]
        return True

    async def _answer(self, launch: _Launch) -> None:
        try:
            answer = await self._front.launches.answer(launch.path, launch.headers, launch.body, self)
        except Exception:
            self.logger.exception("a launch failed")
            answer = problem(Error(wire.FAILED))
        if not answer or launch.disconnected or self.transport.is_closing():
            self.transport.close()
            return
        launch.response_started = True
        headers = self.server_state.default_headers + [(b"connection", b"close")] * (not launch.keep_alive)
        if len(answer.body) <= SMALL:
            self.transport.write(answer.whole(headers))
        else:
            with self._front.budget.share() as share:
                share.resize(len(answer.body))
                self.transport.writelines([answer._replace(body=b"").whole(headers), answer.body])  # type: ignore[list-item]
                if self.flow.write_paused:
                    await self.flow.drain()
        launch.response_complete = True
        if not launch.keep_alive:
            self.transport.close()
        self.on_response_complete()
