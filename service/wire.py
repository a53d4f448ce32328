"""What client, server and worker agree on. docs/wire-protocol.md describes it."""

import base64
import hashlib
import re
import socket
import struct
import zlib
from typing import TYPE_CHECKING, Any

import msgpack

from kerndex.formats.errors import Error, LimitExceeded, Overloaded

if TYPE_CHECKING:
    from kerndex.formats.variant import Variant

PROTOCOL = "kerndex.v1"
PREFIX = struct.Struct("<IQ")
"""A frame starts with the sizes of its msgpack header and of the raw bytes that follow the header."""
MAX_HEADER = 16 << 20
MAX_REQUEST_HEADER = 1 << 20
"""Of a client's frame. Each byte of msgpack can become an object of 64."""
ENVELOPE = 1 << 14
"""What an answer may take beyond the limit on its outputs."""
MAX_KERNELS = 256
"""That a worker keeps loaded."""
STOPPING = "the server is stopping"
WELCOME = b"."
"""What an actor says to its server first."""
FAILED = "the server failed; its log has the cause"

POLL_SECONDS = 100e-6
"""Waking a sleeping process costs several round trips, so a reader polls for this long before it sleeps."""

LOAD_DEADLINE = 60.0
"""Loading may compile PTX, so it gets at least this long."""

_WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def frame(header: Any) -> bytes:
    """One without a body."""
    packed: bytes = msgpack.packb(header)
    return PREFIX.pack(len(packed), 0) + packed


def stamped(variant: "Variant") -> str:
    """A kernel's name in a launch. Arguments go by position, so a server whose file has been rebuilt with another
    contract under that name must not take them."""
    return f"{variant.key.name}@{zlib.crc32(';'.join(map(str, variant.contract.args)).encode()):08x}"


def limit(name: str, value: float) -> str:
    """The end of every refusal that an operator could prevent."""
    return f"the server's limit `{name}` is {value:.15g}"


def limit_named(error: Error) -> str | None:
    """The limit that an error ends with, if it is a refusal. An error from a worker is only its text."""
    match = re.search(r"the server's limit `(\w+)` is [0-9.e+]+$", str(error)[-100:])
    return match[1] if match and isinstance(error, LimitExceeded | Overloaded) else None


def farewell(error: Error, launched: int) -> list[Any]:
    """A connection's last reply."""
    return [{**error.to_problem(), "last": True}, launched, None]


def keep_alive(sock: socket.socket) -> None:
    """Have the system notice, within half a minute, a peer that has vanished without a word."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def accept_key(key: bytes) -> str:
    """RFC 6455's answer to a Sec-WebSocket-Key. Proxies check it before they open a tunnel."""
    return base64.b64encode(hashlib.sha1(key + _WEBSOCKET_GUID, usedforsecurity=False).digest()).decode()
