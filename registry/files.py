"""Files that are read in pieces, and replaced whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kerndex.formats.errors import NotFound

_CHUNK = 1 << 20


def cache_folder(part: str) -> Path:
    if chosen := os.environ.get("KERNDEX_CACHE"):
        return Path(chosen, part).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kerndex", part)


def open_input(path: str | os.PathLike[str]) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise NotFound(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def chunks(path: Path) -> Iterator[bytes]:
    with open_input(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, synced, only if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:  # Such as /dev/null, which a rename would destroy.
            yield file
        return
    path = Path(os.path.realpath(path))
    spare = f".{path.name[:100]}.{os.urandom(6).hex()}"
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # A file without a name leaves nothing behind when its writer is killed. NFS has none.
        try:
            descriptor, named = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except OSError:
            descriptor, named = os.open(path.parent / spare, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666), True
        with open(descriptor, "wb", buffering=_CHUNK) as file:
            yield file
            file.flush()
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(descriptor, path.stat().st_mode & 0o777)
            os.fsync(descriptor)
            if not named:
                os.link(f"/proc/self/fd/{descriptor}", spare, dst_dir_fd=folder, follow_symlinks=True)
        os.replace(path.parent / spare, path)
        os.fsync(folder)
    finally:
        os.close(folder)
        (path.parent / spare).unlink(missing_ok=True)
