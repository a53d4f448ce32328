"""The answer to a look-up of many keys, put together from records as they are stored."""

import struct
from collections.abc import Sequence

import msgpack

from kerndex.formats.errors import LimitExceeded
from kerndex.registry.source import Source
from kerndex.service import wire
from kerndex.service.budget import Share

_NIL = msgpack.packb(None)
_MAP16 = 0xDE
_STEP = 1 << 20
_opening = struct.Struct(">BH9sI").pack
"""A map's size, then its first field up to the payload's bytes."""
_PAYLOAD = msgpack.packb("payload") + b"\xc6"


class Bundle:
    def __init__(self, source: Source, keys: int, most: int, share: Share) -> None:
        self._find, self._most, self._share, self._size = source.find, min(most, 2**32 - 1), share, 0
        self.parts: list[bytes | memoryview] = [
            b"\x81" + msgpack.packb("artifacts"),
            msgpack.Packer().pack_array_header(keys),
        ]
        self.absent = 0

    def add(self, keys: Sequence[tuple[str, int | str, str]]) -> None:
        parts, find, size, allowed = self.parts, self._find, self._size, 0
        for target, version, format in keys:
            if (artifact := find(target, version, format)) is None:
                parts.append(_NIL)
                self.absent += 1
                continue
            if not artifact.is_at_hand:
                self._admit(size + artifact.size)
            record, payload = artifact.packed_record(), artifact.payload
            size += len(payload)
            if size > allowed:
                allowed = self._admit(size)
            if record[0] == _MAP16 and record[1] == 0:
                parts += _opening(_MAP16, record[2] + 1, _PAYLOAD, len(payload)), payload, record[3:]
            else:
                parts.append(msgpack.packb({**artifact.record, "payload": payload}))
        self._size = size
        self._admit(size)

    def _admit(self, size: int) -> int:
        """Returns how far it may grow before it asks again."""
        if size > self._most:
            raise LimitExceeded(f"the payloads take over {self._most} bytes; {wire.limit('body', self._most)}")
        self._share.check(size)
        self._share.resize(size)
        return size + _STEP
