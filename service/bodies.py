"""Arguments and answers, in JSON or msgpack."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, TypedDict

import msgpack
import msgspec
from pydantic_core import from_json, to_json

from kerndex.formats.errors import ArgumentMismatch, LimitExceeded, about
from kerndex.formats.media import JSON, MSGPACK
from kerndex.service.wire import limit

NAMES = {JSON: "JSON", MSGPACK: "msgpack"}
_BIN32 = b"\xc6"
_TYPES = {JSON: JSON, MSGPACK: MSGPACK, "application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK}


@lru_cache(64)
def media_type(header: bytes) -> str | None:
    """The kind of body that a Content-Type names. A page may send text/plain with any parameters, unasked."""
    return _TYPES.get(header.decode("latin-1").partition(";")[0].strip().lower())


@lru_cache(64)
def accepted_type(header: bytes) -> str | None:
    return next(filter(None, map(media_type, header.split(b","))), None)


class _Array(TypedDict):
    dtype: str
    shape: Annotated[list[int], msgspec.Meta(max_length=64)]
    data: memoryview


_Plain = Annotated[dict[str, _Array | int | float | bool | None], msgspec.Meta(max_length=4096)]
_pack = msgspec.msgpack.encode
_decode_plain = msgspec.msgpack.Decoder(_Plain).decode


def decode_arguments(body: memoryview, kind: str, elements: float, nesting: int) -> dict[str, Any]:
    """Where all arrays are sent as bytes, those stay where they are, as views of `body`."""
    if kind == MSGPACK:
        try:
            return _decode_plain(body)
        except (ValueError, RecursionError):
            pass
    with about("args"):
        sent = decode(bytes(body), kind, elements, nesting)
        if type(sent) is not dict or not all(type(key) is str for key in sent):
            raise ArgumentMismatch("it must be an object, with each argument by its name")
    return sent


def decode(body: bytes | bytearray, kind: str, elements: float = math.inf, nesting: int = 64) -> Any:
    """Lists may hold `elements` in all, and each argument's may nest `nesting` deep.

    JSON's numbers are finite, so an infinity that comes out of JSON stands for one that overflowed.
    """
    # An inner list counts as an element too, and so does each name: allow for those.
    room = 2 * elements + 1024

    def count(container: Any) -> Any:
        nonlocal room
        if (room := room - len(container) - 1) < 0:
            raise _too_many(elements)
        return container

    try:
        if len(body) <= room:
            data = msgpack.unpackb(body) if kind == MSGPACK else from_json(body, allow_inf_nan=False)
        elif kind == MSGPACK:
            data = msgpack.unpackb(body, list_hook=count, object_hook=count, max_array_len=int(room), max_map_len=4096)
        elif sum(map(body.count, (b",", b"[", b"{"))) > room:
            raise _too_many(elements)
        else:
            data = from_json(body, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        if isinstance(error, msgpack.StackError) or "recursion limit" in str(error):
            raise too_deep(nesting) from None
        if "max_array_len" in str(error) and len(body) > room:
            raise _too_many(elements) from None
        raise ArgumentMismatch(f"it is not valid {NAMES[kind]}: {str(error) or type(error).__name__}") from None
    lists = [value for value in (data.values() if type(data) is dict else [data]) if type(value) is list]
    if lists and sum(_measure(value, nesting) for value in lists) > elements:
        raise _too_many(elements)
    return data


def _measure(value: Any, nesting: int) -> int:
    """The elements of nested lists, going by the first at each depth. Ragged ones are refused later."""
    size, depth = int(type(value) is list), 0
    while type(value) is list:
        if (depth := depth + 1) > nesting:
            raise too_deep(nesting)
        size, value = size * len(value), value[0] if value else None
    return size


def _too_many(elements: float) -> LimitExceeded:
    return LimitExceeded(f"its lists are too long, where bytes in msgpack would do; {limit('elements', elements)}")


def too_deep(nesting: int) -> LimitExceeded:
    return LimitExceeded(f"it nests too deep; {limit('nesting', nesting)}")


def encode(data: Any, kind: str) -> bytes:
    return _pack(data) if kind == MSGPACK else to_json(data)


def pieces(data: Any) -> Iterator[bytes | memoryview]:
    """As msgpack, with the views that its maps hold left where they are."""
    if type(data) is dict:
        yield msgpack.Packer().pack_map_header(len(data))
        for name, value in data.items():
            yield msgpack.packb(name)
            yield from pieces(value)
    elif type(data) is memoryview:
        yield from (_BIN32 + len(data).to_bytes(4, "big"), data)
    else:
        yield msgpack.packb(data)
