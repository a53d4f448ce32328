"""Landlock: leaves a thread, and those that it starts, only the files that are named. See landlock(7)."""

import ctypes
import os
import stat
import struct
from collections.abc import Mapping

from kerndex.formats.errors import Unavailable

_WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL_DEV = 1 << 1, 1 << 2, 1 << 3, 1 << 14, 1 << 15
READ = _READ_FILE | _READ_DIR
WRITE = READ | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV

# The same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}
"""How many there are, by the version of the ABI. From version 5 there are 16."""
_TCP_SINCE, _SCOPES_SINCE = 4, 6
_BOTH = 3
"""Binding and connecting; abstract sockets and signals."""

_libc = ctypes.CDLL(None, use_errno=True)


def restrict(allowed: Mapping[str, int]) -> None:
    """`allowed` gives the rights at and beneath each path that exists. It needs no_new_privs."""
    version = _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    handled = (1 << _FILE_RIGHTS.get(version, 16)) - 1
    attributes = struct.pack("=QQQ", handled, _BOTH * (version >= _TCP_SINCE), _BOTH * (version >= _SCOPES_SINCE))
    ruleset = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in allowed.items():
        try:
            beneath = os.open(path, os.O_PATH)
        except OSError:
            continue
        rights &= handled if stat.S_ISDIR(os.fstat(beneath).st_mode) else handled & ~_READ_DIR
        _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, beneath), 0)
        os.close(beneath)
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*words: int | bytes) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(word) if isinstance(word, int) else word for word in words))
    if result < 0:
        raise Unavailable(f"Landlock, of Linux 5.13 and later, cannot be used: {os.strerror(ctypes.get_errno())}")
    return result
