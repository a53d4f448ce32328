"""What has been fetched, on disk: payloads by digest, and each URL's records. Many processes may share it.

A file appears whole or not at all, and is checked whenever it is read. So nothing is synced, readers take no lock,
and a cache that cannot be written only costs the next fetch.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgpack

from kerndex.formats.artifact import KernelCallArtifact
from kerndex.formats.errors import Corrupt
from kerndex.formats.sizes import parse_size
from kerndex.registry import layout
from kerndex.registry.files import Draft, cache_folder, locked

DEFAULT_SIZE = 10 << 30
_BLOCK = 4096
"""What the smallest file or folder takes."""

Records = Sequence[Mapping[str, Any]]


class Cache:
    def __init__(self, url: str) -> None:
        self.folder, self._most = cache_folder(""), _size_limit()
        self._records = self.folder / "records" / hashlib.sha256(url.encode()).hexdigest()[:32]

    def payload(self, artifact: KernelCallArtifact) -> memoryview | None:
        path = self._payload_path(artifact)
        with contextlib.suppress(OSError, Corrupt):
            if path.stat().st_size == artifact.size:
                payload = artifact.verified(memoryview(path.read_bytes()))
                _touch(path)
                return payload
        return None

    def has_payload(self, artifact: KernelCallArtifact) -> bool:
        _touch(path := self._payload_path(artifact))
        return os.path.exists(path)

    def keep_payload(self, artifact: KernelCallArtifact, payload: memoryview) -> None:
        self._write(self._payload_path(artifact), payload)

    def targets(self) -> list[str]:
        return sorted(_names(self._records))

    def versions(self, target: str, suffix: str = "") -> list[int]:
        names = (name.removesuffix(suffix) for name in _names(self._records / target) if name.endswith(suffix))
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def records(self, target: str, name: object) -> Records | None:
        """`name` is a version as it was last used; with `.seen`, as it was last looked up; or with `.replaced`."""
        with contextlib.suppress(OSError):
            data = memoryview((self._records / target / str(name)).read_bytes())
            if len(data) > layout.CHECK.size and layout.is_sealed(data):
                _touch(self._records / target)
                records: Records = msgpack.unpackb(data[: -layout.CHECK.size])
                return records
        return None

    def keep_records(self, target: str, name: object, records: Records) -> None:
        if self.records(target, name) != records:
            self._write(self._records / target / str(name), layout.seal(msgpack.packb(records)))

    def forget(self, target: str, version: int) -> None:
        for name in (f"{version}", f"{version}.seen"):
            with contextlib.suppress(OSError):
                (self._records / target / name).unlink()

    def _payload_path(self, artifact: KernelCallArtifact) -> Path:
        # The digest becomes a file's name, and the source chose it.
        if not re.fullmatch(r"[0-9a-f]{64}", artifact.sha256):
            raise Corrupt(f"{artifact} has no valid SHA-256")
        return self.folder / "payloads" / artifact.sha256

    def _write(self, path: Path, data: bytes | memoryview) -> None:
        if (size := _on_disk(len(data)) + _BLOCK * (not path.parent.exists())) > self._most:
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with Draft(path.parent) as draft:
                draft.file.write(data)
                # The ledger spares a count of every file. It is raised first, so a kill can only leave it too high.
                with locked(self.folder / "ledger") as ledger:
                    noted = os.pread(ledger, 20, 0).strip()
                    fits = noted.isdigit() and int(noted) + size <= self._most
                    os.pwrite(ledger, b"%20d" % ((int(noted) if fits else self._make_room(size)) + size), 0)
                    draft.name(path, durable=False)

    def _make_room(self, size: int) -> int:
        """Drop the longest unused, and a tenth more, so that the next count is a while off. Returns what is left."""
        units = sorted(self._units())
        used = sum(taken for _, taken, _ in units)
        goal = self._most if used + size <= self._most else self._most * 9 // 10
        for _, taken, path in units:
            if used + size <= goal:
                break
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            used -= taken
        return used

    def _units(self) -> Iterator[tuple[int, int, Path]]:
        """A target's records go together: with only its newest gone, an older version would pass as the latest."""
        payloads, records = self.folder / "payloads", self.folder / "records"
        targets = (records / url / target for url in _names(records) for target in _names(records / url))
        for path in (*(payloads / name for name in _names(payloads)), *targets):
            with contextlib.suppress(OSError):
                sizes = [_BLOCK, *(each.stat().st_size for each in path.iterdir())] if path.is_dir() else []
                status = path.stat()
                yield status.st_mtime_ns, sum(map(_on_disk, sizes or [status.st_size])), path


def _size_limit() -> int:
    text = os.environ.get("KERNDEX_CACHE_SIZE", "").strip()
    return parse_size("KERNDEX_CACHE_SIZE", text) if text else DEFAULT_SIZE


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)
