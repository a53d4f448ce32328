"""A registry that outlives whatever is done to its file. A plain mapping kills its reader at `cp new old`."""

import ctypes
import fcntl
import logging
import mmap
import os
import signal
import tempfile
import threading
import weakref
from pathlib import Path
from typing import BinaryIO

from kerndex.formats.errors import LimitExceeded
from kerndex.registry.files import descriptor_path, open_input
from kerndex.registry.reader import Reader

IN_BACKGROUND_FROM = 64 << 20

_FICLONE = 0x40049409
_MAP_FIXED = 0x10


class Snapshot(Reader):
    def __init__(self, file: BinaryIO, name: str, copy: BinaryIO) -> None:
        super().__init__(file, name)
        self.copy_path = descriptor_path(copy)
        """For other processes, for as long as this lives."""
        weakref.finalize(self, copy.close)


def open_snapshot(path: Path, at_once: bool = False) -> Snapshot:
    """Read a private copy that has no name.

    A large file is copied in the background, unless `at_once`. Meanwhile the original is read, under a lease,
    which makes any writer wait; then the copy is mapped in its place.
    """
    original = open_input(path)
    size = len(Reader(original, str(path)).view)
    # Beside the original, the file system may share the blocks instead of copying them.
    copy = tempfile.TemporaryFile(dir=path.parent if os.access(path.parent, os.W_OK) else None)  # noqa: SIM115
    try:
        fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        try:
            os.posix_fallocate(copy.fileno(), 0, size)
        except OSError as error:
            raise LimitExceeded(f"there is no room for a private copy of {path}: {error.strerror}") from None
        if not at_once and size >= IN_BACKGROUND_FROM and _lease(original):
            reader = Snapshot(original, str(path), copy)
            threading.Thread(target=_move, args=(reader, original, copy), daemon=True).start()
            return reader
        _copy(original, copy, size)
    with original:
        return Snapshot(copy, str(path), copy)


def _lease(file: BinaryIO) -> bool:
    """It takes the file's owner, and that nobody has the file open for writing."""
    try:
        # A waiting writer is announced by a signal. SIGIO would end the process; this one is ignored.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return True


def _copy(original: BinaryIO, copy: BinaryIO, size: int) -> None:
    done = 0
    while done < size and (sent := os.sendfile(copy.fileno(), original.fileno(), done, min(size - done, 1 << 26))):
        done += sent


def _move(reader: Reader, original: BinaryIO, copy: BinaryIO) -> None:
    with original:
        try:
            _copy(original, copy, len(reader.view))
            _map_over(reader.view, copy)
        except OSError as error:
            logging.getLogger("kerndex").error("%s could not be copied, and is read in place: %s", reader.name, error)
        fcntl.fcntl(original, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _map_over(view: memoryview, file: BinaryIO) -> None:
    """Put the same bytes from another file at the same address, so that every view already made follows."""
    described = (ctypes.c_void_p * 10)()  # A Py_buffer, whose first field is the address.
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), described, 0)
    address = described[0]
    ctypes.pythonapi.PyBuffer_Release(described)
    remap = ctypes.CDLL(None, use_errno=True).mmap
    remap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    remap.restype = ctypes.c_void_p
    if remap(address, len(view), mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
