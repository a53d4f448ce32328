"""HTTP bodies, in JSON or msgpack."""

import json
from typing import Any

import msgpack

from kerndex.formats.errors import ArgumentMismatch
from kerndex.service.wire import JSON, MSGPACK


def media_type(header: str) -> str | None:
    """The kind of body that a Content-Type or Accept header names, if it names one of the two."""
    header = header.lower()
    return MSGPACK if "msgpack" in header else JSON if "json" in header else None


def decode(body: bytes | bytearray, kind: str) -> Any:
    try:
        return msgpack.unpackb(body) if kind == MSGPACK else json.loads(body, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        raise ArgumentMismatch(f"the body is not valid {kind}: {error or type(error).__name__}") from None


def encode(data: Any, kind: str) -> bytes:
    return msgpack.packb(data) if kind == MSGPACK else json.dumps(data, separators=(",", ":"), allow_nan=False).encode()


def _finite(text: str) -> float:
    if (number := float(text)) - number:  # Infinity: float() gives it for 1e999 without a word.
        raise ValueError(f"{text[:40]} does not fit f64")
    return number
