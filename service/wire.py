"""What client, server and worker agree on. docs/wire-protocol.md describes it."""

import base64
import hashlib
import math
import struct
from typing import Any

import msgpack

from kerndex.formats.errors import ArgumentMismatch

PROTOCOL = "kerndex.v1"
PREFIX = struct.Struct("<IQ")
"""A frame starts with the sizes of its msgpack header and of the raw bytes that follow the header."""
MAX_HEADER = 16 << 20
MAX_BODY = 256 << 20
"""Of an HTTP request, and of the payloads or outputs in an answer."""

DEFAULT_DEADLINE = 30.0
MAX_DEADLINE = 86_400.0
LOAD_DEADLINE = 60.0
"""Loading may compile PTX, so it gets at least this long."""

MSGPACK = "application/msgpack"
JSON = "application/json"

_WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def frame(header: Any, body_size: int = 0) -> bytes:
    """A frame, up to its body."""
    packed: bytes = msgpack.packb(header)
    return PREFIX.pack(len(packed), body_size) + packed


def accept_key(key: bytes) -> str:
    """RFC 6455's answer to a Sec-WebSocket-Key. Proxies check it before they open a tunnel."""
    return base64.b64encode(hashlib.sha1(key + _WEBSOCKET_GUID, usedforsecurity=False).digest()).decode()


def check_deadline(deadline: Any) -> float:
    try:
        seconds = float(deadline)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 < seconds <= MAX_DEADLINE:
        raise ArgumentMismatch(
            f"deadline is {deadline!r:.40}, but must be seconds, above 0 and up to {MAX_DEADLINE:.0f}"
        )
    return seconds
