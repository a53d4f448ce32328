"""Takes in a request's body, within the limits, and reads no more of it than the server itself needs."""

from collections.abc import AsyncIterator, Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, cast

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from kerndex.formats.deadlines import DEFAULT_DEADLINE, MAX_DEADLINE
from kerndex.formats.errors import ArgumentMismatch, LimitExceeded
from kerndex.formats.media import JSON, MSGPACK
from kerndex.service import bodies
from kerndex.service.budget import Share
from kerndex.service.settings import Limits

_NAME = Annotated[str, msgspec.Meta(max_length=1000)]


class LaunchRequest(msgspec.Struct, forbid_unknown_fields=True):
    backend: Annotated[
        str,
        msgspec.Meta(max_length=100, description='"cpu", "cuda", "cuda:N", or one that is installed', examples=["cpu"]),
    ]
    args: msgspec.Raw = msgspec.Raw()
    """Left as bytes: making objects of a large array would hold up every other request."""
    deadline: Annotated[float, msgspec.Meta(gt=0, le=MAX_DEADLINE, description="Seconds")] = DEFAULT_DEADLINE


class LookupRequest(msgspec.Struct, forbid_unknown_fields=True):
    keys: Annotated[list[tuple[_NAME, int | _NAME, _NAME]], msgspec.Meta(description="[target, version, format]")]


class PlanRequest(msgspec.Struct, forbid_unknown_fields=True):
    artifacts: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=1 << 16, description="Records, in order")]


Model = TypeVar("Model", LaunchRequest, LookupRequest, PlanRequest)


def parse(model: type[Model], body: bytes | bytearray, kind: str, limits: Limits) -> Model:
    try:
        return cast(Model, _decoder(model, kind)(body))
    except RecursionError:
        raise bodies.too_deep(limits.nesting) from None
    except msgspec.ValidationError as error:
        raise ArgumentMismatch(f"the body: {error!s:.300}") from None
    except ValueError as error:
        is_special = kind == JSON and (b"NaN" in body or b"Infinity" in body)
        hint = '. NaN and infinity are written as the strings "NaN" and "Infinity"' * is_special
        raise ArgumentMismatch(f"the body is not valid {bodies.NAMES[kind]}: {error!s:.300}{hint}") from None


@cache
def _decoder(model: type, kind: str) -> Callable[[bytes | bytearray], object]:
    return (msgspec.msgpack if kind == MSGPACK else msgspec.json).Decoder(model).decode  # type: ignore[no-any-return]


def describe(model: type[Model]) -> dict[str, Any]:
    """For the OpenAPI schema."""
    fields = msgspec.structs.fields(model)
    loose = {"args": Annotated[dict[str, Any], msgspec.Meta(description="Scalars and arrays, by the contract's names")]}
    schema = {
        "type": "object",
        "properties": {each.name: msgspec.json.schema(loose.get(each.name, each.type)) for each in fields},
        "required": [each.name for each in fields if each.required],
        "additionalProperties": False,
    }
    return {"requestBody": {"required": True, "content": {kind: {"schema": schema} for kind in (JSON, MSGPACK)}}}


def kind_of(headers: Mapping[bytes, bytes]) -> str:
    if not (kind := bodies.media_type(headers.get(b"content-type", b""))):
        raise ArgumentMismatch(f"the Content-Type must be {JSON} or {MSGPACK}").with_status(415)
    return kind


async def read(model: type[Model], request: Request, most: int, name: str, limits: Limits) -> Model:
    kind = kind_of(dict(request.scope["headers"]))
    return parse(model, await read_body(request, most, name), kind, limits)


async def read_body(request: Request, most: int, name: str) -> bytearray:
    """`name` says which limit `most` comes from."""
    share: Share = request.state.share
    body = bytearray()
    # Only what has come counts, or else promises alone could use up the budget.
    async for piece in pieces(request, most, f"the body is over {most} bytes; {name}", share.check):
        body += piece
        share.resize(len(body))
    return body


async def pieces(
    request: Request, most: int, refusal: str, check: Callable[[int], None] = lambda size: None
) -> AsyncIterator[bytes]:
    """A body as it comes. Its size is checked as it is promised, and again before each piece."""

    def admit(size: int) -> None:
        if size > most:
            raise LimitExceeded(refusal).with_status(413)
        check(size)

    admit(int(request.headers.get("content-length", 0)))
    received = 0
    async for piece in request.stream():
        admit(received := received + len(piece))
        yield piece


def respond(request: Request, data: Any) -> Response:
    kind = bodies.accepted_type(dict(request.scope["headers"]).get(b"accept", b"")) or JSON
    return Response(bodies.encode(data, kind), media_type=kind, headers={"vary": "Accept"})
