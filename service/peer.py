"""Calls in both directions between two parts of one server, over one socket. Many may be under way at once."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from itertools import count
from typing import Any

import msgpack

from kerndex.formats.errors import Error, Unreachable
from kerndex.service import wire

Verbs = Mapping[str, Any]
"""Coroutine functions, by name."""

_ANSWER, _CANCEL = "answer", "cancel"
_BACKLOG = 1 << 20
"""Bytes waiting to be sent, past which the other side is told nothing that it can do without."""


class Peer:
    """A frame is `[number, verb, operands]`. A last operand that is bytes goes as its body, which saves copies."""

    def __init__(self, name: str, verbs: Verbs) -> None:
        self.name, self._verbs = name, verbs
        self._numbers = count(1)
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}

    async def open(self, sock: socket.socket) -> None:
        """From here on, `ended` is a task that is done once the other side has gone."""
        reader, self._writer = await asyncio.open_connection(sock=sock, limit=1 << 22)
        self.ended = asyncio.create_task(self._listen(reader))

    async def call(self, verb: str, *operands: Any) -> Any:
        """Cancelling it cancels the other side's work too."""
        if loss := self.loss:
            raise loss
        answer = self._asked[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, verb, *operands)
            return await answer
        except asyncio.CancelledError:
            self._send(number, _CANCEL)
            raise
        finally:
            del self._asked[number]

    def tell(self, verb: str, *operands: Any) -> None:
        """A call whose answer nobody waits for."""
        self._send(next(self._numbers), verb, *operands)

    @property
    def loss(self) -> Error | None:
        """What a call would raise, once the other side has gone."""
        return self._lost() if self._writer.is_closing() else None

    @property
    def is_behind(self) -> bool:
        return self._writer.is_closing() or self._writer.transport.get_write_buffer_size() > _BACKLOG

    def close(self) -> None:
        self._writer.transport.abort()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                size, body_size = wire.PREFIX.unpack(await reader.readexactly(wire.PREFIX.size))
                number, verb, operands = msgpack.unpackb(await reader.readexactly(size))
                self._take(number, verb, [*operands, await reader.readexactly(body_size)] if body_size else operands)
        except (EOFError, OSError):
            pass
        finally:
            self.close()
            for answer in self._asked.values():
                if not answer.done():
                    answer.set_exception(self._lost())
            for task in self._serving.values():
                task.cancel()

    def _take(self, number: int, verb: str, operands: list[Any]) -> None:
        if verb == _CANCEL:
            if task := self._serving.pop(number, None):
                task.cancel()
        elif verb != _ANSWER:
            self._serving[number] = asyncio.create_task(self._serve(number, verb, operands))
        elif (answer := self._asked.get(number)) and not answer.done():
            problem, result = operands
            answer.set_exception(Error.from_problem(problem)) if problem else answer.set_result(result)

    async def _serve(self, number: int, verb: str, operands: list[Any]) -> None:
        try:
            self._send(number, _ANSWER, None, await self._verbs[verb](*operands))
        except Error as error:
            self._send(number, _ANSWER, error.to_problem(), None)
        except Exception:
            logging.getLogger("kerndex").exception("%s failed", verb)
            self._send(number, _ANSWER, Error(wire.FAILED).to_problem(), None)
        finally:
            self._serving.pop(number, None)

    def _send(self, number: int, verb: str, *operands: Any) -> None:
        body: bytes | memoryview = b""
        if operands and isinstance(operands[-1], bytes | memoryview) and len(operands[-1]):
            operands, body = operands[:-1], operands[-1]
        if not self._writer.is_closing():
            self._writer.writelines([wire.frame((number, verb, operands), len(body)), body])

    def _lost(self) -> Error:
        return Unreachable(f"{self.name} was lost")
