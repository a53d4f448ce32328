"""`kerndex init`: writes a manifest, or a whole small project, and never over a file that is there."""

import os
from collections.abc import Mapping
from pathlib import Path

from kerndex.formats.errors import Conflict
from kerndex.registry import starter, toolchain


def project(manifest: Path) -> dict[Path, str]:
    text = starter.manifest({"cuda_ptx": toolchain.DEFAULT_ARCHES["cuda_ptx"]}, bool(toolchain.find_nvcc()))
    return {manifest: text, **{manifest.parent / name: source for name, source in starter.SOURCES.items()}}


def write_new(files: Mapping[Path, str]) -> None:
    if taken := [str(path) for path in files if os.path.lexists(path)]:
        raise Conflict(f"{', '.join(taken)} would be overwritten, so nothing was written; name another place with -o")
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
