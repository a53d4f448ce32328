"""Answers small payload requests as soon as they are parsed, in one write and without a task."""

from typing import Any

from kerndex.service.connection import Connection
from kerndex.service.front import Front
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally

_LARGEST = 1 << 16


class Shortcut(Connection):
    """Whatever is in any way unusual takes uvicorn's usual way, to the same `Front`."""

    def __init__(self, front: Front, limits: Limits, tally: Tally, **from_uvicorn: Any) -> None:
        super().__init__(limits, tally, **from_uvicorn)
        self._front, self._answered = front, False

    def on_headers_complete(self) -> None:
        self._answered = self._answer()
        if self._answered:
            self.note_head()
        else:
            # A shortcut earlier in the same read has started the idle timer, which must not cut this one off.
            self._unset_keepalive_if_required()
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._answered:
            super().on_message_complete()

    def _answer(self) -> bool:
        path, _, query = self.url.partition(b"?")
        if not path.endswith(b"/payload") or b"%" in path:
            return False
        headers, parser = dict(self.headers), self.parser
        if (
            parser.get_method() != b"GET"
            or parser.get_http_version() != "1.1"
            or not parser.should_keep_alive()
            or not headers.keys().isdisjoint((b"content-length", b"transfer-encoding", b"upgrade"))
            or self.flow.write_paused
            or (self.cycle is not None and not self.cycle.response_complete)
        ):
            return False
        answer = self._front.answer("GET", path.decode("latin-1"), query, headers)
        if answer is None or len(answer.body) > _LARGEST:
            self.scope["state"]["answer"] = answer
            return False
        self.transport.write(answer.whole(self.server_state.default_headers))
        self.on_response_complete()
        return True
