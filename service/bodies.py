"""HTTP bodies, in JSON or msgpack."""

from typing import Any

import msgpack
from pydantic_core import from_json, to_json

from kerndex.formats.errors import ArgumentMismatch
from kerndex.service.wire import JSON, MSGPACK


def media_type(header: str) -> str | None:
    """The kind of body that a Content-Type or Accept header names, if it names one of the two."""
    header = header.lower()
    return MSGPACK if "msgpack" in header else JSON if "json" in header else None


def decode(body: bytes | bytearray, kind: str) -> Any:
    """JSON's numbers are finite, so an infinity that comes out of JSON stands for one that overflowed."""
    try:
        return msgpack.unpackb(body) if kind == MSGPACK else from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ArgumentMismatch(
            f"it is not valid {'msgpack' if kind == MSGPACK else 'JSON'}: {str(error) or type(error).__name__}"
        ) from None


def encode(data: Any, kind: str) -> bytes:
    return msgpack.packb(data) if kind == MSGPACK else to_json(data)
