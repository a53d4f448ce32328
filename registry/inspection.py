"""Reads payloads for one build: each once, though many kernels may share it."""

from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from kerndex.formats.payloads.agreement import READERS
from kerndex.formats.payloads.library import Library
from kerndex.formats.payloads.ptx import Ptx, loadable_ptx
from kerndex.formats.payloads.signatures import Payload
from kerndex.registry.files import open_input

Content: TypeAlias = Path | bytes


def read_all(content: Content, limit: int | None = None) -> bytes:
    if isinstance(content, bytes):
        return content[:limit]
    with open_input(content) as file:
        return file.read(-1 if limit is None else limit)


class Inspector:
    """It keeps only the last that it read, so ask for the kernels of one payload together."""

    def __init__(self) -> None:
        self.read = lru_cache(2)(_read)
        self.read_description = lru_cache(2)(_read_description)


def _read(format: str, content: Content) -> tuple[Payload, Content]:
    """What a payload says, and what to store for it."""
    given = read_all(content)
    data = loadable_ptx(given) if format == "cuda_ptx" else given
    return READERS[format](data), content if data is given else data


def _read_description(format: str, path: Path) -> Payload:
    """The output of a command from `toolchain.describing`."""
    return (Library if format == "cpu_object" else Ptx)(read_all(path), is_described=True)
