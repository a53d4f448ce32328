"""Files that are read in pieces, and replaced whole or not at all."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self, TypeAlias

from kerndex.formats.errors import Conflict, NotFound

File: TypeAlias = str | os.PathLike[str]

_CHUNK = 1 << 20


def is_url(source: object) -> bool:
    return isinstance(source, str) and ("://" in source or source.startswith(("http:/", "https:/")))


def cache_folder(part: str) -> Path:
    if chosen := os.environ.get("KERNDEX_CACHE"):
        return Path(chosen, part).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kerndex", part)


def open_input(path: File) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise NotFound(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def chunks(path: Path) -> Iterator[bytes]:
    with open_input(path) as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def check_absent(paths: Iterable[Path], remedy: str) -> None:
    if taken := [str(path) for path in paths if os.path.lexists(path)]:
        raise Conflict(f"{', '.join(taken)} would be overwritten, so nothing was written; {remedy}")


def descriptor_path(file: BinaryIO) -> str:
    """It opens even a file that has no name."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}"


class Draft:
    """A file that nobody sees until it is given its name. Without one, it is gone when the block ends."""

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        self._spare = folder / f".draft.{os.urandom(8).hex()}"
        # A file without a name leaves nothing behind when its writer is killed. NFS has none.
        try:
            descriptor, self._is_named = os.open(folder, os.O_TMPFILE | os.O_RDWR, mode), False
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                raise
            descriptor, self._is_named = os.open(self._spare, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode), True
        self.file: BinaryIO = open(descriptor, "wb", buffering=_CHUNK)  # noqa: SIM115

    @property
    def reference(self) -> list[str]:
        """What another process of the same user opens it by, while this one holds it."""
        return [str(self._spare), str(self._spare) if self._is_named else descriptor_path(self.file)]

    @classmethod
    def of(cls, reference: list[str]) -> Self:
        draft, (spare, path) = cls.__new__(cls), reference
        draft._spare, draft._is_named, draft.file = Path(spare), spare == path, open(path, "r+b")  # noqa: SIM115
        return draft

    def name(self, path: Path, durable: bool = True) -> None:
        """Take the place of whatever is at `path`, in the same file system."""
        self.file.flush()
        if durable:
            os.fsync(self.file)
        with opened_folder(self._spare.parent) as folder:
            if not self._is_named:
                os.link(descriptor_path(self.file), self._spare.name, dst_dir_fd=folder, follow_symlinks=True)
            os.replace(self._spare, path)
            if durable:
                os.fsync(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._spare.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # What is still unwritten belongs to a draft that was given up.
            self.file.close()


@contextlib.contextmanager
def replacing(path: File) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, synced, only if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as file:  # Such as /dev/null, which a rename would destroy.
            yield file
        return
    path = Path(os.path.realpath(path))
    with Draft(path.parent) as draft:
        yield draft.file
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(draft.file.fileno(), path.stat().st_mode & 0o777)
        draft.name(path)


@contextlib.contextmanager
def opened_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[int]:
    """The file, made if need be, for one thread of one process at a time. A holder that is killed lets go."""
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile has the descriptor too.
        os.close(descriptor)
