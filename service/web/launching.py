"""POST /v1/kernels/{target}/{version}/launch, which cannot afford a framework."""

import asyncio
import re
from collections.abc import Awaitable, Mapping
from functools import lru_cache

from starlette.requests import ClientDisconnect

from kerndex.formats.errors import Error, Overloaded
from kerndex.service import bodies, wire
from kerndex.service.holdings import Holdings
from kerndex.service.office.protocol import Office
from kerndex.service.responses import Answer, problem
from kerndex.service.settings import Limits
from kerndex.service.tally import Tally
from kerndex.service.web import requests
from kerndex.service.web.connection import Connection
from kerndex.service.web.requests import LaunchRequest

PATH = re.compile(r"/v1/kernels/([^/]+)/([^/]+)/launch")


class Launches:
    def __init__(self, holdings: Holdings, office: Office, limits: Limits, tally: Tally) -> None:
        self._holdings, self._office, self._limits, self._tally = holdings, office, limits, tally
        self.too_large = f"kerndex.connect takes more, but {wire.limit('body', limits.body)}"
        self._name = lru_cache(1024)(self._resolve)

    async def answer(
        self, path: str, headers: Mapping[bytes, bytes], body: bytes | Awaitable[bytearray], connection: Connection
    ) -> Answer | None:
        """For a path that matches `PATH`. None if the client has hung up."""
        name = None
        try:
            content = body if isinstance(body, bytes) else await body
            name, given = self._name(path, self._holdings.generation), requests.kind_of(headers)
            asked = requests.parse(LaunchRequest, content, given, self._limits)
        except ClientDisconnect:
            self._tally.launched(name, "none", "abandoned")
            return None
        except Error as error:
            self._tally.launched(name, "none", error.code)
            return self._refusal(error)
        wanted = bodies.accepted_type(headers.get(b"accept", b"")) or given
        try:
            connection.cancel_on_loss()
            answer = await self._office.launch(
                asked.backend, asked.deadline, [name, given, wanted], memoryview(asked.args)
            )
        except asyncio.CancelledError:  # If its client is still there to read this, the server was stopped by force.
            return problem(Overloaded(wire.STOPPING))
        except Error as error:
            error.within(name)
            return self._refusal(error)
        finally:
            connection.on_loss = None
        return Answer(200, [(b"content-length", b"%d" % len(answer)), (b"content-type", wanted.encode())], answer)

    def _resolve(self, path: str, generation: int) -> str:
        return self._holdings.source.artifacts(*path.split("/")[3:5])[0].key.name

    def _refusal(self, error: Error) -> Answer:
        self._tally.refused(wire.limit_named(error))
        return problem(error)
