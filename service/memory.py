"""Memory that two processes share."""

import fcntl
import os

SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


def sealed_memory(name: str, size: int) -> int:
    """A descriptor. Its size is fixed, since a process that shrank it would kill the other at its next look."""
    descriptor = os.memfd_create(f"kerndex-{name}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, SEALS)
        os.lseek(descriptor, 0, os.SEEK_END)  # Where a stray write() fails.
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
