"""Calls in both directions between two parts of one server, over one socket. Many may be under way at once."""

import asyncio
import logging
import math
import socket
from collections.abc import Mapping
from itertools import count
from typing import Any

from kerndex.formats.errors import Error, Unreachable
from kerndex.service import wire
from kerndex.service.framing import Frames

Verbs = Mapping[str, Any]
"""Coroutine functions, by name."""

_ANSWER, _CANCEL, _PING = "answer", "cancel", "ping"
_SILENT_ROUNDS = 10
_BACKLOG = 1 << 20
"""Bytes waiting to be sent, past which the other side is told nothing that it can do without."""


class Peer:
    """A frame is `[number, verb, operands]`. A last operand that is bytes goes as its body, which saves copies."""

    def __init__(self, name: str, verbs: Verbs) -> None:
        self.name, self._verbs = name, verbs
        self._numbers, self._frames = count(1), Frames(self._take, (math.inf, math.inf))
        self._unsent = 0
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}

    async def open(self, sock: socket.socket) -> None:
        """From here on, `ended` is done once the other side has gone."""
        await self._frames.open(sock)
        self.ended = self._frames.ended
        self.ended.add_done_callback(self._on_end)

    async def watch(self) -> bool:
        """Wait for its end. Returns whether it was given up for its silence, as a process that hangs must be."""
        silent = 0
        while silent < _SILENT_ROUNDS:
            heard = self._frames.arrivals
            self.tell(_PING)
            if (await asyncio.wait([self.ended], timeout=1))[0]:
                return False
            # By rounds, and not by the clock, since it may be this process that has stood still.
            silent = silent + 1 if self._frames.arrivals == heard and not self._is_taking_in() else 0
        self.close()
        await asyncio.wait([self.ended])
        return True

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
        return self._lost() if self._frames.transport.is_closing() else None

    @property
    def is_behind(self) -> bool:
        return self._frames.transport.is_closing() or self._frames.transport.get_write_buffer_size() > _BACKLOG

    def close(self) -> None:
        self._frames.transport.abort()

    def _is_taking_in(self) -> bool:
        """A ping may be waiting behind a long body."""
        before, self._unsent = self._unsent, self._frames.transport.get_write_buffer_size()
        return self._unsent < before

    def _on_end(self, ended: object) -> None:
        for answer in self._asked.values():
            if not answer.done():
                answer.set_exception(self._lost())
        for task in self._serving.values():
            task.cancel()

    def _take(self, header: Any, body: bytes) -> None:
        number, verb, operands = header
        operands += [body] * bool(body)
        if verb == _CANCEL:
            if task := self._serving.pop(number, None):
                task.cancel()
        elif verb == _PING:
            self._send(number, _ANSWER, None, None)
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
        self._frames.send((number, verb, operands), body)

    def _lost(self) -> Error:
        return Unreachable(f"{self.name} was lost")
